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
	return &Feed{pair[0]}, func() { _, _ = unix.Write(pair[1], []byte("news")) }
}

func TestAnAlarmRingsOnceForEachSetAndMissesNothing(t *testing.T) {
	w, err := NewWatcher()
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended, rings := make(chan struct{}), make(chan struct{}, 8)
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
		rang := true
		select {
		case <-rings:
		case <-time.After(patience):
			rang = false
		}
		if rang != want {
			t.Fatalf("%s: rang is %t", when, rang)
		}
	}
	feed, notify := fakeFeed(t)
	var alarm Alarm
	set := func() { alarm.Set(w, func() { rings <- struct{}{} }, feed, nil) }

	set()
	expect(false, "with no news")
	notify()
	expect(true, "after news")
	notify()
	expect(false, "after more news, before the next Set")

	alarm.Silence()
	notify()
	if count := feed.Drain(); count != 3 {
		t.Errorf("drained %d notifications, want 3", count)
	}
	set()
	expect(false, "after the owner's own write")

	alarm.Silence()
	notify()
	expect(false, "while silenced")
	set()
	expect(true, "for news from the silence")

	alarm.Close()
	notify()
	expect(false, "after Close")
	stop()
	<-ended
}
