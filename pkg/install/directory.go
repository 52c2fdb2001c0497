package install

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
)

const (
	// shadowSuffix takes the place of .conf or .json in the name of a shadow: our copy of a single
	// plugin's config, as a list. It sorts just ahead of either.
	shadowSuffix = ".by-istio-cni" + listExt
	// istioCopyName is what Istio calls its copy of the primary config, whatever name its chart was given.
	istioCopyName = "02-istio-cni.conflist"
	// dropInName is our file in the directory of a network's drop-in plugins.
	dropInName = "zz-istio-cni.conf"
	// wrappedKey, in the list that HandBack makes of a single plugin's config, holds that config's file name.
	wrappedKey = "istio_cni_wrapped_from"
)

// A directory is the node's config directory at one moment, sorted into what is whose.
type directory struct {
	path string
	// files are all the configs, in the runtime's order.
	files []*network
	// theirs are the configs of other programs, in that order, with those that we once renamed.
	theirs []*network
	// copies are the configs that we, or Istio before us, made of theirs.
	copies []*network
	// originals gives the single plugin's config that a copy was made from, by the copy's path.
	originals map[string]*network
	dropIns   []string
}

// configFiles lists the files that runtimes consider, in their order.
func configFiles(dir string) ([]string, error) {
	files, err := libcni.ConfFiles(dir, []string{".conf", listExt, ".json"})
	slices.Sort(files)
	return files, err
}

func (i *Installer) readDirectory() (*directory, error) {
	paths, err := configFiles(i.set.ConfDir)
	if err != nil {
		return nil, err
	}
	d := &directory{path: i.set.ConfDir, originals: map[string]*network{}, dropIns: findDropIns(i.set.ConfDir)}
	for _, path := range paths {
		d.files = append(d.files, readNetwork(path))
	}
	for _, n := range d.files {
		original := d.originalOf(n)
		if original == nil && !isShadow(n.path) && !i.isOwnedCopy(n) {
			d.theirs = append(d.theirs, n)
			continue
		}
		d.copies = append(d.copies, n)
		d.originals[n.path] = original
		if original != nil && original.isRenamed && find(d.theirs, original.path) == nil {
			d.theirs = append(d.theirs, original)
		}
	}
	slices.SortFunc(d.theirs, func(a, b *network) int { return strings.Compare(a.path, b.path) })
	for _, n := range d.copies {
		// Only now are the renamed configs known, which a shadow may be made from.
		if isShadow(n.path) {
			d.originals[n.path] = d.shadowed(n.path)
		}
	}
	return d, nil
}

func findDropIns(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name(), dropInName)
		if !entry.Type().IsRegular() && exists(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func find(networks []*network, path string) *network {
	for _, n := range networks {
		if n.path == path {
			return n
		}
	}
	return nil
}

func stem(path string) string       { return strings.TrimSuffix(path, filepath.Ext(path)) }
func shadowPath(path string) string { return stem(path) + shadowSuffix }
func isShadow(path string) bool     { return strings.HasSuffix(path, shadowSuffix) }

// shadowed returns the config that a shadow of this name follows, or nil if it has gone.
func (d *directory) shadowed(shadow string) *network {
	for _, n := range d.theirs {
		if n.isSingle() && shadowPath(n.path) == shadow {
			return n
		}
	}
	return nil
}

// isOwnedCopy recognises a copy of the primary config under a name that ISTIO_OWNED_CNI_CONFIG has or had.
func (i *Installer) isOwnedCopy(n *network) bool {
	name := filepath.Base(n.path)
	if name == istioCopyName || name == i.set.OwnedName {
		return true
	}
	// A program that builds its own config from our copy, as Cilium can, adds its plugin after our entry.
	plugins := n.list.plugins
	return len(plugins) > 1 && plugins[len(plugins)-1].IsCopy
}

// originalOf returns the single plugin's config in whose place we put the list n, or nil if we did
// not. Earlier releases renamed x.conf to x.conf.conflist, and HandBack renames it to x.conflist.
func (d *directory) originalOf(n *network) *network {
	// A plugin repeats its network's name if it was once a file of its own.
	if n.isSingle() || len(n.list.plugins) == 0 || n.list.plugins[0].Name != n.name {
		return nil
	}
	path := stem(n.path)
	var keys map[string]json.RawMessage
	_ = json.Unmarshal(n.data, &keys)
	for _, ext := range []string{".conf", ".json"} {
		if sameJSON(keys[wrappedKey], quote(filepath.Base(path)+ext)) {
			path += ext
		}
	}
	if ext := filepath.Ext(path); ext != ".conf" && ext != ".json" {
		return nil
	}
	if original := find(d.files, path); original != nil {
		return original
	}
	original := &network{path: path, data: n.list.unwrap(), mode: n.mode, isRenamed: true}
	if !n.list.hasOurs() || original.parse() != nil {
		return nil
	}
	return original
}

// copyOf returns the first of our copies of a single plugin's config, or nil.
func (d *directory) copyOf(original *network) *network {
	for _, n := range d.copies {
		if d.originals[n.path] == original {
			return n
		}
	}
	return nil
}

// linkDirs returns the other directories that the configs are in, by way of symbolic links.
func (d *directory) linkDirs() (dirs []string) {
	for _, n := range d.files {
		if _, err := os.Readlink(n.path); err != nil {
			continue
		}
		if target, err := filepath.EvalSymlinks(n.path); err == nil {
			dirs = append(dirs, filepath.Dir(target))
		}
	}
	return dirs
}
