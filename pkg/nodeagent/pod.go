package nodeagent

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/sandbox"
)

// A pod is all that the agent holds for one UID. The reconciler owns it.
type pod struct {
	uid string

	// lock is a mutex that a caller can give up waiting for. It guards the fields from here to the atomic ones.
	lock chan struct{}
	// removed is set when the pod leaves the table. Whoever gets the lock then must look the UID up again.
	removed bool

	// obj and namespace are the newest known. obj is nil while the cache lacks the pod.
	obj       *kube.Pod
	namespace *kube.Namespace
	// fromRecord says that obj was made up from the sandbox's record, for want of the API server.
	fromRecord bool
	// wasCached says that the cache has had the pod, so that its absence there means a deletion.
	wasCached bool
	// slot holds the pod's sandbox, and capture what is known of that sandbox's rules.
	slot    *sandbox.Slot
	capture captureState
	// annotation is the last change of ambient.istio.io/redirection that was asked for.
	annotation annotationRequest
	// accountedFor says that the agent knows how the pod started, or cannot know since that was before its time.
	accountedFor bool
	// refusal is why the runtime was last refused a sandbox for the pod, until it is given one.
	refusal string
	// repairDone says that the pod has been deleted, labelled or reported for a failed validation.
	repairDone bool
	// releasing says that an uninstall is taking the pod out of the mesh.
	releasing bool
	// awaitsStart says that the pod came after the plugin had joined the chain, and has yet to start.
	awaitsStart bool

	// lockedAt is nil while nobody holds the lock.
	lockedAt atomic.Pointer[time.Time]
	// syncWanted says that a sync found the lock taken, so the pod must be woken when it is free.
	syncWanted atomic.Bool
	// kernelEventAt is when the kernel reported a change that no sync has dealt with yet.
	kernelEventAt atomic.Pointer[time.Time]
	// pausedUntil holds back the next sync for a kernel event.
	pausedUntil atomic.Pointer[time.Time]
	// last is the last outcome, for those who must not wait for the lock. It is never nil.
	last atomic.Pointer[outcome]
}

// captureState is what this process has seen of one sandbox. It is reset when the sandbox ends.
type captureState struct {
	// verifiedAt is when the rules were last found in place.
	verifiedAt time.Time
	// failedWrite is what was known before a write that has yet to succeed.
	failedWrite *decide.Written
	// wasUnenrolled says that the pod was not selected for the mesh, so missing rules are not a fault.
	wasUnenrolled bool
	// outsideOnStaleLabels says that it has run outside the mesh by a cache that has not caught up since.
	outsideOnStaleLabels bool
	// offeredAt is when ztunnel was first offered the sandbox, and wasServed says that ztunnel has taken it once.
	offeredAt time.Time
	wasServed bool
	// inProbeRule says that the probe rule has addresses of the pod, and probeErr why it may lack some.
	inProbeRule bool
	probeErr    error
	limiter     decide.RateLimiter
}

func (p *pod) name() string { return p.obj.Ref().String() }

// addrs returns the addresses of the pod's sandbox, or else those that the kubelet reports.
func (p *pod) addrs() []netip.Addr {
	if box := p.slot.Current(); box != nil && len(box.Addrs) > 0 {
		return box.Addrs
	}
	return p.obj.IPs()
}

func (p *pod) isAnnotated() bool { return isAnnotated(p.obj) }

func isAnnotated(obj *kube.Pod) bool { return obj.Annotations[annotation.Redirection] != "" }

// A podTable holds the pods by UID, and hands out their locks.
type podTable struct {
	sandboxes *sandbox.Registry
	kernel    kernel
	queue     *queue

	mu    sync.Mutex
	byUID map[string]*pod
}

func (t *podTable) getOrAdd(uid string) *pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.byUID[uid]; p != nil {
		return p
	}
	p := &pod{uid: uid, lock: make(chan struct{}, 1)}
	p.last.Store(&outcome{})
	p.pausedUntil.Store(&time.Time{})
	p.slot = t.sandboxes.NewSlot(uid, func(ns *netns.NS) sandbox.Kernel {
		return t.kernel.forPod(ns, func() {
			p.kernelEventAt.CompareAndSwap(nil, new(time.Now()))
			t.queue.wakeUrgently(uid, time.Until(*p.pausedUntil.Load()))
		})
	})
	t.byUID[uid] = p
	return p
}

// lock waits for the pod's lock until ctx is done.
func (t *podTable) lock(ctx context.Context, uid string) (*pod, error) {
	for {
		p := t.getOrAdd(uid)
		select {
		case p.lock <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if p.keepLock() {
			return p, nil
		}
	}
}

// lockOrWake never waits. If the lock is taken it returns nil, and the pod is woken once it is free.
func (t *podTable) lockOrWake(uid string) *pod {
	for {
		p := t.getOrAdd(uid)
		// The flag goes up first, so that an unlock between the two steps cannot miss it.
		p.syncWanted.Store(true)
		select {
		case p.lock <- struct{}{}:
		default:
			return nil
		}
		p.syncWanted.Store(false)
		if p.keepLock() {
			return p
		}
	}
}

// keepLock follows the taking of the lock. It gives the lock back if the pod has left the table.
func (p *pod) keepLock() bool {
	if p.removed {
		<-p.lock
		return false
	}
	p.lockedAt.Store(new(time.Now()))
	return true
}

// unlock also removes a pod that the agent holds nothing for. A deleted pod stays until a sync has forgotten it.
func (t *podTable) unlock(p *pod) {
	if p.obj == nil && !p.wasCached && p.slot.Current() == nil {
		t.mu.Lock()
		p.removed = true
		delete(t.byUID, p.uid)
		t.mu.Unlock()
	}
	p.lockedAt.Store(nil)
	<-p.lock
	if p.syncWanted.Swap(false) {
		t.queue.wakeUrgently(p.uid, 0)
	}
}

// peek returns a pod, or nil, without its lock. Only the atomic fields may be used.
func (t *podTable) peek(uid string) *pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byUID[uid]
}

// peekAll is peek for every pod.
func (t *podTable) peekAll() []*pod {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byUID))
}

func (t *podTable) uids() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.byUID))
}

// each calls visit, under the pod's lock, for each of these pods, so many at a time. It returns the
// UIDs of those whose lock it could not get within the limit.
func (t *podTable) each(
	ctx context.Context, uids []string, atOnce int, limit time.Duration, visit func(*pod),
) (busy []string) {
	var mu sync.Mutex
	var visits errgroup.Group
	visits.SetLimit(atOnce)
	for _, uid := range uids {
		visits.Go(func() error {
			waiting, cancel := context.WithTimeout(ctx, limit)
			defer cancel()
			p, err := t.lock(waiting, uid)
			if err != nil {
				mu.Lock()
				defer mu.Unlock()
				busy = append(busy, uid)
				return nil
			}
			defer t.unlock(p)
			visit(p)
			return nil
		})
	}
	_ = visits.Wait()
	return busy
}
