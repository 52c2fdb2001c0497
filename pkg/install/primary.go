package install

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"istio-cni/pkg/settings"
)

// findPrimary returns the config that the runtime would use if our copies were not there.
//
// If the first file stays broken, containerd starts no pod but CRI-O uses the next. The next is then
// returned beside the error.
func (i *Installer) findPrimary(d *directory) (*network, error) {
	if i.isPinned() {
		return i.findPinned(d)
	}
	if len(d.theirs) == 0 {
		return nil, fmt.Errorf("waiting for the primary CNI to write a network config into %s. %s",
			d.path, i.directoryAdvice())
	}
	first := d.theirs[0]
	if first.err == nil {
		return first, nil
	}
	// A copy or a drop-in file of the first network must outlast the break.
	keepsFiles := i.set.Owned || i.set.DropIn == settings.On || len(d.dropIns) > 0 || d.copyOf(first) != nil
	mayBeHalfWritten := time.Since(first.modified) <= conflictWindow
	if keepsFiles || mayBeHalfWritten {
		return nil, first.err
	}
	for _, next := range d.theirs[1:] {
		if next.err == nil {
			return next, first.err
		}
	}
	return nil, first.err
}

func (i *Installer) isPinned() bool { return i.set.ConfName != "" && i.set.ConfName != i.set.OwnedName }

// findPinned, like Istio, accepts x.conf for x.conflist and the other way round.
func (i *Installer) findPinned(d *directory) (*network, error) {
	name := i.set.ConfName
	for _, spelling := range []string{name, name + "list", strings.TrimSuffix(name, "list"), stem(name)} {
		n := find(d.theirs, filepath.Join(d.path, spelling))
		if n == nil {
			continue
		}
		if n.err != nil {
			return nil, n.err
		}
		return n, nil
	}
	return nil, fmt.Errorf("waiting for %s in %s, which CNI_CONF_NAME names. %s", name, d.path, i.directoryAdvice())
}
