package history

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
)

const (
	// version rises only when older releases could misread the file.
	version = 1
	// beat is the time between signs of life, and so the longest that a change goes unsaved.
	beat = 2 * time.Second
	// An agent that misses so many beats was frozen or starved, and was not watching.
	missedBeats = 3
	// keptBeats reach back further than a sync can be put off.
	keptBeats = 8
)

type file struct {
	Version int `json:"version"`
	agentapi.History
}

// Open continues the history in a run directory. If that cannot be read, it returns why, and a log
// that vouches only from now on.
func Open(runDir string, now time.Time) (*Log, error) {
	l := &Log{path: agentapi.HistoryPath(runDir), since: now, pods: map[string]*agentapi.PodHistory{}, unsaved: true, beats: []time.Time{now}}
	stored, lastSign, err := read(l.path)
	if errors.Is(err, fs.ErrNotExist) {
		return l, nil
	}
	if err != nil {
		return l, fmt.Errorf("%s: %w", l.path, err)
	}
	l.since, l.absences, l.predecessor = stored.Since, stored.Absences, lastSign
	for _, pod := range stored.Pods {
		if pod.Left.IsZero() || len(pod.Gaps) > 0 {
			l.pods[pod.UID] = &pod
		}
	}
	l.addAbsence(lastSign, now)
	return l, nil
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

// Predecessor returns the last sign of life of the agent before this one, or the zero time.
func (l *Log) Predecessor() time.Time { return l.predecessor }

// Run keeps the file current until ctx is done.
func (l *Log) Run(ctx context.Context, log *slog.Logger) {
	ticker := time.NewTicker(beat)
	defer ticker.Stop()
	failing := false
	for running := true; ; {
		err := l.Beat(time.Now())
		if err != nil && !failing {
			log.Warn("cannot save the history of gaps", "error", err)
		}
		failing = err != nil
		if !running {
			return
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			running = false
		}
	}
}

// Beat gives a sign of life, and saves what has changed.
func (l *Log) Beat(now time.Time) error {
	l.mu.Lock()
	if last := l.beats[len(l.beats)-1]; now.Sub(last) > missedBeats*beat {
		l.addAbsence(last, now)
	}
	l.beats = append(l.beats[max(0, len(l.beats)-keptBeats):], now)
	unsaved := l.unsaved
	l.unsaved = false
	l.mu.Unlock()

	var err error
	if unsaved {
		err = l.save()
	}
	if err == nil {
		err = os.Chtimes(l.path, now, now)
	}
	if err != nil {
		l.mu.Lock()
		l.unsaved = true
		l.mu.Unlock()
	}
	return err
}

func (l *Log) save() error {
	data, err := json.Marshal(file{version, l.Snapshot()})
	if err != nil {
		return err
	}
	temp := l.path + ".tmp"
	if err := os.WriteFile(temp, data, 0o600); err != nil {
		return err
	}
	return os.Rename(temp, l.path)
}
