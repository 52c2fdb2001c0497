package history

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
)

const (
	// routinePause is the least time between two writes with no incident. A tenth of it is added as jitter.
	routinePause = 5 * time.Minute
	// batchPause lets the rest of an incident join its write, and incidentPause is the least time between two such.
	batchPause    = 2 * time.Second
	incidentPause = 10 * time.Second
	// retryPause follows a failure that may pass, and refusalPause one that takes a change of the cluster.
	retryPause   = 5 * time.Second
	refusalPause = time.Minute
)

var errUnreadable = errors.New("the stored history is left as it is")

// A Store holds the node's object. kube.Client is one.
type Store interface {
	// History returns nil if there is no object.
	History(context.Context) (*nodehistory.Object, error)
	// SaveHistory creates an object that has no resource version, and replaces any other. It returns the new version.
	SaveHistory(context.Context, *nodehistory.Object) (version string, err error)
}

// An Uploader keeps a copy of a history in the API server. It is not safe for concurrent use.
type Uploader struct {
	History *Log
	Store   Store
	Log     *slog.Logger

	// version is that of the stored object, if isRead says that the object has been read.
	version string
	isRead  bool
}

// Run writes after each incident, and otherwise every few minutes, until ctx is done. The file on the node keeps
// all that an outage delays.
func (u *Uploader) Run(ctx context.Context) {
	u.isRead = false
	var lastIncident time.Time
	for refusals := 0; ; {
		err := u.Upload(ctx)
		pause, incident := wait.Jitter(routinePause, 0.1), u.History.incident
		switch {
		case isRefusal(err):
			refusals++
			pause, incident = min(time.Duration(refusals)*refusalPause, routinePause), nil
		case err != nil:
			pause, incident = wait.Jitter(retryPause, 1), nil
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			continue
		case <-incident:
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(batchPause, incidentPause-time.Since(lastIncident))):
			lastIncident = time.Now()
		}
	}
}

func isRefusal(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsInvalid(err) ||
		errors.Is(err, errUnreadable)
}

// Upload writes once. It first takes in a stored history that the node's file does not continue, as after a reboot.
func (u *Uploader) Upload(ctx context.Context) error {
	wasRead := u.isRead
	err := u.readAndWrite(ctx)
	if wasRead && (apierrors.IsConflict(err) || apierrors.IsNotFound(err)) {
		// Somebody has edited or deleted the object, and an agent that stops gets no later upload.
		err = u.readAndWrite(ctx)
	}
	why := ""
	switch {
	case apierrors.IsForbidden(err):
		why = "the agent may not write its " + nodehistory.Kind + ", as under Istio's chart"
	case apierrors.IsNotFound(err):
		why = "the cluster has no definition of " + nodehistory.Kind
	case err != nil && ctx.Err() != nil:
		return err
	case err != nil:
		why = "it cannot be written just now: " + err.Error()
	}
	if u.History.SetNotStored(why) && why != "" {
		u.Log.Info("the history is kept only on the node", "why", why)
	}
	return err
}

func (u *Uploader) readAndWrite(ctx context.Context) error {
	err := u.readOnce(ctx)
	if err == nil {
		err = u.write(ctx)
	}
	u.isRead = err == nil
	return err
}

func (u *Uploader) readOnce(ctx context.Context) error {
	if u.isRead {
		return nil
	}
	object, err := u.Store.History(ctx)
	if u.version = ""; err != nil || object == nil {
		return err
	}
	stored, err := object.History()
	if err != nil {
		return fmt.Errorf("%w: %w", errUnreadable, err)
	}
	u.version = object.Metadata.ResourceVersion
	u.History.merge(object, stored)
	return nil
}

func (u *Uploader) write(ctx context.Context) error {
	// What has happened so far is in this write.
	select {
	case <-u.History.incident:
	default:
	}
	object, err := u.History.object(time.Now())
	if err != nil {
		return err
	}
	// The next agent takes its file for the whole of an object that names it, and replaces the object by it.
	saveErr := u.History.save(time.Now())
	if saveErr != nil && !errors.Is(saveErr, syscall.ENOSPC) {
		return saveErr
	}
	object.Metadata.ResourceVersion = u.version
	if u.version, err = u.Store.SaveHistory(ctx, object); err == nil && saveErr != nil {
		u.History.discardFile()
	}
	return err
}

