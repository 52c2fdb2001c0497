package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
)

// recheckTimeout is how long a request waits for the API server when the cache has the pod, but may be stale.
const recheckTimeout = 2 * time.Second

// A request is one call from the container runtime about one sandbox, through the plugin or the NRI gate.
type request struct {
	trigger decide.Trigger
	sandbox agentapi.Sandbox
	// ns is the sandbox's network namespace, or nil with nsErr as the reason. Whoever made the request closes
	// it, unless the pod has taken it.
	ns    *netns.NS
	nsErr error
	asked time.Time
	// callerGone reports that nobody waits for the answer any more.
	callerGone func() bool
}

func (req *request) takeNS() *netns.NS {
	ns := req.ns
	req.ns = nil
	return ns
}

func (req *request) close() { req.ns.Close() }

func (req *request) podName() string { return req.sandbox.Namespace + "/" + req.sandbox.Name }

// refuse tells the runtime that the pod must not start.
func refuse(code uint, format string, args ...any) agentapi.Reply {
	return agentapi.Reply{Code: code, Error: fmt.Sprintf(format, args...)}
}

// decline tells the plugin to manage without the agent.
func decline(format string, args ...any) agentapi.Reply {
	return agentapi.Reply{Declined: true, Error: fmt.Sprintf(format, args...)}
}

// refuseFor is refuse, but declines instead if the plugin may do better: the agent lacks SYS_ADMIN, or descriptors.
func refuseFor(err error, code uint, text string) agentapi.Reply {
	isOwnFault := errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.EMFILE)
	return agentapi.Reply{Code: code, Error: text, Declined: isOwnFault}
}

// admit answers ADD, CHECK and the NRI gate: it captures the pod, or says why the pod must not run. The caller
// must then call finish, which does what need not hold the pod up, and releases the pod's lock.
func (r *reconciler) admit(ctx context.Context, req *request) (reply agentapi.Reply, finish func()) {
	r.admitting.Add(1)
	p, reply := r.claim(ctx, req)
	if p == nil {
		return reply, func() { r.admitting.Add(-1) }
	}
	reply, deferred := r.admitLocked(ctx, p, req)
	return reply, func() {
		defer r.admitting.Add(-1)
		defer r.pods.unlock(p)
		if deferred != nil {
			deferred()
		}
		if req.trigger != decide.Add {
			return
		}
		p.refusal = ""
		if reply.Error != "" {
			r.discardSandbox(ctx, p, req)
		}
		// The user may correct a bad annotation at any time, so status takes that error from the current plan.
		if !reply.Declined && reply.Code != types.ErrInvalidNetworkConfig {
			p.refusal = reply.Error
		}
	}
}

// admitLocked returns the reply, and any work that the runtime need not wait for.
func (r *reconciler) admitLocked(ctx context.Context, p *pod, req *request) (reply agentapi.Reply, deferred func()) {
	if req.trigger != decide.Add && r.holdsSandbox(ctx, p, req) {
		current := newPass(p, r.planOf(p), req.trigger)
		current.facts.Restarting = req.trigger == decide.Gate && (p.capture.wasServed || p.isAnnotated())
		r.converge(ctx, p, current)
		return r.verdict(ctx, p, current), func() { r.publish(p, current) }
	}

	current := newPass(p, r.planForNewSandbox(p.obj, p.namespace), req.trigger)
	isOutside := current.plan.Mode == mesh.None
	switch {
	case isOutside && (req.ns == nil || req.trigger == decide.Check):
		return agentapi.Reply{}, nil
	case req.trigger == decide.Check:
		return decline("the agent does not hold this sandbox"), nil
	case req.ns == nil:
		return refuse(types.ErrInvalidNetNS, "%v", req.nsErr), nil
	case current.plan.err != nil:
		current.step = decide.Step{State: agentapi.Waiting, Problem: current.plan.err}
		return refuse(types.ErrInvalidNetworkConfig, "%s", oneLine(current.plan.err)), func() { r.publish(p, current) }
	case isOutside && r.sandboxes.OwnerOf(req.ns.ID).UID == "":
		// The sandbox holds no rules of ours, so recording it cannot change the answer.
		return agentapi.Reply{}, func() {
			if r.addSandbox(ctx, p, req, current) == nil {
				r.publish(p, current)
			}
		}
	}
	if err := r.addSandbox(ctx, p, req, current); err != nil {
		return refuseFor(err, types.ErrInternal, err.Error()), nil
	}
	return r.verdict(ctx, p, current), func() { r.publish(p, current) }
}

