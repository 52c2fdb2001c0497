package install

import (
	"context"
	"time"

	"github.com/fsnotify/fsnotify"
)

// settleTime lets a burst of events, our own among them, make one pass.
const settleTime = 5 * time.Millisecond

// A watcher waits for files to change. Without inotify it is blind, and only waits out its time.
type watcher struct {
	inotify *fsnotify.Watcher
}

// newWatcher returns a blind watcher beside an error.
func newWatcher() (watcher, error) {
	inotify, err := fsnotify.NewBufferedWatcher(256)
	return watcher{inotify}, err
}

func (w watcher) blind() bool { return w.inotify == nil }

func (w watcher) close() {
	if !w.blind() {
		_ = w.inotify.Close()
	}
}

// add watches those of the paths that exist. Call it before each pass, since they come and go.
func (w watcher) add(paths []string) {
	if w.blind() {
		return
	}
	for _, path := range paths {
		_ = w.inotify.Add(path)
	}
}

// wait returns when something has changed, the limit has passed or ctx is done.
func (w watcher) wait(ctx context.Context, limit time.Duration) {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	if !w.blind() {
		events, overflows = w.inotify.Events, w.inotify.Errors
	}
	select {
	case <-ctx.Done():
		return
	case <-time.After(limit):
	case <-overflows:
	case <-events:
	}
	time.Sleep(settleTime)
	for len(events) > 0 {
		<-events
	}
}
