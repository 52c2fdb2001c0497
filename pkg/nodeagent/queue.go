package nodeagent

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/util/workqueue"

	"istio-cni/pkg/tick"
)

const (
	// workers is how many pods of one lane are synced at once, not counting the slow ones.
	workers = 4
	// slowAfter is when a sync stops counting against the workers, so that one pod's trouble holds up no other.
	slowAfter = 200 * time.Millisecond
	// maxSyncs limits the syncs of one lane, the slow ones included. On iptables each holds a thread and runs programs.
	maxSyncs = 16
	// sweepInterval leaves time to heal within 10 s where the kernel reports no changes.
	sweepInterval = 8 * time.Second
	// heartbeat stands in the queue in place of a pod's UID. Its arrival shows that an idle queue still moves.
	heartbeat = ""
)

// The queue decides when each pod is synced. However often a pod is woken, it waits only once in each lane.
// No method that wakes blocks, so any goroutine may call them, under any lock.
type queue struct {
	// urgent is for work that must not wait behind a sweep: the kernel's events, and what follows a request from
	// the runtime or an operator. routine is for all else.
	urgent, routine *lane
	probeRule       chan struct{}
}

func newQueue() *queue {
	return &queue{urgent: newLane(), routine: newLane(), probeRule: make(chan struct{}, 1)}
}

func (q *queue) wake(uid string) { q.routine.Add(uid) }

func (q *queue) wakeAll(uids []string) {
	for _, uid := range uids {
		q.routine.Add(uid)
	}
}

func (q *queue) wakeAfter(uid string, delay time.Duration) { q.routine.AddAfter(uid, delay) }

func (q *queue) wakeUrgently(uid string, delay time.Duration) { q.urgent.AddAfter(uid, delay) }

func (q *queue) wakeProbeRule() { signal(q.probeRule) }

// awaitProbeRule reports whether the probe rule was woken before ctx was done.
func (q *queue) awaitProbeRule(ctx context.Context) bool {
	select {
	case <-q.probeRule:
		return true
	case <-ctx.Done():
		return false
	}
}

// run calls syncPod for each pod that is woken until ctx is done, and returns when all those calls have.
func (q *queue) run(ctx context.Context, syncPod func(uid string, isUrgent bool)) {
	var urgent sync.WaitGroup
	defer urgent.Wait()
	urgent.Go(func() { q.urgent.run(ctx, func(uid string) { syncPod(uid, true) }) })
	q.routine.run(ctx, func(uid string) { syncPod(uid, false) })
}

// sweep is the safety net under the events of the kernel and of the API server. In each round it wakes the
// pods that due returns, until ctx is done.
func (q *queue) sweep(ctx context.Context, due func(round uint32) []string) {
	for round := uint32(0); tick.Wait(ctx, sweepInterval); round++ {
		q.urgent.Add(heartbeat)
		q.routine.Add(heartbeat)
		q.wakeAll(due(round))
		q.wakeProbeRule()
	}
}

// lastProgress returns the latest time by which both lanes had moved.
func (q *queue) lastProgress() time.Time {
	return slices.MinFunc([]time.Time{*q.urgent.moved.Load(), *q.routine.moved.Load()}, time.Time.Compare)
}

// A lane is one work queue, with workers of its own.
type lane struct {
	workqueue.TypedDelayingInterface[string]
	moved atomic.Pointer[time.Time]
}

func newLane() *lane {
	l := &lane{TypedDelayingInterface: workqueue.NewTypedDelayingQueue[string]()}
	l.moved.Store(new(time.Now()))
	return l
}

func (l *lane) run(ctx context.Context, syncPod func(uid string)) {
	context.AfterFunc(ctx, l.ShutDown)
	var running errgroup.Group
	running.SetLimit(maxSyncs)
	defer func() { _ = running.Wait() }()
	busyWorkers := make(chan struct{}, workers)
	for {
		uid, stopped := l.Get()
		if stopped || ctx.Err() != nil {
			return
		}
		busyWorkers <- struct{}{}
		running.Go(func() error {
			defer l.Done(uid)
			freeWorker := sync.OnceFunc(func() { <-busyWorkers })
			defer freeWorker()
			defer time.AfterFunc(slowAfter, freeWorker).Stop()
			if uid != heartbeat {
				syncPod(uid)
			}
			l.moved.Store(new(time.Now()))
			return nil
		})
	}
}
