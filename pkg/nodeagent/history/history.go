// Package history keeps one node's evidence for an audit: each pod's life as intervals, and the times when no
// agent was watching.
//
// The history lives in a file on the node (file.go), whose modification time is the agent's last heartbeat.
// Whatever a killed agent had yet to write therefore falls inside the absence that the next one records. A copy
// in the API server (upload.go) outlives the node. limits.go says what is dropped for room.
package history

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// A Pod names one pod, and no later one of the same name.
type Pod struct {
	Namespace, Name, UID string
	Mode                 mesh.Mode
}

// A Log is one node's history. It is safe for concurrent use.
//
// The times that it is given keep their monotonic reading, so that a step of the clock changes no duration.
type Log struct {
	path      string
	retention time.Duration
	// booted is when the monotonic clock began, and bootID tells this boot from any other.
	booted time.Time
	bootID string
	// incident tells the uploader of a change that must not wait for the next routine write.
	incident chan struct{}
	// newInterval tells Run of a change that must not wait for the next beat.
	newInterval chan struct{}

	// saving is held while the file is written, so that no older content replaces a newer one. It comes before mu.
	saving sync.Mutex

	mu sync.Mutex
	// id identifies the file, and mergedID the stored history that it has taken in.
	id, mergedID string
	// past has all but the running pods, which are in running by UID.
	past    agentapi.History
	running map[string]*agentapi.PodHistory
	// outsideAt is by UID. outside.go describes it.
	outsideAt map[string]time.Time
	unsaved   bool
	savedAt   time.Time
	// predecessor is the last heartbeat of the agent before this one, and beats are this one's, oldest first.
	predecessor time.Time
	beats       []time.Time
	// loaded is when this agent took the history over, and checked has the older pods that it has checked since.
	loaded  time.Time
	checked map[string]bool
	// clock is a reading of both clocks since the wall clock's last step.
	clock time.Time
}

// New returns an empty history, which Load continues from the run directory.
func New(runDir, node string, retention time.Duration, now time.Time) *Log {
	l := &Log{path: agentapi.HistoryPath(runDir), retention: retention}
	l.incident, l.newInterval = make(chan struct{}, 1), make(chan struct{}, 1)
	l.booted, l.bootID = thisBoot()
	l.past.Node = node
	l.reset(now)
	return l
}

// SetNodeCreated notes when the node joined the cluster. That is stored at once, since without it the history of a
// node that soon goes again seems to have begun late.
func (l *Log) SetNodeCreated(created time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if addCreation(&l.past, created) {
		l.unsaved = true
		signal(l.incident)
	}
}

// addCreation keeps the first creation under the node's name, and any later one as a restart. It reports a change.
func addCreation(h *agentapi.History, created time.Time) bool {
	first := h.NodeCreated
	switch {
	case created.IsZero() || created.Equal(first):
		return false
	case first.IsZero() || created.Before(first):
		h.NodeCreated = created
		addRestart(h, first)
		return true
	}
	return addRestart(h, created)
}

// addRestart leaves out a time from before the history. It reports a change.
func addRestart(h *agentapi.History, restart time.Time) bool {
	at, isKnown := slices.BinarySearchFunc(h.Restarts, restart, time.Time.Compare)
	if isKnown || !restart.After(h.Since) {
		return false
	}
	// A snapshot may share the slice.
	h.Restarts = slices.Insert(slices.Clone(h.Restarts), at, restart)
	h.Restarts = h.Restarts[max(0, len(h.Restarts)-maxSpans):]
	return true
}

// Observe notes a running pod's condition, which began between earliest and noticed. It begins an interval only
// if that is a change.
func (l *Log) Observe(pod Pod, now agentapi.Condition, earliest, noticed time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.entry(pod)
	if !now.Outside {
		delete(l.outsideAt, pod.UID)
	}
	if last := openInterval(entry); last != nil {
		if now.Outside && (!last.Outside || last.Cause == agentapi.GapLeft) {
			now.Cause = agentapi.GapLeft
		}
		// A pod that still lacks its rules is in the same gap, whatever the newest attempt has found.
		if now.Equal(last.Condition) || lacksRules(now) && lacksRules(last.Condition) {
			return
		}
		noticed = later(noticed, last.From)
		last.Until = noticed
	}
	if earliest.After(noticed) {
		// Two clocks disagree, so nobody knows.
		earliest = time.Time{}
	}
	next := agentapi.Interval{Earliest: earliest, Span: agentapi.Span{From: noticed}, Condition: now}
	if len(entry.Intervals) >= maxIntervals {
		// The node keeps the exact times of the outages that the pod's intervals are about to lose.
		l.past.Outages = addOutages(l.past.Outages, entry.Intervals)
	}
	entry.Intervals = append(entry.Intervals, next)
	limitIntervals(entry)
	l.unsaved = true
	// An ordinary start waits for the next beat, so that no ADD competes with a save.
	if len(entry.Intervals) > 1 || now.Cause != "" || now.Unserved || len(now.Exemptions) > 0 {
		signal(l.newInterval)
	}
	if len(entry.Intervals) > 1 || now.Cause != "" || now.Unserved {
		signal(l.incident)
	}
}

