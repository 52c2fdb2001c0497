package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/rules"
)

// inspectWait is how long an answer waits for one pod that the agent is busy with.
const inspectWait = 2 * time.Second

// InspectAll is part of inspect.Pods.
func (r *reconciler) InspectAll(ctx context.Context) (pods []inspect.Pod) {
	uids := slices.Compact(slices.Sorted(slices.Values(append(r.cache.PodUIDs(), r.pods.uids()...))))
	var mu sync.Mutex
	busy := r.pods.each(ctx, uids, workers, inspectWait, func(p *pod) {
		if !r.canPlan(p) || p.obj.Finished() {
			return
		}
		found := r.inspect(ctx, p)
		mu.Lock()
		defer mu.Unlock()
		pods = append(pods, found)
	})
	for _, uid := range busy {
		if obj := r.cache.Pod(uid); obj != nil && r.cache.Namespace(obj.Namespace) != nil {
			pods = append(pods, busyPod(obj, r.planForNewSandbox(obj, r.cache.Namespace(obj.Namespace))))
		}
	}
	return pods
}

// Inspect is part of inspect.Pods.
func (r *reconciler) Inspect(ctx context.Context, namespace, name string) (inspect.Pod, error) {
	if !r.cache.HasListed() {
		return inspect.Pod{}, errNotListed
	}
	obj := r.cache.PodNamed(namespace, name)
	if obj == nil {
		return inspect.Pod{}, kube.ErrNoPod
	}
	p, err := r.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return inspect.Pod{}, fmt.Errorf("the agent is still busy with %s", obj.Ref())
	}
	defer r.pods.unlock(p)
	if !r.canPlan(p) {
		return inspect.Pod{}, kube.ErrNoPod
	}
	found := r.inspect(ctx, p)
	if p.obj.Finished() {
		found.State, found.Problem = agentapi.Waiting, ""
	}
	return found, nil
}

// DumpRules is part of inspect.Pods.
func (r *reconciler) DumpRules(ctx context.Context, uid string) (string, error) {
	waiting, cancel := context.WithTimeout(ctx, inspectWait)
	defer cancel()
	p, err := r.pods.lock(waiting, uid)
	if err != nil {
		return "", errors.New("the agent is busy with it")
	}
	defer r.pods.unlock(p)
	if p.slot.Current() == nil {
		return "", errors.New("its sandbox has ended")
	}
	return p.slot.Current().Kernel.Dump(ctx)
}

// busyPod describes a pod whose lock is taken. Its last outcome is no evidence of the present.
func busyPod(obj *kube.Pod, plan plan) inspect.Pod {
	return inspect.Pod{Object: obj, PodStatus: agentapi.PodStatus{
		Namespace: obj.Namespace,
		Name:      obj.Name,
		UID:       string(obj.UID),
		Mode:      plan.Mode,
		State:     agentapi.Unknown,
		Reason:    plan.Reason,
		Problem:   "the agent is busy with it",
	}}
}

// inspect reads the kernel as it is now and writes nothing, but wakes a pod that it finds wrong.
func (r *reconciler) inspect(ctx context.Context, p *pod) inspect.Pod {
	current := newPass(p, r.planOf(p), decide.Inspect)
	r.converge(ctx, p, current)
	plan, last := current.plan, p.last.Load().status
	found := inspect.Pod{
		PodStatus:        statusOf(p, current),
		Object:           p.obj,
		Capture:          plan.Capture,
		Edited:           plan.edited,
		Addrs:            p.addrs(),
		SandboxedRuntime: current.facts.Pod.SandboxedRuntime,
		AnnotationErr:    current.facts.Pod.AnnotationErr,
		Contested:        p.capture.limiter.Contested(time.Now()),
	}
	if found.State != last.State || current.facts.Drift != "" {
		r.queue.wakeUrgently(p.uid, 0)
	}
	if found.State == agentapi.Uncaptured && last.State == agentapi.Uncaptured {
		// The last sync knows why the rules could not be put in place.
		found.Problem = last.Problem
	}
	if found.State == agentapi.Waiting && p.obj.DeletionTimestamp == nil {
		found.Problem = p.refusal
		if plan.err != nil {
			found.Problem, found.BadAnnotation = oneLine(plan.err), true
		}
	}

	box := p.slot.Current()
	if box != nil {
		found.MayHaveRules = box.HasRules || plan.Mode != mesh.None
	}
	if box != nil && plan.Mode != mesh.None {
		found.NS, found.ProbeAddrs = box.Handle, box.AssignedAddrs(p.obj.IPs())
		found.Caveats = r.caveats(p)
	}
	return found
}

// caveats names what is known to weaken the capture of a pod that has a sandbox.
func (r *reconciler) caveats(p *pod) (caveats []string) {
	box := p.slot.Current()
	kernel := box.Kernel.State()
	const ownFirst = "rules of its own come first and can exempt traffic"
	switch {
	case kernel.Backend != "" && kernel.Backend != r.machine.Backend:
		caveats = append(caveats, fmt.Sprintf("it stays on %s, where %s", kernel.Backend, ownFirst))
	case kernel.OwnFirst:
		caveats = append(caveats, ownFirst)
	}
	switch {
	case kernel.OwnNAT && kernel.Backend == rules.Nftables:
		caveats = append(caveats, "it has NAT rules of its own; capture comes first, and their RETURN exempts nothing")
	case kernel.OwnNAT:
		caveats = append(caveats, "it has NAT rules of its own, which can exempt traffic if they come first")
	}
	if kernel.Unprotected != "" {
		caveats = append(caveats, "its rules are not protected: "+kernel.Unprotected)
	}
	if p.capture.limiter.Contested(time.Now()) {
		caveats = append(caveats, "something keeps undoing its rules")
	}
	class := p.obj.Spec.RuntimeClassName
	if _, isKnown := r.runtimes.IsSandboxed(class); !isKnown {
		caveats = append(caveats, fmt.Sprintf(
			"its runtime class %s could not be read; under gVisor or Kata, no rule would reach it", class))
	}
	if box.Guessed {
		caveats = append(caveats, "its sandbox was found by its address alone")
	}
	return caveats
}
