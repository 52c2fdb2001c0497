package nodeagent

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/sandbox"
)

// A pod is what the agent holds for one UID. Its lock guards all but the atomic fields.
type pod struct {
	uid string
	// busy is the lock: a mutex that a caller can give up waiting for.
	busy chan struct{}
	// forgotten is set when the pod leaves the table. Whoever gets the lock then must look again.
	forgotten bool

	// obj and namespace are the newest known. obj is nil once the pod has gone.
	obj       *kube.Pod
	namespace *kube.Namespace
	// unlisted says that obj was made up from the sandbox's record, for want of the API server.
	unlisted bool
	// wasCached says that the cache has had the pod, so that its absence means a deletion.
	wasCached bool
	slot      *sandbox.Slot
	plan      cachedPlan
	capture   captureState
	told      told
	// look is the turn that is going on, if any.
	look look
	// leaving says that an uninstall is taking the pod out of the mesh.
	leaving bool
	// awaitsStart says that the pod came after we joined the chain, and has yet to start.
	awaitsStart bool

	// lockedAt is zero while nobody holds the lock. Like pausedUntil, it is in Unix nanoseconds.
	lockedAt atomic.Int64
	// wanted says that a worker found the lock taken, so the pod must be woken when it is free.
	wanted atomic.Bool
	// alarm is the kernel's news of a change that has yet to be looked at.
	alarm atomic.Pointer[alarm]
	// pausedUntil holds back the next look that the kernel asks for.
	pausedUntil atomic.Int64
	published   atomic.Pointer[published]
}

// An alarm says when the kernel told of a change, and until when it had surely told of none.
type alarm struct{ rang, quietUntil time.Time }

// published is a pod's last outcome, for those who must not wait for its lock.
type published struct {
	status agentapi.PodStatus
	// runtimeID is the runtime's id of the sandbox, if that is known.
	runtimeID    string
	rulesInPlace bool
	contested    bool
}

// captureState is what this process has seen of the rules of the pod's present sandbox.
type captureState struct {
	// verifiedAt is when they were last found in place.
	verifiedAt time.Time
	// unfinished is what was known before a write that has yet to succeed.
	unfinished *decide.Written
	// wasOutside says that the pod has been outside the mesh by right since they were last written.
	wasOutside bool
	// unconfirmed says that it started outside the mesh on the word of a cache that has not caught up since.
	unconfirmed bool
	// offeredAt is when ztunnel was first offered the sandbox, and served says that it has taken it once.
	offeredAt time.Time
	served    bool
	// probed says that the probe rule has addresses of the pod, and probeErr why it may lack some.
	probed   bool
	probeErr error
	pace     decide.Pace
}

func (p *pod) name() string { return p.obj.Ref().String() }

// A podTable holds the pods by UID.
type podTable struct {
	// setUp completes a new pod, and wake asks for a look at one. Neither may block.
	setUp func(*pod)
	wake  func(uid string)

	mu    sync.Mutex
	byUID map[string]*pod
}

func (t *podTable) entry(uid string) *pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.byUID[uid]
	if p == nil {
		p = &pod{uid: uid, busy: make(chan struct{}, 1)}
		p.published.Store(&published{})
		t.setUp(p)
		t.byUID[uid] = p
	}
	return p
}

// lock waits for the pod's lock until ctx is done.
func (t *podTable) lock(ctx context.Context, uid string) (*pod, error) {
	for {
		p := t.entry(uid)
		select {
		case p.busy <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if p.claim() {
			return p, nil
		}
	}
}

// lockOrWake never waits. If the lock is taken it returns nil, and the pod is woken once it is free.
func (t *podTable) lockOrWake(uid string) *pod {
	for {
		p := t.entry(uid)
		// The flag goes up first, so that an unlock between the two steps cannot miss it.
		p.wanted.Store(true)
		select {
		case p.busy <- struct{}{}:
		default:
			return nil
		}
		p.wanted.Store(false)
		if p.claim() {
			return p
		}
	}
}

// claim follows the taking of the lock. It gives the lock back if the pod has left the table.
func (p *pod) claim() bool {
	if p.forgotten {
		<-p.busy
		return false
	}
	p.lockedAt.Store(time.Now().UnixNano())
	return true
}

// unlock drops the entry of a pod that the agent holds nothing for.
func (t *podTable) unlock(p *pod) {
	if p.obj == nil && p.slot.Current == nil {
		t.mu.Lock()
		p.forgotten = true
		delete(t.byUID, p.uid)
		t.mu.Unlock()
	}
	p.lockedAt.Store(0)
	<-p.busy
	if p.wanted.Swap(false) {
		t.wake(p.uid)
	}
}

// peek returns a pod, or nil, without its lock. Only the atomic fields may be used.
func (t *podTable) peek(uid string) *pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byUID[uid]
}

// lastOutcome returns the empty one unless it was for the sandbox with this id.
func (t *podTable) lastOutcome(uid, runtimeID string) *published {
	if p := t.peek(uid); p != nil && runtimeID != "" {
		if last := p.published.Load(); last.runtimeID == runtimeID {
			return last
		}
	}
	return &published{}
}

// all is peek for every pod.
func (t *podTable) all() []*pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byUID))
}

// each calls visit, under the pod's lock, for each of these pods, so many at a time. It returns the
// UIDs of those whose lock it could not get within the limit.
func (t *podTable) each(
	ctx context.Context, uids []string, atOnce int, limit time.Duration, visit func(*pod),
) (busy []string) {
	var mu sync.Mutex
	inParallel(uids, atOnce, func(uid string) {
		waiting, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		p, err := t.lock(waiting, uid)
		if err != nil {
			mu.Lock()
			defer mu.Unlock()
			busy = append(busy, uid)
			return
		}
		defer t.unlock(p)
		visit(p)
	})
	return busy
}

func inParallel[T any](items []T, atOnce int, work func(T)) {
	next := make(chan T)
	var workers sync.WaitGroup
	for range atOnce {
		workers.Go(func() {
			for item := range next {
				work(item)
			}
		})
	}
	for _, item := range items {
		next <- item
	}
	close(next)
	workers.Wait()
}
