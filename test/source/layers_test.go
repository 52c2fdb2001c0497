package source

import (
	"slices"
	"strings"
	"testing"
)

// layers lists the product's directories from the lowest layer to the highest. The packages of pkg keep the paths
// that they were released under, so each is named.
var layers = []struct {
	name        string
	directories []string
}{
	{"pure", []string{"internal/pure", "pkg/mesh"}},
	{"kernel", []string{"internal/kernel", "pkg/redirect"}},
	{"node", []string{"internal/node", "pkg/agentapi", "pkg/install", "pkg/zds"}},
	{"program", []string{"internal/program", "pkg/nodeagent", "pkg/plugin"}},
	{"command", []string{"cmd"}},
}

// isUnder reports whether a package is one of the roots, or below one.
func isUnder(path string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool {
		return path == root || strings.HasPrefix(path, root+"/")
	})
}

// layerOf returns the index of a package's layer, or -1.
func layerOf(path string) int {
	for i, layer := range layers {
		if isUnder(strings.TrimPrefix(path, module), layer.directories...) {
			return i
		}
	}
	return -1
}

func TestImportsPointDown(t *testing.T) {
	for _, p := range list(t, repository, "linux", "./cmd/...", "./internal/...", "./pkg/...") {
		if !strings.HasPrefix(p.ImportPath, module) {
			continue
		}
		own := layerOf(p.ImportPath)
		if own < 0 {
			t.Errorf("%s is in no layer", p.ImportPath)
			continue
		}
		for _, imported := range p.Imports {
			if !strings.HasPrefix(imported, module) {
				continue
			}
			if other := layerOf(imported); other > own {
				t.Errorf("%s, of the %s layer, imports %s, of the %s layer above it",
					p.ImportPath, layers[own].name, imported, layers[other].name)
			}
		}
	}
}

// The pure layer decides from its arguments, so that a table can test it.
func TestThePureLayerReachesNoKernelAndNoServer(t *testing.T) {
	forbidden := []string{"os/exec", "net/http", "syscall", "golang.org/x/sys", "k8s.io/client-go"}
	for _, p := range list(t, repository, "linux", "./internal/pure/...", "./pkg/mesh") {
		if !strings.HasPrefix(p.ImportPath, module) {
			continue
		}
		for _, imported := range p.Imports {
			if isUnder(imported, forbidden...) {
				t.Errorf("%s imports %s", p.ImportPath, imported)
			}
		}
	}
}

// pluginModules are all that the plugin may link besides the standard library. Starting is most of its run time, and
// it starts for every pod, so compare make bench before and after you add one.
var pluginModules = []string{
	"istio-cni",
	"github.com/containernetworking/cni",
	"github.com/containernetworking/plugins",
	"github.com/coreos/go-iptables",
	"github.com/google/nftables",
	"github.com/mdlayher/netlink",
	"github.com/mdlayher/socket",
	"github.com/pkg/errors",
	"github.com/vishvananda/netlink",
	"github.com/vishvananda/netns",
	"go.yaml.in/yaml/v3",
	"golang.org/x/net",
	"golang.org/x/sync",
	"golang.org/x/sys",
}

func TestThePluginLinksNothingHeavy(t *testing.T) {
	for _, p := range list(t, repository, "linux", "./cmd/istio-cni") {
		if !p.Standard && !isUnder(p.ImportPath, pluginModules...) {
			t.Errorf("the plugin links %s", p.ImportPath)
		}
	}
}

// make dist compiles for these systems, and CI does not have the time.
func TestBuildsOffLinux(t *testing.T) {
	for _, goos := range []string{"darwin", "windows"} {
		t.Run(goos, func(t *testing.T) {
			t.Parallel()
			load(t, repository, goos, "./internal/pure/...", "./pkg/mesh", "./cmd/kubectl-istio_cni")
		})
	}
}
