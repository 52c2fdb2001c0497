package install

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"k8s.io/apimachinery/pkg/util/version"

	"istio-cni/internal/pure/netconf"
)

// An edit writes a file, or with no data removes it.
type edit struct {
	path string
	data []byte
	mode fs.FileMode
	// from, if set, is the primary's file that the edit was made from, and must not have changed since.
	from *network
}

func (e edit) needed() bool {
	data, err := os.ReadFile(e.path)
	if e.data == nil {
		return !os.IsNotExist(err)
	}
	return err != nil || !bytes.Equal(data, e.data)
}

// layout returns the file that holds our entry in the chosen mode, and the edits still needed to
// leave it there and nowhere else. There can be edits beside an error, as primary explains.
func (i *Installer) layout(ctx context.Context) (home string, edits []edit, err error) {
	files, err := configFiles(i.set.ConfDir)
	if err != nil {
		return "", nil, err
	}
	var primary *network
	var passedOver error
	if !i.set.Chained {
		edits, err = i.standalone()
	} else if primary, passedOver = i.primary(files); primary != nil {
		edits, err = i.chain(ctx, primary)
	}
	if err != nil || len(edits) == 0 {
		return "", nil, cmp.Or(passedOver, err)
	}
	home = edits[0].path
	if i.set.Chained {
		// The runtime reloads for the main files alone. With the drop-in files dealt with first, it
		// never loads our entry twice, or not at all.
		edits = slices.Concat(i.dropInRemovals(home), edits, i.removals(files, edits))
	}
	return home, slices.DeleteFunc(edits, func(e edit) bool { return !e.needed() }), passedOver
}

func (i *Installer) fileMode(mode fs.FileMode) fs.FileMode {
	if i.set.GroupRead {
		return mode | 0o040
	}
	return mode
}

func (i *Installer) standalonePath() string {
	return filepath.Join(i.set.ConfDir, cmp.Or(i.set.ConfName, "YYY-istio-cni.conf"))
}

func (i *Installer) standalone() ([]edit, error) {
	path, entry := i.standalonePath(), i.entry
	if n, err := readNetwork(path); err == nil && !n.onlyOurs() {
		return nil, fmt.Errorf("%s is another plugin's config; give CNI_CONF_NAME a new name, or set CHAINED_CNI_PLUGIN=true", path)
	}
	entry.CNIVersion = "0.3.1"
	data, err := json.MarshalIndent(entry, "", "  ")
	if filepath.Ext(path) == listExt {
		data = wrap(data, entry.Name, entry.CNIVersion)
	}
	return []edit{{path: path, data: data, mode: i.fileMode(0o600)}}, err
}

func (n *network) onlyOurs() bool {
	return len(n.list.plugins) == 1 && n.list.isOurs(n.list.plugins[0])
}

// chain returns first the edit that writes our entry.
func (i *Installer) chain(ctx context.Context, primary *network) ([]edit, error) {
	ours := i.entry
	ours.Copy = i.set.Owned && len(primary.list.plugins) > 0
	entry, err := json.Marshal(ours)
	if err != nil {
		return nil, err
	}
	// A list with no inline plugin takes them all from drop-in files, and inline we would run first.
	if i.set.DropIn || len(primary.list.plugins) == 0 {
		path, err := primary.dropInPath()
		if original, wrapped := wrappedFrom(primary.path); wrapped {
			path, err = (&network{path: original}).dropInPath()
		}
		others, _ := libcni.ConfFiles(filepath.Dir(path), []string{".conf"})
		if err == nil && len(primary.list.plugins) == 0 && !slices.ContainsFunc(others, func(other string) bool { return other != path }) {
			err = fmt.Errorf("%s cannot be the primary config: it lists no plugins", primary.path)
		}
		if err == nil && i.set.DropIn {
			err = i.checkRuntime(ctx)
		}
		return []edit{{path: path, data: entry, mode: i.fileMode(0o600)}}, err
	}
	data, err := primary.list.with(entry)
	if err != nil {
		return nil, fmt.Errorf("%s cannot be the primary config: %w", primary.path, err)
	}
	write := edit{path: primary.path, data: data, mode: i.fileMode(primary.mode), from: primary}
	switch {
	case i.set.Owned && i.ownedPath() > primary.path:
		return nil, fmt.Errorf("the runtime would use %s and not our copy; give ISTIO_OWNED_CNI_CONFIG_FILENAME a name that sorts first", primary.path)
	case i.set.Owned:
		write.path = i.ownedPath()
	case primary.single():
		write.path += listExt
		return []edit{write, {path: primary.path, from: primary}}, nil
	}
	return []edit{write}, nil
}

// checkRuntime is needed because an older runtime ignores a drop-in file without a word.
func (i *Installer) checkRuntime(ctx context.Context) error {
	if i.takesDropIns {
		return nil
	}
	runtime, err := i.RuntimeVersion(ctx)
	if err != nil {
		return fmt.Errorf("CNI_DROP_IN needs the version of the node's runtime: %w", err)
	}
	name, number, _ := strings.Cut(runtime, "://")
	least := map[string]*version.Version{"containerd": version.MajorMinor(2, 1), "cri-o": version.MajorMinor(1, 33)}[name]
	if have, err := version.ParseGeneric(number); err != nil || least == nil || have.LessThan(least) {
		return fmt.Errorf("the node's runtime %q ignores drop-in files, which need containerd 2.1 or CRI-O 1.33; unset CNI_DROP_IN", runtime)
	}
	i.takesDropIns = true
	return nil
}

func (i *Installer) dropInRemovals(except string) (edits []edit) {
	entries, _ := os.ReadDir(i.set.ConfDir)
	for _, entry := range entries {
		if path := filepath.Join(i.set.ConfDir, entry.Name(), dropInName); entry.IsDir() && path != except {
			edits = append(edits, edit{path: path})
		}
	}
	return edits
}

// removals restores each of the files that has our entry, but for those that other edits deal with.
func (i *Installer) removals(files []string, others []edit) (edits []edit) {
	for _, path := range files {
		if slices.ContainsFunc(others, func(e edit) bool { return e.path == path }) {
			continue
		}
		n, err := readNetwork(path)
		if err != nil || !slices.ContainsFunc(n.list.plugins, n.list.isOurs) {
			continue
		}
		if i.isCopy(path) {
			edits = append(edits, edit{path: path})
			continue
		}
		rest, err := n.list.without()
		if err != nil {
			// It is a standalone config, which somebody may keep there for Multus.
			continue
		}
		original, wrapped := wrappedFrom(path)
		single, ok := rest.unwrap()
		switch {
		case !wrapped || !ok:
			edits = append(edits, edit{path: path, data: rest.data, mode: n.mode, from: n})
		case slices.Contains(files, original):
			edits = append(edits, edit{path: path})
		default:
			edits = append(edits, edit{path: original, data: single, mode: n.mode}, edit{path: path})
		}
	}
	return edits
}

// Uninstall restores the network configs and removes the credentials. Call it after Run has
// returned. The binary stays, since runtimes call it for DEL from the config that they cached.
func (i *Installer) Uninstall() error {
	files, err := configFiles(i.set.ConfDir)
	if err != nil {
		return err
	}
	edits := slices.Concat(i.dropInRemovals(""), i.removals(files, nil))
	if n, err := readNetwork(i.standalonePath()); err == nil && n.onlyOurs() && !i.set.Chained {
		edits = append(edits, edit{path: n.path})
	}
	return i.applyAll(slices.DeleteFunc(append(edits, edit{path: filepath.Join(i.entry.RunDir, netconf.Kubeconfig)}), func(e edit) bool { return !e.needed() }))
}
