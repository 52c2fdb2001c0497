package nodeagent

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/util/workqueue"
)

const (
	workers = 4
	// slowAfter is when a pod's work stops counting against the workers, so that one pod's trouble
	// holds up no other.
	slowAfter = 200 * time.Millisecond
	// canary is no pod. Its turn shows that the queue is moving.
	canary = ""
)

// A scheduler gives each pod that has been woken a turn. However often a pod is woken, it waits only once.
type scheduler struct {
	queue workqueue.TypedDelayingInterface[string]
	// lastCanary is in Unix nanoseconds.
	lastCanary atomic.Int64
}

func newScheduler() *scheduler {
	s := &scheduler{queue: workqueue.NewTypedDelayingQueue[string]()}
	s.lastCanary.Store(time.Now().UnixNano())
	return s
}

func (s *scheduler) wake(uid string) { s.queue.Add(uid) }

func (s *scheduler) wakeIn(uid string, delay time.Duration) { s.queue.AddAfter(uid, delay) }

// progress returns when the canary last had its turn.
func (s *scheduler) progress() time.Time { return time.Unix(0, s.lastCanary.Load()) }

// run calls work for each turn until ctx is done, and returns when all work has.
func (s *scheduler) run(ctx context.Context, work func(uid string)) {
	context.AfterFunc(ctx, s.queue.ShutDown)
	var running sync.WaitGroup
	defer running.Wait()
	turns := make(chan struct{}, workers)
	for {
		uid, stopped := s.queue.Get()
		if stopped || ctx.Err() != nil {
			return
		}
		turns <- struct{}{}
		running.Go(func() {
			defer s.queue.Done(uid)
			endTurn := sync.OnceFunc(func() { <-turns })
			defer endTurn()
			if uid == canary {
				s.lastCanary.Store(time.Now().UnixNano())
				return
			}
			slow := time.AfterFunc(slowAfter, endTurn)
			defer slow.Stop()
			work(uid)
		})
	}
}
