package nodeagent

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/nodeagent/kube/kubetest"
)

// blockedQueue runs a queue whose syncs never end, and returns how many have begun.
func blockedQueue(t *testing.T) (*queue, *atomic.Int32) {
	q, running := newQueue(), newGroup(t.Context())
	var begun atomic.Int32
	running.run(func(ctx context.Context) {
		q.run(ctx, func(string, bool) {
			begun.Add(1)
			<-ctx.Done()
		})
	})
	t.Cleanup(running.stop)
	return q, &begun
}

func TestSlowPodsHoldUpNoOther(t *testing.T) {
	q, begun := blockedQueue(t)
	for i := range workers + 1 {
		q.wake(strconv.Itoa(i))
	}
	kubetest.Eventually(t, "the last pod is synced", func() bool { return begun.Load() == workers+1 })
}

func TestASyncThatFindsTheLockTakenIsNotLost(t *testing.T) {
	r := newRig(t)
	p, err := r.reconciler.pods.lock(t.Context(), podUID)
	must(t, err)
	r.sync()
	r.reconciler.pods.unlock(p)
	if waiting := r.queue.urgent.Len(); waiting != 1 {
		t.Errorf("%d pods were woken", waiting)
	}
}

func TestTheSweepFindsAPodWhoseWakeWasDropped(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	if due, all := r.reconciler.dueUIDs(0), r.reconciler.allUIDs(); len(due) != 1 || len(all) != 1 {
		t.Errorf("the sweep wakes %q, and a resync %q", due, all)
	}
}

func TestSlowSyncsHaveALimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, begun := blockedQueue(t)
		for i := range 100 {
			q.wake(strconv.Itoa(i))
		}
		time.Sleep(time.Minute)
		if got := begun.Load(); got <= workers || got > 20 {
			t.Errorf("%d syncs run at once", got)
		}
	})
}
