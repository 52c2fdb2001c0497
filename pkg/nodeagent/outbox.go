package nodeagent

import (
	"context"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
)

// An outbox makes writes to the API server in the background, and retries them. A newer write
// replaces one with the same key that is still waiting.
type outbox struct {
	log *slog.Logger
	// attempts limits the tries for one write; 0 means no limit.
	attempts int
	queue    workqueue.TypedRateLimitingInterface[string]

	mu      sync.Mutex
	pending map[string]*write
}

type write func(context.Context) error

func newOutbox(log *slog.Logger, attempts int) *outbox {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](100*time.Millisecond, 5*time.Second)
	return &outbox{log: log, attempts: attempts, queue: workqueue.NewTypedRateLimitingQueue(backoff), pending: map[string]*write{}}
}

// put with a nil write cancels.
func (o *outbox) put(key string, w write) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if w == nil {
		delete(o.pending, key)
		return
	}
	o.pending[key] = &w
	// The pause lets the plugin have its reply and exit first.
	o.queue.AddAfter(key, 10*time.Millisecond)
}

func (o *outbox) run(ctx context.Context, workers int) {
	context.AfterFunc(ctx, o.queue.ShutDown)
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for key, stop := o.queue.Get(); !stop && ctx.Err() == nil; key, stop = o.queue.Get() {
				o.send(ctx, key)
				o.queue.Done(key)
			}
		})
	}
	running.Wait()
}

func (o *outbox) send(ctx context.Context, key string) {
	o.mu.Lock()
	w := o.pending[key]
	o.mu.Unlock()
	var err error
	if w != nil {
		err = (*w)(ctx)
	}
	tries := o.queue.NumRequeues(key) + 1
	// These answers mean that the pod has gone or been replaced, or that an earlier try got through.
	moot := apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
	if err != nil && !moot && tries != o.attempts {
		if tries == 1 {
			o.log.Warn("cannot write to the API server; will try again", "error", err)
		}
		o.queue.AddRateLimited(key)
		return
	}
	o.queue.Forget(key)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pending[key] == w {
		delete(o.pending, key)
	}
}

// drain waits until nothing is pending, or ctx is done.
func (o *outbox) drain(ctx context.Context) {
	for empty := false; !empty && sleep(ctx, 10*time.Millisecond); {
		o.mu.Lock()
		empty = len(o.pending) == 0
		o.mu.Unlock()
	}
}
