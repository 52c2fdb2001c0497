package history

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/tick"
)

const (
	// version rises only when older releases could misread the file. They read its gaps, and pass over the rest.
	version = 1
	// beat is the time between heartbeats, and so the longest that a change goes unsaved. A heartbeat sets the
	// file's modification time, which tells the next agent when this one last ran.
	beat = 2 * time.Second
	// An agent that misses so many beats was frozen or starved, and was not watching.
	missedBeats = 3
	// A save is followed by a pause restPerSave times as long as it took, so that a burst of pods costs little.
	restPerSave = 10
	// keptBeats is how many heartbeats RunningBefore remembers. They span the longest delay of a sync.
	keptBeats = 8
)

type file struct {
	Version int `json:"version"`
	// ID is empty in the file of a release that kept only gaps.
	ID       string `json:"id,omitempty"`
	MergedID string `json:"mergedID,omitempty"`
	// OutsideAt holds, by UID, what Log.OutsideAt returns.
	OutsideAt map[string]time.Time `json:"outsideAt,omitempty"`
	// Booted is when the boot with that ID began, by the same wall clock as the file's other times.
	Booted time.Time `json:"booted,omitzero"`
	BootID string    `json:"bootID,omitempty"`
	agentapi.History
}

func (l *Log) reset(now time.Time) {
	l.id, l.mergedID = rand.Text(), ""
	l.past = agentapi.History{Node: l.past.Node, NotStored: l.past.NotStored, Since: now}
	l.running, l.outsideAt = map[string]*agentapi.PodHistory{}, map[string]time.Time{}
	l.loaded, l.checked = now, map[string]bool{}
	l.unsaved, l.predecessor, l.beats, l.clock = true, time.Time{}, []time.Time{now}, now
}

// Load replaces the history by the one in the run directory. If that cannot be read, it returns why, and the
// history begins now.
func (l *Log) Load(now time.Time) error {
	stored, lastBeat, err := read(l.path)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reset(now)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("%s: %w", l.path, err)
	}
	for i, pod := range stored.Pods {
		if len(pod.Intervals) == 0 {
			stored.Pods[i].Intervals = intervalsOfGaps(pod)
		}
	}
	convert := l.monotonicOf(&stored)
	convertTimes(&stored.History, convert)
	for uid, at := range stored.OutsideAt {
		l.outsideAt[uid] = convert(at)
	}
	if stored.ID == "" {
		stored.ID, stored.RulesOnlyUntil = l.id, now
	}
	l.id, l.mergedID, l.predecessor = stored.ID, stored.MergedID, convert(lastBeat)
	pods := stored.Pods
	stored.Node, stored.NotStored, stored.Pods = l.past.Node, l.past.NotStored, nil
	l.past = stored.History
	for _, pod := range pods {
		if pod.Left.IsZero() {
			l.running[pod.UID] = &pod
		} else {
			l.past.Pods = append(l.past.Pods, pod)
		}
	}
	slices.SortStableFunc(l.past.Pods, func(a, b agentapi.PodHistory) int { return a.Left.Compare(b.Left) })
	addAbsence(&l.past, l.predecessor, now)
	return nil
}

// intervalsOfGaps converts a pod of a release that kept only its gaps, and since when it was captured.
func intervalsOfGaps(pod agentapi.PodHistory) (intervals []agentapi.Interval) {
	for i, gap := range pod.Gaps {
		span, cause := agentapi.Span{From: gap.Noticed, Until: gap.Ended}, agentapi.Condition{Cause: gap.Cause}
		intervals = append(intervals, agentapi.Interval{Earliest: gap.LastGood, Span: span, Condition: cause})
		if i+1 < len(pod.Gaps) {
			intervals = append(intervals, agentapi.Interval{Span: agentapi.Span{From: gap.Ended, Until: pod.Gaps[i+1].Noticed}})
		}
	}
	if !pod.CapturedSince.IsZero() {
		intervals = append(intervals, agentapi.Interval{Span: agentapi.Span{From: pod.CapturedSince}})
	}
	return intervals
}

func read(path string) (stored file, modified time.Time, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return stored, modified, err
	}
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &stored)
	}
	if err == nil && stored.Version != version {
		err = fmt.Errorf("it has format version %d, and this release reads version %d", stored.Version, version)
	}
	return stored, info.ModTime(), err
}

