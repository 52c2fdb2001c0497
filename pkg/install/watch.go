package install

import (
	"context"
	"path/filepath"
	"regexp"
	"time"

	"github.com/fsnotify/fsnotify"
)

// settleTime lets a burst of events, our own among them, make one pass.
const settleTime = 5 * time.Millisecond

// temporaryName matches the files that replaceFile makes. If they woke us, a write that fails on a full
// disk would be tried again without a pause.
var temporaryName = regexp.MustCompile(`^\.[^.].*[0-9]$`)

// A watcher waits for files to change. Without inotify it only waits out its time.
type watcher struct {
	inotify *fsnotify.Watcher
}

// newWatcher returns a watcher that only polls beside an error.
func newWatcher() (watcher, error) {
	inotify, err := fsnotify.NewBufferedWatcher(256)
	return watcher{inotify}, err
}

func (w watcher) isPolling() bool { return w.inotify == nil }

func (w watcher) close() {
	if !w.isPolling() {
		_ = w.inotify.Close()
	}
}

// add watches those of the paths that exist. Call it before each pass, since they come and go.
func (w watcher) add(paths []string) {
	if w.isPolling() {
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
	if !w.isPolling() {
		events, overflows = w.inotify.Events, w.inotify.Errors
	}
	deadline := time.After(limit)
	for woken := false; !woken; {
		select {
		case <-ctx.Done():
			return
		case <-deadline:
			woken = true
		case <-overflows:
			woken = true
		case event := <-events:
			woken = !temporaryName.MatchString(filepath.Base(event.Name))
		}
	}
	time.Sleep(settleTime)
	for len(events) > 0 {
		<-events
	}
}
