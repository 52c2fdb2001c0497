package integration

import (
	"sync"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// A watch makes connections without a pause, and fails its test if one lands in the wrong place.
type watch struct {
	t    *testing.T
	pod  *Pod
	mode Mode
	stop chan struct{}
	done sync.WaitGroup
}

func watchTraffic(t *testing.T, pod *Pod, mode Mode) *watch {
	w := &watch{t: t, pod: pod, mode: mode}
	w.begin()
	t.Cleanup(w.end)
	return w
}

func (w *watch) begin() {
	probe, stop := w.pod.Probe(4, map[Mode]Owner{Ambient: Ztunnel, Sidecar: Envoy}[w.mode]), make(chan struct{})
	probe.Patience, w.stop = 900*time.Millisecond, stop // less than TCP waits before it tries again
	w.done.Go(func() {
		defer probe.Close()
		for {
			if got := probe.Mode(); got != w.mode {
				w.t.Errorf("%s: connections landed on %q, want %q", w.pod, got, w.mode)
				return
			}
			select {
			case <-stop:
				return
			case <-time.After(200 * time.Microsecond):
			}
		}
	})
}

func (w *watch) end() {
	if w.stop != nil {
		close(w.stop)
		w.stop = nil
	}
	w.done.Wait()
}

// between lets a check use the node's listeners.
func (w *watch) between(check func() error) error {
	w.end()
	defer w.begin()
	return check()
}
