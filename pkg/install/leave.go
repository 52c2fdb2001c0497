package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const markText = "istio-cni was uninstalled. While this file is here, its plugin passes all pods through.\n"

// Uninstall restores the network configs and removes the credentials. No Sync may
// run beside it. The binary stays, since runtimes call it for DEL from the config that
// they cached, and beside it a mark by which a stale copy of our entry passes pods through.
func (i *Installer) Uninstall() error {
	// Each step helps pods to start even if another has failed.
	markErr := replaceName(i.markPath(), strings.NewReader(markText), 0o644, func() error { return nil })
	if markErr != nil {
		markErr = fmt.Errorf("writing %s: %w", i.markPath(), markErr)
	}
	var binaryErr error
	// A link may lead nowhere, which would fail each DEL, or to a plugin that does not see the mark.
	if _, err := os.Readlink(i.binaryPath()); err == nil {
		_, binaryErr = i.installBinary()
	}
	configErr := retryIfChanged(i.removeEntries)
	return errors.Join(markErr, binaryErr, configErr, removal(i.kubeconfigPath()).apply())
}

func (i *Installer) removeEntries() error {
	d, err := i.readDirectory()
	if err != nil {
		return err
	}
	edits := d.cleanup("")
	standalone := find(d.theirs, i.standalonePath())
	if !i.set.Chained && standalone != nil && standalone.list.isStandalone() {
		edits = append(edits, removal(standalone.path))
	}
	return i.applyAll(needed(edits))
}

// HandBack leaves our entry where Istio's installer will look for its own: in the primary config, or
// in the copy under Istio's name. The plugin is in the chain throughout. No Sync may run beside it.
func (i *Installer) HandBack() error {
	if !i.set.Chained || i.set.Owned && i.set.OwnedName == istioCopyName {
		return nil
	}
	if err := retryIfChanged(i.moveEntryInline); err != nil {
		return fmt.Errorf("handing the network config back: %w", err)
	}
	return nil
}

func (i *Installer) moveEntryInline() error {
	d, err := i.readDirectory()
	if err != nil {
		return err
	}
	if !i.hasBinary() {
		// An entry would keep every pod from starting, and so the agent that could install a plugin.
		return i.applyAll(d.dropInRemovals(""))
	}
	primary, err := i.findPrimary(d)
	switch {
	case primary == nil:
		// Istio's installer would never remove a drop-in file, and its plugin would run twice.
		return errors.Join(err, i.applyAll(d.dropInRemovals("")))
	case len(primary.list.plugins) == 0, i.joinsThroughMultus(primary):
		return nil // there is no other place for the entry
	case primary.isSingle():
		return i.renameAsIstioDoes(d, primary)
	}
	join, err := i.write(primary.path, primary.list, i.inlineEntry(), primary)
	if err != nil {
		return err
	}
	return i.applyAll(needed(append([]edit{join}, d.cleanup(join.path)...)))
}

// renameAsIstioDoes turns x.conf into x.conflist. Istio's installer would do just that to x.conf, but
// it would take our shadow for the primary config, and never follow the original. The list says what
// it was made from, so that if the next agent is ours after all, it puts x.conf back.
func (i *Installer) renameAsIstioDoes(d *directory, primary *network) error {
	path := stem(primary.path) + listExt
	if find(d.theirs, path) != nil {
		return fmt.Errorf("our entry stays in a copy of %s, since %s is taken", primary.path, path)
	}
	list := primary.list
	if existing := d.copyOf(primary); existing != nil {
		list = withAdditions(list, existing.list)
	}
	list.head = fmt.Appendf(nil, "{%s:%s,%s", quote(wrappedKey), quote(filepath.Base(primary.path)), list.head[1:])
	join, err := i.write(path, list, i.inlineEntry(), primary)
	if err != nil {
		return err
	}
	edits := []edit{join}
	// An x.json sorts after the list, and can stay.
	if primary.path < path {
		edits = append(edits, edit{path: primary.path, basis: primary})
	}
	cleanup := slices.DeleteFunc(d.cleanup(path), func(e edit) bool { return e.path == primary.path })
	return i.applyAll(needed(append(edits, cleanup...)))
}

// retryIfChanged does for a last pass what the next Sync does for any other.
func retryIfChanged(pass func() error) (err error) {
	for range 5 {
		err = pass()
		if !errors.Is(err, errChanged) {
			break
		}
	}
	return err
}
