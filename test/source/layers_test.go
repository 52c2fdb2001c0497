package source

import (
	"slices"
	"strings"
	"testing"
)

// owners are the top-level packages. Each may import only those after it, and its own subpackages.
var owners = []string{
	"cmd",
	"pkg/plugin", "pkg/cli", "pkg/nodeagent", "pkg/install",
	"pkg/sandbox", "pkg/redirect",
	"pkg/settings", "pkg/agentapi", "pkg/netns", "pkg/mesh", "pkg/rules", "pkg/annotation", "pkg/tick",
}

// programs import no other program, although the order of owners would allow it.
var programs = []string{"pkg/plugin", "pkg/cli", "pkg/nodeagent"}

// isUnder reports whether a package is one of the roots, or below one.
func isUnder(path string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool {
		return path == root || strings.HasPrefix(path, root+"/")
	})
}

// ownerOf returns the index of a package's owner, or -1.
func ownerOf(path string) int {
	return slices.IndexFunc(owners, func(owner string) bool { return isUnder(strings.TrimPrefix(path, module), owner) })
}

func TestImportsPointDown(t *testing.T) {
	for _, p := range list(t, repository, "linux", "./cmd/...", "./pkg/...") {
		if !strings.HasPrefix(p.ImportPath, module) {
			continue
		}
		own := ownerOf(p.ImportPath)
		if own < 0 {
			t.Errorf("%s has no owner", p.ImportPath)
			continue
		}
		for _, imported := range p.Imports {
			other := ownerOf(imported)
			if !strings.HasPrefix(imported, module) || other == own {
				continue
			}
			if other < own || slices.Contains(programs, owners[own]) && slices.Contains(programs, owners[other]) {
				t.Errorf("%s may not import %s", p.ImportPath, imported)
			}
		}
	}
}

// These packages decide from their arguments, so that a table can test them.
var pure = []string{"./pkg/mesh", "./pkg/rules", "./pkg/annotation", "./pkg/nodeagent/decide"}

func TestPurePackagesReachNoKernelAndNoServer(t *testing.T) {
	forbidden := []string{"os/exec", "net/http", "syscall", "golang.org/x/sys", "k8s.io/client-go"}
	for _, p := range list(t, repository, "linux", pure...) {
		if !slices.Contains(pure, "./"+strings.TrimPrefix(p.ImportPath, module)) {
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

// The agent runs on every node, and needs none of the libraries that give the kubectl plugin kubectl's manner.
func TestTheAgentLinksNoneOfKubectlsLibraries(t *testing.T) {
	forbidden := []string{
		module + "pkg/cli/fleet", "k8s.io/cli-runtime", "k8s.io/client-go/util/jsonpath", "k8s.io/client-go/restmapper",
		"k8s.io/client-go/tools/portforward", "sigs.k8s.io/kustomize",
	}
	for _, p := range list(t, repository, "linux", "./cmd/install-cni") {
		if isUnder(p.ImportPath, forbidden...) {
			t.Errorf("the agent links %s", p.ImportPath)
		}
	}
}

// make dist compiles for these systems, and CI does not have the time.
func TestBuildsOffLinux(t *testing.T) {
	for _, goos := range []string{"darwin", "windows"} {
		t.Run(goos, func(t *testing.T) {
			t.Parallel()
			load(t, repository, goos, "./cmd/kubectl-istio_cni")
		})
	}
}