// discardFile is for a file that lacks some of the stored history, since the disk is full. Its room may be enough for
// a new one. If not, the next agent continues from the object, as after a reboot.
func (l *Log) discardFile() {
	_ = os.Remove(l.path)
	// The next beat tries again, and reports a failure.
	_ = l.save(time.Now())
}

// SetNotStored notes why the history is not in the API server, and reports whether there was no such reason before.
func (l *Log) SetNotStored(why string) (wasStored bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	wasStored, l.past.NotStored = l.past.NotStored == "", why
	return wasStored
}

// object returns the history as if the node had ended now, within the size limit.
func (l *Log) object(now time.Time) (*nodehistory.Object, error) {
	// The agent may have yet to notice what happened in the last moments. If the node ends now, it never will, so the
	// object must not claim to cover them.
	noticedUntil := l.RunningBefore(now)
	l.mu.Lock()
	h, id := l.copyPast(later(noticedUntil, l.beats[0])), l.id
	for _, pod := range l.running {
		addEnded(&h, *pod, now)
	}
	h = l.finish(h)
	l.mu.Unlock()

	h.NotStored = ""
	slices.SortStableFunc(h.Pods, func(a, b agentapi.PodHistory) int { return a.Left.Compare(b.Left) })
	for i := range h.Counts {
		// Nanoseconds would be most of a count's size.
		c := &h.Counts[i]
		c.From, c.Until = c.From.Truncate(time.Second), c.Until.Truncate(time.Second).Add(time.Second)
	}
	for {
		object, err := nodehistory.New(h)
		if err != nil {
			return nil, err
		}
		if object.Writer = id; len(object.Data) <= nodehistory.MaxData || !shrink(&h) {
			return object, nil
		}
	}
}

// merge puts an object's history ahead of this one, unless this one continues it already.
func (l *Log) merge(object *nodehistory.Object, older agentapi.History) {
	l.mu.Lock()
	defer l.mu.Unlock()
	writer := object.Writer
	if writer == l.id || writer == l.mergedID && writer != "" {
		return
	}
	l.mergedID, l.unsaved = writer, true
	h := &l.past
	// The clock may have been set since this history began.
	since, booted := l.wall(h.Since), l.wall(l.booted)
	absences := slices.Concat(older.Absences, h.Absences)
	unwatched := older.Until
	if seen := object.Metadata.Annotations.NodeSeen; seen.After(unwatched) && seen.Before(since) {
		// This stays an absence of its own, so that a later node of the same name does not excuse it.
		absences = append(absences, agentapi.Span{From: unwatched, Until: seen})
		unwatched = seen.Add(time.Nanosecond)
	}
	if unwatched.Before(since) {
		absences = append(absences, agentapi.Span{From: unwatched, Until: l.monotonic(since)})
	}
	if older.Since.Before(since) {
		h.Since = older.Since
	}
	addCreation(h, older.NodeCreated)
	for _, restart := range older.Restarts {
		addRestart(h, restart)
	}
	if silence := booted.Sub(older.Until); silence > 0 && silence <= nodehistory.LongestOff {
		addRestart(h, l.monotonic(booted))
	}
	h.Absences, h.Outages = joinSpans(absences), joinSpans(slices.Concat(older.Outages, h.Outages))
	h.Counts, h.Dropped = slices.Concat(older.Counts, h.Counts), h.Dropped.Join(older.Dropped)
	h.CountsSince = later(h.CountsSince, older.CountsSince)
	h.RulesOnlyUntil = later(h.RulesOnlyUntil, older.RulesOnlyUntil)

	var ended []agentapi.PodHistory
	for _, pod := range older.Pods {
		same := l.running[pod.UID]
		if at := slices.IndexFunc(h.Pods, func(p agentapi.PodHistory) bool { return p.UID == pod.UID }); at >= 0 {
			same = &h.Pods[at]
		}
		if same == nil {
			ended = append(ended, pod)
			continue
		}
		// The two overlap if an older release has kept the file in between.
		earlier := slices.DeleteFunc(pod.Intervals, func(i agentapi.Interval) bool {
			return slices.ContainsFunc(same.Intervals, func(own agentapi.Interval) bool { return own.From.Equal(i.From) })
		})
		same.Intervals = append(earlier, same.Intervals...)
	}
	h.Pods = append(ended, h.Pods...)
	limitCounts(h)
}
