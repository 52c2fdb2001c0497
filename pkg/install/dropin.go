package install

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
	"k8s.io/apimachinery/pkg/util/version"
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

// checkRuntime is needed because an older runtime ignores a drop-in file without a word.
func (i *Installer) checkRuntime(ctx context.Context) error {
	if i.runtimeChecked {
		return nil
	}
	runtime, err := i.RuntimeVersion(ctx)
	if err != nil {
		return fmt.Errorf("CNI_DROP_IN needs the version of the node's runtime: %w", err)
	}
	name, number, _ := strings.Cut(runtime, "://")
	least := firstWithDropIns[name]
	have, err := version.ParseGeneric(number)
	if err != nil || least == nil || have.LessThan(least) {
		return fmt.Errorf("the node's runtime %q ignores drop-in files, which need containerd 2.1 or CRI-O 1.33; "+
			"unset CNI_DROP_IN", runtime)
	}
	i.runtimeChecked = true
	return nil
}
