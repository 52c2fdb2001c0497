package netfilter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Watcher waits for the feeds of a whole node, in one goroutine.
type Watcher struct {
	epoll *os.File
	raw   syscall.RawConn

	// mu guards entries, and the fields of every Watch and entry.
	mu      sync.Mutex
	entries map[int32]*entry
	lastID  int32
}

// An entry is a feed in the epoll set. It is named by a number that, unlike a descriptor's, is not reused.
type entry struct {
	id    int32
	feed  *Feed
	watch *Watch
	// spent says that epoll has reported the feed, and will not again until it is told to.
	spent bool
}

// NewWatcher returns a Watcher, which Run closes.
func NewWatcher() (*Watcher, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("watching the kernel: %w", err)
	}
	// As a non-blocking file it is waited for by Go's own poller, and holds no thread.
	err = unix.SetNonblock(fd, true)
	w := &Watcher{epoll: os.NewFile(uintptr(fd), "epoll"), entries: map[int32]*entry{}}
	if err == nil {
		w.raw, err = w.epoll.SyscallConn()
	}
	if err != nil {
		_ = w.epoll.Close()
		return nil, fmt.Errorf("watching the kernel: %w", err)
	}
	return w, nil
}

// Run calls the function of each Watch whose feeds have notifications, until the context ends.
func (w *Watcher) Run(ctx context.Context) {
	stop := context.AfterFunc(ctx, func() { _ = w.epoll.Close() })
	defer stop()
	events := make([]unix.EpollEvent, 64)
	for {
		count := 0
		err := w.raw.Read(func(fd uintptr) (done bool) {
			n, err := unix.EpollWait(int(fd), events, 0)
			count = max(n, 0)
			return n > 0 || errors.Is(err, unix.EINTR)
		})
		if err != nil {
			return
		}
		for _, event := range events[:count] {
			if onChange := w.take(event.Fd); onChange != nil {
				onChange()
			}
		}
	}
}

// take returns the function to call for an event, if there is one.
func (w *Watcher) take(id int32) func() {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.entries[id]
	if e == nil {
		return nil
	}
	e.spent = true
	if e.watch.onChange == nil {
		return nil
	}
	if !e.feed.Pending() && w.listen(unix.EPOLL_CTL_MOD, e) == nil {
		// It was the owner's own write, which the owner has drained since.
		return nil
	}
	onChange := e.watch.onChange
	e.watch.onChange = nil
	return onChange
}

func (w *Watcher) listen(op int, e *entry) error {
	err := w.control(op, e)
	e.spent = err != nil
	return err
}

func (w *Watcher) control(op int, e *entry) (err error) {
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: e.id}
	closed := w.raw.Control(func(fd uintptr) { err = unix.EpollCtl(int(fd), op, e.feed.fd, &event) })
	return errors.Join(closed, err)
}

// A Watch ties the feeds of one namespace to a function. Its zero value is ready for use, by one
// goroutine at a time.
type Watch struct {
	watcher *Watcher
	entries []*entry
	// onChange is nil unless the watch is armed.
	onChange func()
}

// Arm has onChange called once, as soon as one of the feeds is pending. It reports whether that will
// happen, which needs a watcher and a function.
func (watch *Watch) Arm(w *Watcher, onChange func(), feeds ...*Feed) bool {
	if w == nil || onChange == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	watch.watcher, watch.onChange = w, onChange
	works := true
	for _, e := range watch.entries {
		if e.spent && w.listen(unix.EPOLL_CTL_MOD, e) != nil {
			works = false
		}
	}
	for _, feed := range feeds {
		if feed == nil || slices.ContainsFunc(watch.entries, func(e *entry) bool { return e.feed == feed }) {
			continue
		}
		w.lastID++
		e := &entry{id: w.lastID, feed: feed, watch: watch}
		if w.listen(unix.EPOLL_CTL_ADD, e) != nil {
			works = false
			continue
		}
		w.entries[e.id] = e
		watch.entries = append(watch.entries, e)
	}
	return works
}

// Disarm stops the calls until the next Arm, while its owner writes and drains.
func (watch *Watch) Disarm() {
	if watch.watcher != nil {
		watch.watcher.mu.Lock()
		defer watch.watcher.mu.Unlock()
		watch.onChange = nil
	}
}

// Close lets go of the feeds. The watch may be armed again.
func (watch *Watch) Close() {
	w := watch.watcher
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range watch.entries {
		// A child that is just starting may hold a copy of the descriptor, so closing it would not do.
		_ = w.control(unix.EPOLL_CTL_DEL, e)
		delete(w.entries, e.id)
	}
	*watch = Watch{}
}
