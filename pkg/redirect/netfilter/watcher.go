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

	// mu guards entries, and the fields of every Alarm and entry.
	mu      sync.Mutex
	entries map[int32]*entry
	lastID  int32
}

// An entry is a feed in the epoll set. It is named by a number that, unlike a descriptor's, is not reused.
type entry struct {
	id    int32
	feed  *Feed
	alarm *Alarm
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

// Run rings alarms until the context ends.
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
			if ring := w.take(event.Fd); ring != nil {
				ring()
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
	if e.alarm.ring == nil {
		return nil
	}
	if !e.feed.Pending() && w.listen(unix.EPOLL_CTL_MOD, e) == nil {
		// It was the owner's own write, which the owner has drained since.
		return nil
	}
	ring := e.alarm.ring
	e.alarm.ring = nil
	return ring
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

// An Alarm ties the feeds of one namespace to a function. Its zero value is ready for use, by one
// goroutine at a time.
type Alarm struct {
	watcher *Watcher
	entries []*entry
	// ring is nil unless the alarm is set.
	ring func()
}

// Set has ring called once, as soon as one of the feeds is pending. It reports whether that will
// happen, which needs a watcher and a function.
func (a *Alarm) Set(w *Watcher, ring func(), feeds ...*Feed) bool {
	if w == nil || ring == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	a.watcher, a.ring = w, ring
	works := true
	for _, e := range a.entries {
		if e.spent && w.listen(unix.EPOLL_CTL_MOD, e) != nil {
			works = false
		}
	}
	for _, feed := range feeds {
		if feed == nil || slices.ContainsFunc(a.entries, func(e *entry) bool { return e.feed == feed }) {
			continue
		}
		w.lastID++
		e := &entry{id: w.lastID, feed: feed, alarm: a}
		if w.listen(unix.EPOLL_CTL_ADD, e) != nil {
			works = false
			continue
		}
		w.entries[e.id] = e
		a.entries = append(a.entries, e)
	}
	return works
}

// Silence keeps the alarm from ringing until the next Set, while its owner writes and drains.
func (a *Alarm) Silence() {
	if a.watcher != nil {
		a.watcher.mu.Lock()
		defer a.watcher.mu.Unlock()
		a.ring = nil
	}
}

// Close lets go of the feeds. The alarm may be set again.
func (a *Alarm) Close() {
	w := a.watcher
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range a.entries {
		// A child that is just starting may hold a copy of the descriptor, so closing it would not do.
		_ = w.control(unix.EPOLL_CTL_DEL, e)
		delete(w.entries, e.id)
	}
	*a = Alarm{}
}
