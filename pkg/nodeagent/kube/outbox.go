package kube

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
)

const (
	outboxWorkers = 4
	// outboxSize is far above what the pods of the largest node ask for at once.
	outboxSize = 8192
	drainPoll  = 10 * time.Millisecond
	// refusalPause is the pause after a refusal, which a quick retry would only meet again.
	refusalPause = 10 * time.Second
	// An admission webhook that is down gives internal errors or timeouts. After so many they count as a refusal.
	webhookTries = 5
)

// A Write is one request to the API server.
type Write struct {
	Send func(context.Context) error
	// Expires, if set, is when to give up.
	Expires time.Time
	// OnChange, if set, is called when the server first refuses the write, and when it then takes it
	// after all. It must not block.
	OnChange func()
}

type pendingWrite struct {
	Write
	// refusal is guarded by the outbox's lock.
	refusal error
}

// An Outbox makes writes in the background, and retries each until it is done, cancelled or expired.
type Outbox struct {
	log   *slog.Logger
	queue workqueue.TypedRateLimitingInterface[string]

	mu      sync.Mutex
	pending map[string]*pendingWrite
}

// NewOutbox returns an outbox that sends while Run runs.
func NewOutbox(log *slog.Logger) *Outbox {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](100*time.Millisecond, 5*time.Second)
	return &Outbox{
		log:     log,
		queue:   workqueue.NewTypedRateLimitingQueue(backoff),
		pending: map[string]*pendingWrite{},
	}
}

// Put queues a write, in place of any with the same key that is still waiting.
func (o *Outbox) Put(key string, w Write) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// Only writes that can expire pile up. The others are cancelled with their pods.
	if len(o.pending) >= outboxSize && o.pending[key] == nil && !w.Expires.IsZero() {
		o.log.Error("too many writes are waiting for the API server, so this one is dropped", "write", key)
		return
	}
	o.pending[key] = &pendingWrite{Write: w}
	o.queue.Forget(key)
	o.queue.Add(key)
}

// Cancel drops a write that is still waiting.
func (o *Outbox) Cancel(key string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.pending, key)
}

// State reports whether a write is still waiting and, if the server has refused it, why.
func (o *Outbox) State(key string) (waiting bool, refusal error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	w := o.pending[key]
	if w == nil {
		return false, nil
	}
	return true, w.refusal
}

// Len counts the writes that are waiting.
func (o *Outbox) Len() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.pending)
}

// Drain waits until no write is waiting, or ctx is done.
func (o *Outbox) Drain(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, drainPoll, true, func(context.Context) (bool, error) {
		return o.Len() == 0, nil
	})
}

// Run sends writes until ctx is done.
func (o *Outbox) Run(ctx context.Context) {
	context.AfterFunc(ctx, o.queue.ShutDown)
	var workers sync.WaitGroup
	for range outboxWorkers {
		workers.Go(func() {
			for ctx.Err() == nil {
				key, stopped := o.queue.Get()
				if stopped {
					return
				}
				o.send(ctx, key)
				o.queue.Done(key)
			}
		})
	}
	workers.Wait()
}

func (o *Outbox) current(key string) *pendingWrite {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.pending[key]
}

func (o *Outbox) send(ctx context.Context, key string) {
	w := o.current(key)
	if w == nil {
		o.queue.Forget(key)
		return
	}

	err := w.Send(ctx)
	switch {
	case err == nil, apierrors.IsNotFound(err), apierrors.IsAlreadyExists(err):
		// The write succeeded, or the pod has gone, or an earlier try got through.
		o.finish(key, w)
	case !w.Expires.IsZero() && time.Now().After(w.Expires):
		o.log.Error("giving up a write to the API server", "write", key, "error", err)
		o.finish(key, w)
	case isRefusal(err), apierrors.IsInternalError(err) && o.queue.NumRequeues(key) >= webhookTries:
		o.refused(key, w, err)
		o.queue.AddAfter(key, refusalPause)
	case errors.Is(err, context.DeadlineExceeded) && o.queue.NumRequeues(key) >= webhookTries:
		// It may also be an outage, whose end a long pause would miss.
		o.refused(key, w, err)
		o.queue.AddRateLimited(key)
	default:
		if o.queue.NumRequeues(key) == 0 {
			o.log.Warn("cannot write to the API server; will try again", "write", key, "error", err)
		}
		o.queue.AddRateLimited(key)
	}
}

// isRefusal tells an answer of RBAC or of admission control from a server that is away or busy.
func isRefusal(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) ||
		apierrors.IsUnauthorized(err) || apierrors.IsRequestEntityTooLargeError(err)
}

func (o *Outbox) refused(key string, w *pendingWrite, err error) {
	o.mu.Lock()
	first := w.refusal == nil
	w.refusal = err
	o.mu.Unlock()
	if !first {
		return
	}
	o.log.Warn("the API server refuses a write; will try again", "write", key, "error", err)
	if w.OnChange != nil {
		w.OnChange()
	}
}

func (o *Outbox) finish(key string, w *pendingWrite) {
	o.queue.Forget(key)
	o.mu.Lock()
	if o.pending[key] == w {
		delete(o.pending, key)
	}
	wasRefused := w.refusal != nil
	o.mu.Unlock()
	if wasRefused && w.OnChange != nil {
		w.OnChange()
	}
}
