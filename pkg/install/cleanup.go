package install

import "slices"

// cleanup returns the edits that take our entry out of every file but keep, and undo our copies.
func (d *directory) cleanup(keep string) (edits []edit) {
	// A renamed config comes back before the list that holds its text goes.
	for _, n := range d.theirs {
		if n.isRenamed {
			edits = append(edits, edit{path: n.path, data: n.data, mode: n.mode, basis: n})
		}
	}
	// Links can give one file several names.
	done := map[string]bool{resolve(keep): true}
	for _, n := range d.theirs {
		// Somebody may keep a standalone config here for Multus.
		if file := resolve(n.path); !done[file] && n.list.hasOurs() && !n.list.isStandalone() {
			done[file] = true
			edits = append(edits, edit{path: n.path, data: n.list.withoutOurs().bytes(), mode: n.mode, basis: n})
		}
	}
	for _, path := range d.copyPaths() {
		if path != keep {
			edits = append(edits, d.retire(path)...)
		}
	}
	return append(edits, d.dropInRemovals(keep)...)
}

func (d *directory) dropInRemovals(keep string) (edits []edit) {
	for _, path := range d.dropIns {
		if resolve(path) != resolve(keep) {
			edits = append(edits, removal(path))
		}
	}
	return edits
}

// copyPaths includes a shadow that Multus names although it is missing, as after its original was away.
func (d *directory) copyPaths() (paths []string) {
	for _, n := range d.copies {
		paths = append(paths, n.path)
	}
	for _, path := range d.namedByMultus() {
		if isShadow(path) && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// retire removes a copy that is not to hold our entry. If Multus names the copy it stays, without
// our entry, and goes on following its source.
func (d *directory) retire(path string) []edit {
	if !slices.Contains(d.namedByMultus(), path) {
		return []edit{removal(path)}
	}
	existing := find(d.copies, path)
	source := d.originals[path]
	if isShadow(path) {
		source = d.shadowed(path)
		if source == nil {
			return []edit{removal(path)}
		}
	} else if source == nil {
		source = d.firstBesidesMultus()
	}
	if source == nil || source.err != nil {
		source = existing
	}
	if source == nil || source.err != nil {
		return nil
	}
	return []edit{{path: path, data: source.list.withoutOurs().bytes(), mode: source.mode}}
}

// orphanRemovals removes each shadow whose original has gone, or it would keep a dead network alive.
func (d *directory) orphanRemovals() (edits []edit) {
	for _, n := range d.copies {
		if isShadow(n.path) && d.originals[n.path] == nil {
			edits = append(edits, removal(n.path))
		}
	}
	return edits
}

// shadowRemovals retires all shadows, which would otherwise hide later changes to their originals.
func (d *directory) shadowRemovals() (edits []edit) {
	for _, path := range d.copyPaths() {
		if isShadow(path) {
			edits = append(edits, d.retire(path)...)
		}
	}
	return edits
}