// RunningBefore returns a time shortly before t at which the agent was surely running, or the zero time. It is
// the second beat before t, since an agent that thaws may beat before it has heard what happened meanwhile.
func (l *Log) RunningBefore(t time.Time) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	next, _ := slices.BinarySearchFunc(l.beats, t, time.Time.Compare)
	if next < 2 {
		return time.Time{}
	}
	return l.beats[next-2]
}

// Predecessor returns the last heartbeat of the agent before this one, or the zero time.
func (l *Log) Predecessor() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.predecessor
}

// Checked notes a pass over a pod that was created at the given time. The absence before this agent lasts until its
// first pass over each sandbox that it has inherited, since only that shows what the sandbox's rules were.
func (l *Log) Checked(uid string, created time.Time, isInherited bool, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if created.After(l.loaded) || l.checked[uid] {
		return
	}
	l.checked[uid] = true
	for i, absence := range l.past.Absences {
		if isInherited && !absence.From.After(l.loaded) && !absence.Until.Before(l.loaded) {
			l.past.Absences[i].Until, l.unsaved = later(absence.Until, now), true
		}
	}
}

// Run keeps the file current until ctx is done.
func (l *Log) Run(ctx context.Context, log *slog.Logger) {
	l.mu.Lock()
	// Nobody has watched the pods since Load.
	if last := len(l.past.Absences) - 1; last >= 0 && l.past.Absences[last].Until.Equal(l.beats[0]) {
		l.beats[0] = time.Now()
		l.past.Absences[last].Until = l.beats[0]
	}
	l.mu.Unlock()

	var saving sync.WaitGroup
	defer saving.Wait()
	saving.Go(func() { l.saveNewIntervals(ctx) })

	for failing := false; ctx.Err() == nil; tick.Wait(ctx, beat) {
		err := l.Beat(time.Now())
		if err != nil && !failing {
			log.Warn("cannot save the history on the node", "error", err)
		}
		failing = err != nil
	}
}

// saveNewIntervals saves an incident at once, so that it outlives an agent that is killed before its next beat.
func (l *Log) saveNewIntervals(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.newInterval:
		}
		began := time.Now()
		// The next beat tries again, and reports a failure.
		_ = l.save(began)
		select {
		case <-ctx.Done():
		case <-time.After(min(restPerSave*time.Since(began), beat)):
		}
	}
}

// Beat records a heartbeat, and saves what has changed.
func (l *Log) Beat(now time.Time) error {
	l.noteBeat(now)
	return l.save(now)
}

// save writes what has changed, and dates the file by the last heartbeat.
func (l *Log) save(now time.Time) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	var err error
	changed, lastBeat := l.takeChanges(now)
	if changed != nil {
		err = writeFile(l.path, changed)
	}
	if err == nil {
		err = os.Chtimes(l.path, lastBeat, lastBeat)
	}
	if err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.unsaved = true
	}
	return err
}

func (l *Log) noteBeat(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if last := l.beats[len(l.beats)-1]; now.Sub(last) > missedBeats*beat {
		addAbsence(&l.past, last, now)
		l.unsaved = true
	}
	l.beats = append(l.beats[max(0, len(l.beats)-keptBeats):], now)
	l.followClock(now)
	l.expire(now)
}

// takeChanges returns the file's new content, or nil if nothing has changed.
func (l *Log) takeChanges(now time.Time) (changed *file, lastBeat time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	lastBeat = l.beats[len(l.beats)-1]
	if !l.unsaved {
		return nil, lastBeat
	}
	l.unsaved, l.savedAt = false, now
	h := l.copyPast(now)
	for _, pod := range l.running {
		h.Pods = append(h.Pods, *pod)
	}
	outsideAt := make(map[string]time.Time, len(l.outsideAt))
	for uid, at := range l.outsideAt {
		outsideAt[uid] = l.wall(at)
	}
	return &file{
		Version: version, ID: l.id, MergedID: l.mergedID, OutsideAt: outsideAt,
		Booted: l.wall(l.booted), BootID: l.bootID, History: l.finish(h),
	}, lastBeat
}

// writeFile does not sync, since the run directory does not outlast a loss of power.
func writeFile(path string, content *file) error {
	data, err := json.Marshal(content)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".tmp", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}
