// Package history keeps the evidence for an audit: since when each pod has been captured, its gaps,
// and the times when no agent was watching.
//
// It lives in one bounded file, whose modification time is the agent's last sign of life. Whatever
// a killed agent had yet to write therefore falls inside the absence that the next one records.
package history

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
)

const (
	maxGapsPerPod = 20
	maxDeparted   = 256
	maxAbsences   = 64
)

// A Pod names one pod, and no later one of the same name.
type Pod struct{ Namespace, Name, UID string }

// A Log is one node's history. It is safe for concurrent use.
type Log struct {
	path        string
	predecessor time.Time

	mu       sync.Mutex
	since    time.Time
	absences []agentapi.Span
	pods     map[string]*agentapi.PodHistory
	unsaved  bool
	// beats are the last signs of life, oldest first.
	beats []time.Time
}

func (l *Log) entry(pod Pod) *agentapi.PodHistory {
	entry := l.pods[pod.UID]
	if entry == nil {
		entry = &agentapi.PodHistory{PodStatus: agentapi.PodStatus{UID: pod.UID}}
		entry.Namespace, entry.Name = pod.Namespace, pod.Name
		l.pods[pod.UID] = entry
	}
	entry.Left = time.Time{}
	return entry
}

func openGap(entry *agentapi.PodHistory) *agentapi.Gap {
	if last := len(entry.Gaps) - 1; last >= 0 && entry.Gaps[last].Ended.IsZero() {
		return &entry.Gaps[last]
	}
	return nil
}

// Captured notes that the pod's rules are in place, which ends any gap.
func (l *Log) Captured(pod Pod, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.entry(pod)
	if gap := openGap(entry); gap != nil {
		gap.Ended = now
	}
	if entry.CapturedSince.IsZero() {
		entry.CapturedSince, l.unsaved = now, true
	}
}

// Lost begins a gap, unless one is going on.
func (l *Log) Lost(pod Pod, gap agentapi.Gap) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.entry(pod)
	if openGap(entry) != nil {
		return
	}
	entry.CapturedSince, l.unsaved = time.Time{}, true
	entry.Gaps = append(entry.Gaps, gap)
	if len(entry.Gaps) > maxGapsPerPod {
		entry.Gaps = slices.Delete(entry.Gaps, 0, 1)
		entry.EarlierGaps++
	}
}

// Left notes that the pod has no sandbox in the mesh any more. Only a pod that had a gap is remembered.
func (l *Log) Left(uid string, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.pods[uid]
	if entry == nil || !entry.Left.IsZero() {
		return
	}
	l.unsaved = true
	if len(entry.Gaps) == 0 {
		delete(l.pods, uid)
		return
	}
	if gap := openGap(entry); gap != nil {
		gap.Ended = now
	}
	entry.CapturedSince, entry.Left = time.Time{}, now
	l.trimDeparted()
}

// trimDeparted drops the pod that left first. The log can then vouch for nothing before its last gap ended.
func (l *Log) trimDeparted() {
	var departed []*agentapi.PodHistory
	for _, entry := range l.pods {
		if !entry.Left.IsZero() {
			departed = append(departed, entry)
		}
	}
	if len(departed) <= maxDeparted {
		return
	}
	first := slices.MinFunc(departed, func(a, b *agentapi.PodHistory) int { return a.Left.Compare(b.Left) })
	delete(l.pods, first.UID)
	l.vouchFrom(first.Gaps[len(first.Gaps)-1].Ended)
}

func (l *Log) vouchFrom(t time.Time) {
	if t.After(l.since) {
		l.since = t
	}
}

func (l *Log) addAbsence(from, until time.Time) {
	l.absences, l.unsaved = append(l.absences, agentapi.Span{From: from, Until: until}), true
	if len(l.absences) > maxAbsences {
		l.vouchFrom(l.absences[0].Until)
		l.absences = slices.Delete(l.absences, 0, 1)
	}
}

// Present lists the UIDs of the pods that have not left.
func (l *Log) Present() (uids []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for uid, entry := range l.pods {
		if entry.Left.IsZero() {
			uids = append(uids, uid)
		}
	}
	return uids
}

// Snapshot returns a copy of the history, in which pods have their names and no other status.
func (l *Log) Snapshot() agentapi.History {
	l.mu.Lock()
	defer l.mu.Unlock()
	snapshot := agentapi.History{Since: l.since, Absences: slices.Clone(l.absences)}
	for _, entry := range l.pods {
		pod := *entry
		pod.Gaps = slices.Clone(pod.Gaps)
		snapshot.Pods = append(snapshot.Pods, pod)
	}
	slices.SortFunc(snapshot.Pods, func(a, b agentapi.PodHistory) int { return cmp.Compare(a.UID, b.UID) })
	return snapshot
}
