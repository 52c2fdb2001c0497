package nodeagent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/node/kube"
	"istio-cni/internal/node/record"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/redirect"
)

// A pod is what the agent holds for one UID. All of it but status is guarded by busy.
type pod struct {
	uid string
	// busy is a mutex that a caller can give up waiting for.
	busy chan struct{}
	// forgotten is set when the pod leaves the agent's map; whoever gets the lock then must look again.
	forgotten bool

	// obj and namespace are the newest known. An ADD can be ahead of the cache, and then
	// fetched says when it asked the API server.
	obj       *kube.Pod
	namespace *kube.Namespace
	fetched   time.Time

	sandbox *sandbox
	// released is when the pod's last sandbox went, and zero if it has one or none was ever seen.
	released time.Time
	// sought holds the addresses last searched for, and soughtAt when.
	sought   []netip.Addr
	soughtAt time.Time

	// patched is the last change of annotation asked for, and the version of the pod it was for.
	patched struct {
		version string
		enabled bool
	}
	// probed says that the probe rule has addresses of the pod, and leaving that an uninstall releases it.
	probed, leaving bool
	repairAsked     bool
	warned          string               // the warnings last reported
	told            map[string]time.Time // events, by reason
	since           time.Time            // of the last change of state
	complained      bool                 // about the present problem

	// status is written under both busy and the agent's mu, and may be read under either.
	status agentapi.PodStatus
}

// A sandbox is a pod's network namespace, which the agent holds open.
type sandbox struct {
	record.Record
	kernel *redirect.Pod
	// addrs are the namespace's addresses at the last look.
	addrs []netip.Addr
	// applied is the capture that this process last put in place or found there.
	applied redirect.Capture
	// dirty says that it may hold rules, which must go if the pod is outside the mesh.
	dirty bool
}

// openSandbox takes ownership of ns, even when it fails.
func openSandbox(ns *netns.NS) (s *sandbox, err error) {
	s = &sandbox{kernel: &redirect.Pod{NS: ns}}
	if s.addrs, err = s.kernel.Addresses(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *sandbox) close() {
	if s != nil {
		s.kernel.Close()
		s.kernel.NS.Close()
	}
}

// fromRuntime tells a sandbox that the runtime named from one that a search found.
func (s *sandbox) fromRuntime() bool { return s.ContainerID != "" }

// An owner says whose a namespace is, for those who do not hold that pod's lock.
type owner struct {
	uid                  string
	containerID, network string
}

func (a *agent) lock(ctx context.Context, uid string) (*pod, error) {
	for {
		a.mu.Lock()
		p := a.pods[uid]
		if p == nil {
			p = &pod{uid: uid, busy: make(chan struct{}, 1)}
			a.pods[uid] = p
		}
		a.mu.Unlock()
		select {
		case p.busy <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if !p.forgotten {
			return p, nil
		}
		<-p.busy
	}
}

// unlock drops the entry of a pod that the agent knows nothing of.
func (a *agent) unlock(p *pod) {
	if p.obj == nil {
		a.mu.Lock()
		p.forgotten = true
		delete(a.pods, p.uid)
		a.mu.Unlock()
	}
	<-p.busy
}

func (a *agent) ownerOf(id netns.ID) owner {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.sandboxes[id]
}

// attach makes s the pod's sandbox, and takes ownership of it. A pod that had the namespace loses
// it at its next reconcile.
func (a *agent) attach(ctx context.Context, p *pod, r record.Record, s *sandbox) {
	r.NS = s.kernel.NS.ID
	s.Record, s.kernel.Backend, s.dirty = r, a.backend, r.Ambient
	if old := p.sandbox; old != nil && old.NS == s.NS {
		// ztunnel has the old descriptor already.
		s.close()
		s.kernel, s.dirty = old.kernel, old.dirty || old.Sidecar != nil
	} else if old != nil {
		a.detach(ctx, p)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if other := a.sandboxes[s.NS].uid; other != "" && other != p.uid {
		s.dirty = true
		a.queue.Add(other)
	}
	a.sandboxes[s.NS] = owner{p.uid, r.ContainerID, r.Network}
	p.sandbox, p.released = s, time.Time{}
}

// detach lets go of all that keeps the pod's sandbox alive. Its rules stay: if anything still runs
// there, it is better cut off than uncaptured. A guessed sandbox may be a bystander's, so it loses them.
func (a *agent) detach(ctx context.Context, p *pod) {
	a.withdraw(ctx, p)
	s := p.sandbox
	// The plugin, working alone, may have recorded the pod's next sandbox.
	if r, _ := a.records.Load(p.uid); s == nil || r == nil || r.NS == s.NS {
		a.records.Remove(p.uid)
	}
	if s == nil {
		return
	}
	if s.Guessed && a.ownerOf(s.NS).uid == p.uid {
		if err := s.kernel.Remove(ctx); err != nil {
			a.log.Warn("cannot remove the rules from a sandbox that may be another pod's", "pod", p.uid, "error", err)
		}
	}
	a.mu.Lock()
	if a.sandboxes[s.NS].uid == p.uid {
		delete(a.sandboxes, s.NS)
	}
	a.mu.Unlock()
	s.close()
	p.sandbox, p.released = nil, time.Now()
}

// withdraw takes the pod from ztunnel and from the node's probe rule.
func (a *agent) withdraw(ctx context.Context, p *pod) {
	a.ztunnel.Remove(p.uid)
	// The probe rule can be held up by the node's xtables.lock, which must not hold up other pods.
	if p.probed {
		// The next sweep repeats a failed write, and reports it.
		_ = a.probes.Set(ctx, p.uid, nil)
		p.probed = false
	}
}

func (a *agent) save(p *pod) {
	if err := a.records.Save(p.uid, p.sandbox.Record); err != nil {
		a.log.Warn("cannot record the sandbox, so a restart will have to search for it", "pod", nameOf(p.obj), "error", err)
	}
}

// vouchedFor returns the addresses that the runtime or the kubelet gave the pod. A pod can give
// itself any other, and in the probe rule would then take over the node's connections to it.
func (s *sandbox) vouchedFor(obj *kube.Pod) []netip.Addr {
	if reported := common(obj.IPs(), s.addrs); len(reported) > 0 {
		return reported
	}
	return s.IPs
}

func common(a, b []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(a), func(addr netip.Addr) bool { return !slices.Contains(b, addr) })
}

func nameOf(obj *kube.Pod) string { return obj.Namespace + "/" + obj.Name }