// claim finds and locks the pod that a request is about. If it returns no pod, the reply says why.
func (r *reconciler) claim(ctx context.Context, req *request) (*pod, agentapi.Reply) {
	obj, err := r.lookUp(ctx, req.sandbox)
	switch {
	case errors.Is(err, kube.ErrNoPod):
		// With "unknown container" the runtime would skip DEL, and leak the pod's address.
		return nil, refuse(types.ErrTryAgainLater,
			"the API server has no pod %s with the UID %q on this node", req.podName(), req.sandbox.UID)
	case err != nil:
		return nil, decline("the agent cannot read %s from the API server: %v", req.podName(), err)
	}

	p, err := r.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return nil, refuse(types.ErrTryAgainLater, "the agent is still busy with %s", req.podName())
	}
	// Much may have happened during the wait for the lock.
	if !r.refresh(p) {
		r.pods.unlock(p)
		return nil, refuse(types.ErrTryAgainLater, "the pod %s has been deleted", req.podName())
	}
	if req.trigger == decide.Add && (req.callerGone() || p.slot.Overtaken(req.sandbox.ContainerID, req.asked)) {
		r.pods.unlock(p)
		return nil, refuse(types.ErrTryAgainLater, "the runtime has given this sandbox up")
	}
	return p, agentapi.Reply{}
}

// lookUp returns a sandbox's pod. It asks the API server only if the cache cannot be trusted, since the pod's start
// waits for the answer.
func (r *reconciler) lookUp(ctx context.Context, named agentapi.Sandbox) (*kube.Pod, error) {
	obj, namespace := r.cached(named)
	// A StatefulSet reuses names, so without a UID the cache proves nothing.
	isKnown := obj != nil && named.UID != ""
	if isKnown {
		// A stale cache is good enough to capture a pod. To leave one uncaptured, it is enough only if the API
		// server does not answer, or if that was decided when this sandbox was added.
		if r.cache.Fresh() || r.planForNewSandbox(obj, namespace).Mode != mesh.None || r.lastOutcome(obj, named) != nil {
			return obj, nil
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, recheckTimeout)
		defer cancel()
	}

	err := r.cache.Refresh(ctx, named.Namespace, named.Name)
	if err != nil && (!isKnown || errors.Is(err, kube.ErrNoPod) || r.cache.Busy()) {
		return nil, err
	}
	if obj, _ = r.cached(named); obj == nil {
		return nil, kube.ErrNoPod
	}
	return obj, nil
}

// cached returns a sandbox's pod and namespace, or neither.
func (r *reconciler) cached(named agentapi.Sandbox) (*kube.Pod, *kube.Namespace) {
	obj, namespace := r.cache.PodNamed(named.Namespace, named.Name), r.cache.Namespace(named.Namespace)
	if obj == nil || namespace == nil || !obj.Mesh().Is(named.UID) {
		return nil, nil
	}
	return obj, namespace
}

// lastOutcome returns nil unless the pod's last outcome was for this very sandbox.
func (r *reconciler) lastOutcome(obj *kube.Pod, named agentapi.Sandbox) *outcome {
	if p := r.pods.peek(string(obj.UID)); p != nil && named.ContainerID != "" {
		if last := p.last.Load(); last.runtimeID == named.ContainerID {
			return last
		}
	}
	return nil
}

// holdsSandbox reports that a CHECK or the gate asks about the pod's present sandbox, whose plan is fixed already.
func (r *reconciler) holdsSandbox(ctx context.Context, p *pod, req *request) bool {
	if req.trigger == decide.Check {
		return r.adoptSandbox(ctx, p, req)
	}
	if p.slot.Current() == nil {
		// The plugin, working alone, may have recorded it.
		r.noteSandboxChange(ctx, p, p.slot.Locate(ctx, r.subject(p), sandbox.RecordOnly))
	}
	box := p.slot.Current()
	if box == nil {
		return false
	}
	// After an upgrade, containerd gives no path for an older sandbox. That must be the one that a search has found.
	isNameless := req.sandbox.Path == "" && box.RuntimeID == ""
	if isNameless || req.ns != nil && box.NS == req.ns.ID && box.HasRules {
		p.slot.SetRuntimeID(req.sandbox.ContainerID)
	}
	return box.RuntimeID == req.sandbox.ContainerID
}

