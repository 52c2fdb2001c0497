package install

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
	"k8s.io/apimachinery/pkg/util/version"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
)

// firstWithDropIns gives the first version of each runtime that loads drop-in files.
var firstWithDropIns = map[string]*version.Version{
	"containerd": version.MajorMinor(2, 1),
	"cri-o":      version.MajorMinor(1, 33),
}

func (n *network) dropInPath() (string, error) {
	switch {
	case n.isSingle():
		return "", fmt.Errorf("runtimes load drop-in files only for a .conflist, and the primary config is %s; "+
			"unset CNI_DROP_IN", n.path)
	case n.inlineOnly:
		return "", fmt.Errorf("%s sets loadOnlyInlinedPlugins, so a drop-in file would be ignored; "+
			"unset CNI_DROP_IN", n.path)
	case utils.ValidateNetworkName(n.name) != nil:
		return "", fmt.Errorf("%s has an invalid network name", n.path)
	}
	return filepath.Join(filepath.Dir(n.path), n.name, dropInName), nil
}

func (i *Installer) joinByDropIn(primary *network) (edit, error) {
	path, err := primary.dropInPath()
	if err != nil {
		return edit{}, err
	}
	if len(primary.list.plugins) == 0 {
		dropIns, _ := libcni.ConfFiles(filepath.Dir(path), []string{".conf"})
		if !slices.ContainsFunc(dropIns, func(other string) bool { return other != path }) {
			return edit{}, fmt.Errorf("%s cannot be the primary config: it lists no plugins", primary.path)
		}
	}
	return edit{path: path, data: i.inlineEntry(), mode: i.fileMode(0o600)}, nil
}

// Host is what the choice of a drop-in file depends on, besides the node's files.
type Host struct {
	// Runtime is the node's containerRuntimeVersion, such as containerd://2.1.4.
	Runtime string
	// ReadsDaemonSet says that the agent will see a rollback, and so can take the file away first.
	ReadsDaemonSet bool
	// Err says why neither is known.
	Err error
}

// LoadsDropIns reports whether the runtime loads drop-in files. An older one ignores them in silence.
func (h Host) LoadsDropIns() bool {
	name, number, _ := strings.Cut(h.Runtime, "://")
	least := firstWithDropIns[name]
	have, err := version.ParseGeneric(number)
	return err == nil && least != nil && have.AtLeast(least)
}

// checkRuntime says why the runtime cannot load a drop-in file. With CNI_DROP_IN=true there is no fallback.
func checkRuntime(host Host) error {
	if host.Err != nil {
		return fmt.Errorf("CNI_DROP_IN needs the version of the node's runtime: %w", host.Err)
	}
	if !host.LoadsDropIns() {
		return fmt.Errorf("the node's runtime %q ignores drop-in files, which need containerd 2.1 or CRI-O 1.33; "+
			"unset CNI_DROP_IN", host.Runtime)
	}
	return nil
}

// whyNoDropIn says what keeps our entry out of a drop-in file. It is empty if the entry belongs in one.
func (i *Installer) whyNoDropIn(host Host, d *directory, primary *network) string {
	path, pathErr := primary.dropInPath()
	// A link that leads nowhere is in the way of the directory, as a file is.
	folder, folderErr := os.Lstat(resolve(filepath.Dir(path)))
	switch {
	case i.set.DropIn == settings.On:
		return ""
	case i.set.DropIn == settings.Off:
		return "it is switched off by CNI_DROP_IN=false"
	case i.set.Owned:
		return "it needs ISTIO_OWNED_CNI_CONFIG=false"
	case d.hasMultus() || primary != d.theirs[0]:
		return "it needs a runtime that loads the primary config itself, and not through Multus"
	case pathErr != nil || folderErr == nil && !folder.IsDir():
		return "it needs a primary config that is a .conflist and allows drop-in files"
	case host.Err != nil && slices.Contains(d.dropIns, path):
		// The runtime's version is not known just now, so follow what an earlier agent chose.
		return ""
	case host.Err != nil:
		return "it needs the version of the node's runtime, which cannot be read"
	case !strings.HasPrefix(host.Runtime, "containerd:") || !host.LoadsDropIns():
		// CRI-O caches the config without its drop-in files, and so sends them no DEL.
		return "it needs containerd 2.1 or later"
	case !host.ReadsDaemonSet:
		return "it needs a role that may get the agent's DaemonSet, so that the agent sees a rollback"
	}
	return ""
}

// DropIn says whether our entry is in a drop-in file, as of the last pass.
func (i *Installer) DropIn() agentapi.Guard {
	i.mu.Lock()
	defer i.mu.Unlock()
	if filepath.Base(i.config) == dropInName {
		return agentapi.Guard{Name: agentapi.GuardDropIn, On: true}
	}
	return agentapi.Guard{Name: agentapi.GuardDropIn, Detail: cmp.Or(i.noDropIn, "the plugin is not installed")}
}
