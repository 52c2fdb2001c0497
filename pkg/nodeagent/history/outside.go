package history

// This file remembers when each running pod was last seen outside the mesh with up-to-date labels. If the pod later
// proves to belong in the mesh, its gap cannot have begun before that time. A later agent can use it too.

import "time"

// outsideSavePause keeps an idle node from saving its file for each pod that is still outside.
const outsideSavePause = time.Minute

// NoteOutside notes that a pod's labels left it outside the mesh at a time. Stale labels prove nothing.
func (l *Log) NoteOutside(uid string, areLabelsStale bool, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before, isKnown := l.outsideAt[uid]
	switch {
	case !areLabelsStale:
		l.outsideAt[uid] = at
		l.unsaved = l.unsaved || before.IsZero() || at.Sub(l.savedAt) > outsideSavePause
	case !isKnown:
		l.outsideAt[uid], l.unsaved = time.Time{}, true
		signal(l.newInterval)
	}
}

// OutsideAt returns when up-to-date labels last left a pod outside the mesh. It is zero if they never did, or if the
// pod has been observed in the mesh since. staleStart says that it has run outside only on stale labels.
func (l *Log) OutsideAt(uid string) (at time.Time, staleStart bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, isKnown := l.outsideAt[uid]
	return at, isKnown && at.IsZero()
}
