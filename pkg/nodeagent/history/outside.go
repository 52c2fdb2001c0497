package history

// This file remembers when each running pod was last known to be outside the mesh by right. If the pod then turns out
// to belong in the mesh, that bounds its gap, also for a later agent.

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

// OutsideAt returns when a pod that has yet to be observed in the mesh was last outside by right, or the zero time.
// staleStart says that it has run outside only on stale labels.
func (l *Log) OutsideAt(uid string) (at time.Time, staleStart bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, isKnown := l.outsideAt[uid]
	return at, isKnown && at.IsZero()
}