// adoptSandbox takes the request's namespace for a running pod whose sandbox the agent knows in no other way.
// It reports whether the pod now has that namespace.
func (r *reconciler) adoptSandbox(ctx context.Context, p *pod, req *request) bool {
	r.locate(ctx, p, decide.Background)
	id := req.ns.ID
	isFree := r.sandboxes.OwnerOf(id).UID == "" && !r.sandboxes.Finder.Forbidden(id)
	if p.slot.Current() == nil && isFree && !p.obj.Finished() && !p.obj.Spec.HostNetwork {
		r.noteSandboxChange(ctx, p, p.slot.Adopt(ctx, req.sandbox, req.takeNS()))
	}
	if box := p.slot.Current(); box == nil || box.NS != id {
		return false
	}
	p.slot.SetRuntimeID(req.sandbox.ContainerID)
	return true
}

// addSandbox makes the request's namespace the pod's sandbox, records it with its plan, and converges.
func (r *reconciler) addSandbox(ctx context.Context, p *pod, req *request, current *pass) error {
	// The gate also sees the restart of a container in a running pod.
	mayBeRunning := req.trigger == decide.Gate
	current.plan.Capture = r.pinIPFamilies(ctx, req.ns, current.plan.Capture, req.sandbox.IPs, mayBeRunning)
	change, err := p.slot.Admit(ctx, req.sandbox, req.takeNS(), current.plan.Capture, req.asked)
	if err != nil {
		return err
	}
	r.noteSandboxChange(ctx, p, change)
	p.capture.outsideOnStaleLabels = current.plan.Mode == mesh.None && !r.cache.Connected()
	current.newSandbox = true
	r.converge(ctx, p, current)
	return nil
}

// pinIPFamilies chooses a sidecar's IP families from the addresses of its sandbox, for as long as that sandbox lasts.
// A running pod that is captured already keeps the rules that it has.
func (r *reconciler) pinIPFamilies(
	ctx context.Context, ns *netns.NS, planned rules.Capture, assigned []netip.Addr, mayBeRunning bool,
) rules.Capture {
	fixed := redirect.ForNewSandbox(ns, planned, assigned, r.set.Mesh.IPv6Primary)
	if fixed.ResetsIPv6() && mayBeRunning {
		if captures, _ := (&redirect.Pod{NS: ns}).Captures(ctx, planned); captures {
			return planned
		}
	}
	return fixed
}

// verdict turns a finished pass into the runtime's answer.
func (r *reconciler) verdict(ctx context.Context, p *pod, current *pass) agentapi.Reply {
	step := current.step
	switch {
	case current.facts.Trigger == decide.Check:
		return checkVerdict(ctx, p, current)
	case !step.Refuse:
		return agentapi.Reply{}
	}
	code := types.ErrInternal
	if step.State == agentapi.Unserved {
		code = types.ErrTryAgainLater
	}
	return refuseFor(step.Problem, code, fmt.Sprintf("%s cannot join the mesh: %s", p.name(), oneLine(step.Problem)))
}

// checkVerdict fails only for a pod whose traffic is not captured, since CRI-O then destroys the pod.
func checkVerdict(ctx context.Context, p *pod, current *pass) agentapi.Reply {
	if current.plan.Mode == mesh.None || current.facts.RulesInPlace() || current.plan.err != nil {
		return agentapi.Reply{}
	}
	captures, err := p.slot.Current().Kernel.Captures(ctx, current.plan.Capture)
	switch {
	case err != nil:
		return decline("%v", err)
	case !captures:
		return refuse(agentapi.CodeDrift, "%s is %s: %s", p.name(), current.step.State, oneLine(current.step.Problem))
	}
	return agentapi.Reply{}
}

// discardSandbox follows a refused ADD. The runtime will destroy the sandbox, and ztunnel is unready while it
// holds one that it refused.
func (r *reconciler) discardSandbox(ctx context.Context, p *pod, req *request) {
	if box := p.slot.Current(); box != nil && box.ContainerID == req.sandbox.ContainerID {
		r.endSandbox(context.WithoutCancel(ctx), p)
	}
	r.queue.wakeUrgently(p.uid, 0)
}
