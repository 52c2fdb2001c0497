package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"

	"istio-cni/internal/pure/netconf"
)

// A single x.conf becomes x.conf.conflist. That name sorts just where the original did, cannot be
// another program's, and says what to restore.
const listExt = ".conflist"

func wrappedFrom(path string) (original string, ok bool) {
	original, ok = strings.CutSuffix(path, listExt)
	return original, ok && (strings.HasSuffix(original, ".conf") || strings.HasSuffix(original, ".json"))
}

// configFiles lists the files that runtimes consider, in their order.
func configFiles(dir string) ([]string, error) {
	files, err := libcni.ConfFiles(dir, []string{".conf", listExt, ".json"})
	slices.Sort(files)
	return files, err
}

// A network is a config file that a runtime accepts.
type network struct {
	path       string
	data       []byte
	mode       fs.FileMode
	name       string
	inlineOnly bool
	// list is the file, or what wrap makes of a single plugin's.
	list conflist
}

func (n *network) single() bool { return filepath.Ext(n.path) != listExt }

func readNetwork(path string) (*network, error) {
	n, err := parseNetwork(path)
	if err != nil {
		return nil, fmt.Errorf("%s is not a usable network config: %w", path, err)
	}
	return n, nil
}

func parseNetwork(path string) (*network, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > netconf.MaxSize {
		return nil, fmt.Errorf("it is not a regular file of at most %d bytes", netconf.MaxSize)
	}
	n := &network{path: path, mode: info.Mode().Perm()}
	if n.data, err = os.ReadFile(path); err != nil {
		return nil, err
	}
	list := n.data
	if n.single() {
		conf, err := libcni.NetworkPluginConfFromBytes(n.data)
		if err != nil {
			return nil, err
		}
		list = wrap(n.data, conf.Network.Name, conf.Network.CNIVersion)
	}
	conf, err := libcni.NetworkConfFromBytes(list)
	if err != nil {
		return nil, err
	}
	n.name, n.inlineOnly = conf.Name, conf.LoadOnlyInlinedPlugins
	n.list, err = parseConflist(list)
	return n, err
}

func (i *Installer) isCopy(path string) bool {
	var last netconf.Entry
	if n, err := readNetwork(path); err == nil && len(n.list.plugins) > 0 {
		_ = json.Unmarshal(n.list.text(n.list.plugins[len(n.list.plugins)-1]), &last)
	}
	return last.Copy || path == i.ownedPath()
}

// primary reads the config that the runtime would use if our own copy were not there. If the first
// file stays broken, containerd starts no pod but CRI-O uses the next, which comes with the error.
func (i *Installer) primary(files []string) (*network, error) {
	files = slices.DeleteFunc(slices.Clone(files), i.isCopy)
	if pinned := i.set.ConfName; pinned != "" && pinned != i.set.OwnedName {
		// Like Istio, accept x.conf for x.conflist and the other way round.
		names := []string{pinned, pinned + listExt, pinned + "list", strings.TrimSuffix(pinned, "list"), strings.TrimSuffix(pinned, "list") + listExt}
		for _, name := range names {
			if at := slices.Index(files, filepath.Join(i.set.ConfDir, name)); at >= 0 {
				return readNetwork(files[at])
			}
		}
		return nil, fmt.Errorf("waiting for %s in %s, which CNI_CONF_NAME names. %s", pinned, i.set.ConfDir, i.directoryAdvice())
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("waiting for the primary CNI to write a network config into %s. %s", i.set.ConfDir, i.directoryAdvice())
	}
	n, err := readNetwork(files[0])
	// A copy or a drop-in file of the first network must outlast the break.
	if info, _ := os.Stat(files[0]); !i.set.Owned && !i.set.DropIn && (info == nil || time.Since(info.ModTime()) > calm) {
		for next := 1; n == nil && next < len(files); next++ {
			n, _ = readNetwork(files[next])
		}
	}
	return n, err
}

func (i *Installer) ownedPath() string { return filepath.Join(i.set.ConfDir, i.set.OwnedName) }

const dropInName = "zz-istio-cni.conf"

func (n *network) dropInPath() (string, error) {
	switch {
	case n.single():
		return "", fmt.Errorf("runtimes load drop-in files only for a .conflist, and the primary config is %s; unset CNI_DROP_IN", n.path)
	case n.inlineOnly:
		return "", fmt.Errorf("%s sets loadOnlyInlinedPlugins, so a drop-in file would be ignored; unset CNI_DROP_IN", n.path)
	case utils.ValidateNetworkName(n.name) != nil:
		return "", errors.New(n.path + " has an invalid network name")
	}
	return filepath.Join(filepath.Dir(n.path), n.name, dropInName), nil
}
