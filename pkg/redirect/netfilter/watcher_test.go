package netfilter

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// fakeFeed returns a feed, and a function that plays the kernel.
func fakeFeed(t *testing.T) (feed *Feed, notify func()) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = unix.Close(pair[0]), unix.Close(pair[1]) })
	return &Feed{pair[0]}, func() { _, _ = unix.Write(pair[1], []byte("change")) }
}

func TestAWatchFiresOnceForEachArmAndMissesNothing(t *testing.T) {
	w, err := NewWatcher()
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended, calls := make(chan struct{}), make(chan struct{}, 8)
	go func() {
		w.Run(ctx)
		close(ended)
	}()
	expect := func(want bool, when string) {
		t.Helper()
		patience := 30 * time.Millisecond
		if want {
			patience = 10 * time.Second
		}
		called := true
		select {
		case <-calls:
		case <-time.After(patience):
			called = false
		}
		if called != want {
			t.Fatalf("%s: called is %t", when, called)
		}
	}
	feed, notify := fakeFeed(t)
	var watch Watch
	set := func() { watch.Arm(w, func() { calls <- struct{}{} }, feed, nil) }

	set()
	expect(false, "with no notification")
	notify()
	expect(true, "after a notification")
	notify()
	expect(false, "after another, before the next Arm")

	watch.Disarm()
	notify()
	if count := feed.Drain(); count != 3 {
		t.Errorf("drained %d notifications, want 3", count)
	}
	set()
	expect(false, "after the owner's own write")

	watch.Disarm()
	notify()
	expect(false, "while silenced")
	set()
	expect(true, "for a notification that came while disarmed")

	watch.Close()
	notify()
	expect(false, "after Close")
	stop()
	<-ended
}
