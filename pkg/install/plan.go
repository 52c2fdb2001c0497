package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"path/filepath"

	"istio-cni/pkg/settings"
)

// An editList leaves our entry in one file and in no other.
type editList struct {
	// config is the file by which the runtime gets our entry, or empty if there can be none.
	config  string
	primary *network
	// noDropIn says why config is no drop-in file.
	noDropIn string
	// edits start with the one that writes our entry, so that the plugin may run twice for a moment
	// but is never out of the chain.
	edits []edit
	// err is why the plugin does not count as installed. There can be edits beside it.
	err error
}

func (i *Installer) planEdits(host Host, d *directory) editList {
	if !i.set.Chained {
		return i.planStandalone(d)
	}
	primary, primaryErr := i.findPrimary(d)
	if primary == nil {
		return editList{edits: d.orphanRemovals(), err: primaryErr}
	}
	config := ""
	source := d.firstBesidesMultus()
	if i.joinsThroughMultus(primary) && source != nil && source.err == nil {
		// Multus keeps our entry for as long as the config that it copies has it.
		config, primary = primary.path, source
	}
	noDropIn := i.whyNoDropIn(host, d, primary)
	join, err := i.join(host, d, primary, noDropIn == "")
	if err != nil {
		return editList{edits: d.orphanRemovals(), err: cmp.Or(primaryErr, err)}
	}
	return editList{
		config:   cmp.Or(config, join.path),
		primary:  primary,
		noDropIn: noDropIn,
		edits:    append([]edit{join}, d.cleanup(join.path)...),
		err:      primaryErr,
	}
}

func (i *Installer) joinsThroughMultus(primary *network) bool {
	return !i.set.Owned && i.set.DropIn != settings.On && !i.isPinned() && i.embedsEntry(primary)
}

// join returns the edit that chains our entry to the primary, in the way that the settings ask for.
func (i *Installer) join(host Host, d *directory, primary *network, byDropIn bool) (edit, error) {
	switch {
	case i.set.DropIn == settings.On:
		join, err := i.joinByDropIn(primary)
		if err != nil {
			return edit{}, err
		}
		return join, checkRuntime(host)
	case byDropIn || len(primary.list.plugins) == 0:
		// An empty list takes all its plugins from drop-in files, and inline we would run first.
		return i.joinByDropIn(primary)
	case i.set.Owned:
		path := filepath.Join(d.path, i.set.OwnedName)
		if path > primary.path {
			return edit{}, fmt.Errorf("the runtime would use %s and not our copy; "+
				"give ISTIO_OWNED_CNI_CONFIG_FILENAME a name that sorts first", primary.path)
		}
		return i.joinByCopy(d, primary, path)
	case primary.isSingle():
		return i.joinByCopy(d, primary, shadowPath(primary.path))
	default:
		return i.write(primary.path, primary.list, i.inlineEntry(), primary)
	}
}

// joinByCopy keeps the plugins that other installers have added to our copy, or we would undo their work.
func (i *Installer) joinByCopy(d *directory, primary *network, path string) (edit, error) {
	list := primary.list.withoutOurs()
	existing := cmp.Or(find(d.copies, path), d.copyOf(primary))
	// Once a list has changed, there is no telling another installer's plugin from one that it dropped.
	if existing != nil && (d.originals[existing.path] == primary || bytes.Equal(primary.data, i.lastPrimary)) {
		list = withAdditions(list, existing.list)
	}
	join, err := i.write(path, list, i.copyEntry(), primary)
	if err == nil && existing != nil && existing.path == path && sameJSON(existing.data, join.data) {
		join.data = existing.data
	}
	return join, err
}

// withAdditions appends to the source's list what its copy has besides: our entry, and others'.
func withAdditions(source, copied conflist) conflist {
	inherited := len(source.plugins)
	for _, p := range copied.plugins {
		if inherited > 0 && !p.isOurs() {
			inherited--
		} else if inherited == 0 {
			source = source.plus(p.text)
		}
	}
	return source
}

// write returns the edit that writes list, which comes from primary, to path with entry in it.
func (i *Installer) write(path string, list conflist, entry []byte, primary *network) (edit, error) {
	list, err := list.withOurs(entry)
	if err != nil {
		return edit{}, fmt.Errorf("%s cannot be the primary config: %w", primary.path, err)
	}
	return edit{path: path, data: list.bytes(), mode: i.fileMode(primary.mode), basis: primary}, nil
}

func (i *Installer) standalonePath() string {
	return filepath.Join(i.set.ConfDir, cmp.Or(i.set.ConfName, "YYY-istio-cni.conf"))
}

// planStandalone leaves our entry in other programs' configs alone, where somebody may keep it for Multus.
func (i *Installer) planStandalone(d *directory) editList {
	path := i.standalonePath()
	if n := find(d.files, path); n != nil && n.err == nil && !n.list.isStandalone() {
		return editList{err: fmt.Errorf("%s is another plugin's config; "+
			"give CNI_CONF_NAME a new name, or set CHAINED_CNI_PLUGIN=true", path)}
	}
	entry := i.entry
	entry.CNIVersion = "0.3.1"
	data, err := json.MarshalIndent(entry, "", "  ")
	if err != nil {
		return editList{err: err}
	}
	if filepath.Ext(path) == listExt {
		data = wrap(data, entry.Name, entry.CNIVersion)
	}
	edits := []edit{{path: path, data: data, mode: i.fileMode(0o600)}}
	edits = append(edits, d.shadowRemovals()...)
	return editList{config: path, noDropIn: "it needs CHAINED_CNI_PLUGIN=true", edits: edits}
}

func (i *Installer) inlineEntry() []byte {
	data, _ := json.Marshal(i.entry) // it holds nothing that can fail
	return data
}

func (i *Installer) copyEntry() []byte {
	entry := i.entry
	entry.Copy = true
	data, _ := json.Marshal(entry)
	return data
}

func (i *Installer) fileMode(mode fs.FileMode) fs.FileMode {
	if i.set.GroupRead {
		return mode | 0o040
	}
	return mode
}