// entry returns a running pod's entry. That of a pod with a new sandbox goes on from the old one.
func (l *Log) entry(pod Pod) *agentapi.PodHistory {
	entry := l.running[pod.UID]
	if entry == nil {
		entry = &agentapi.PodHistory{}
		if at := slices.IndexFunc(l.past.Pods, func(p agentapi.PodHistory) bool { return p.UID == pod.UID }); at >= 0 {
			*entry = l.past.Pods[at]
			l.past.Pods = slices.Delete(l.past.Pods, at, at+1)
		}
		entry.Namespace, entry.Name, entry.UID, entry.Left = pod.Namespace, pod.Name, pod.UID, time.Time{}
		l.running[pod.UID] = entry
	}
	if pod.Mode != mesh.None || entry.Mode == "" {
		entry.Mode = pod.Mode
	}
	return entry
}

func signal(to chan<- struct{}) {
	select {
	case to <- struct{}{}:
	default:
	}
}

// End notes that the pod's sandbox has ended.
func (l *Log) End(uid string, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.outsideAt, uid)
	entry := l.running[uid]
	if entry == nil {
		return
	}
	if last := openInterval(entry); last != nil && last.Cause != "" {
		signal(l.incident)
	}
	delete(l.running, uid)
	addEnded(&l.past, *entry, now)
	limitCounts(&l.past)
	l.unsaved = true
}

// IsUnserved reports whether a running pod was last observed in an outage.
func (l *Log) IsUnserved(uid string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.running[uid]
	return entry != nil && openInterval(entry) != nil && openInterval(entry).Unserved
}

// Running lists the UIDs of the pods that have not ended.
func (l *Log) Running() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.running))
}

// Snapshot returns the history as it is now. Its pods have their names and their mode, and no other status.
func (l *Log) Snapshot(now time.Time) agentapi.History {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.copyPast(now)
	for _, entry := range l.running {
		h.Outages = addOutages(h.Outages, entry.Intervals)
		if isPlain(entry.Intervals) && entry.Intervals[0].Outside {
			addCount(&h, *entry, time.Time{})
		} else {
			h.Pods = append(h.Pods, *entry)
		}
	}
	return l.finish(h)
}

// copyPast returns a copy to which pods may be added. The pods' intervals are still shared.
func (l *Log) copyPast(now time.Time) agentapi.History {
	h := l.past
	h.Until = now
	h.Pods, h.Counts, h.Outages = slices.Clone(h.Pods), slices.Clone(h.Counts), slices.Clone(h.Outages)
	return h
}

// finish gives a copy its own slices, what is derived from the intervals, and the times of today's wall clock.
func (l *Log) finish(h agentapi.History) agentapi.History {
	convertTimes(&h, l.wall)
	for i := range h.Pods {
		pod := &h.Pods[i]
		pod.Gaps, pod.CapturedSince = agentapi.GapsOf(pod.Intervals), capturedSince(pod.Intervals)
	}
	slices.SortFunc(h.Pods, func(a, b agentapi.PodHistory) int { return cmp.Compare(a.UID, b.UID) })
	return h
}

func openInterval(pod *agentapi.PodHistory) *agentapi.Interval {
	if last := len(pod.Intervals) - 1; last >= 0 && pod.Intervals[last].Until.IsZero() {
		return &pod.Intervals[last]
	}
	return nil
}

func lacksRules(c agentapi.Condition) bool {
	return c.Cause != "" && c.Cause != agentapi.GapLeft && c.Cause != agentapi.GapBypassed
}

// capturedSince returns the start of the present capture with its present exemptions. An outage does not break it.
func capturedSince(intervals []agentapi.Interval) (since time.Time) {
	for _, i := range slices.Backward(intervals) {
		sameExemptions := slices.Equal(i.Exemptions, intervals[len(intervals)-1].Exemptions)
		if i.Outside || i.Cause != "" || !sameExemptions || !i.Until.Equal(since) {
			break
		}
		since = i.From
	}
	return since
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
