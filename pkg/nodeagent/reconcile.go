package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/pure/annotation"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/zds"
)

var errNotFound = errors.New("its sandbox is not among the node's processes; still looking")

// reconcile brings one pod up to date. Whatever fails is tried again by the next sweep.
func (a *agent) reconcile(ctx context.Context, uid string) {
	p, err := a.lock(ctx, uid)
	if err != nil {
		return
	}
	defer a.unlock(p)
	switch ready := a.refresh(ctx, p); {
	case p.obj == nil:
		a.detach(ctx, p)
		a.patches.put(uid, nil)
		a.patches.put(uid+"/repair", nil)
	case !ready:
		// The namespace's own event brings the pod back.
	case p.obj.Finished():
		a.detach(ctx, p)
		plan, _ := a.decide(p)
		a.report(p, plan, outcome{state: agentapi.Waiting}, "")
		a.repairBroken(p)
	default:
		plan, _ := a.decide(p)
		// A pod outside the mesh has nothing to find, unless it was in the mesh before we started.
		a.locate(ctx, p, !p.obj.Spec.HostNetwork && (plan.Mode != mesh.None || enrolled(p) || !a.serving.Load()))
		a.converge(ctx, p, "")
		a.repairBroken(p)
	}
}

// refresh updates p.obj, which becomes nil if the pod is gone, and reports whether its namespace is known.
func (a *agent) refresh(ctx context.Context, p *pod) bool {
	switch obj := a.cache.Pod(p.uid); {
	case obj != nil:
		p.obj, p.fetched = obj, time.Time{}
	case p.fetched.IsZero():
		p.obj = nil
	case time.Since(p.fetched) > sweepInterval/2:
		// The cache has yet to see the pod, and never will if it came and went during a gap in the watch.
		obj, err := a.api.Pod(ctx, p.obj.Namespace, p.obj.Name)
		if apierrors.IsNotFound(err) || err == nil && obj.UID != p.obj.UID {
			p.obj = nil
		} else if p.fetched = time.Now(); err == nil {
			p.obj = obj
		}
	}
	if p.obj == nil {
		return false
	}
	if namespace := a.cache.Namespace(p.obj.Namespace); namespace != nil {
		p.namespace = namespace
	}
	return p.namespace != nil
}

// decide is mesh's decision, except that a sandbox keeps the sidecar capture, or the lack of one,
// that it was added with.
func (a *agent) decide(p *pod) (mesh.Plan, error) {
	plan, err := a.set.Mesh.Decide(p.obj.Mesh(), p.namespace.Labels)
	plan.Capture.Sidecar = p.withFamily(plan.Capture.Sidecar)
	switch s := p.sandbox; {
	case s != nil && s.Sidecar != nil:
		fixed := p.withFamily(s.Sidecar)
		if plan.Mode != mesh.Sidecar {
			plan = mesh.Plan{Mode: mesh.Sidecar, Reason: "it had a sidecar when its sandbox was made"}
		} else if !reflect.DeepEqual(plan.Capture.Sidecar, fixed) {
			plan.Reason += "; changes to its annotations wait for a new sandbox"
		}
		plan.Capture = redirect.Capture{Sidecar: fixed}
		return plan, nil
	case s != nil && s.fromRuntime() && plan.Mode == mesh.Sidecar:
		return mesh.Plan{Mode: mesh.None, Reason: "it had no sidecar when its sandbox was made"}, nil
	case plan.Mode == mesh.Ambient && p.leaving:
		return mesh.Plan{Mode: mesh.None, Reason: "the agent is being uninstalled"}, nil
	}
	return plan, err
}

// withFamily keeps an IPv6-only pod captured when it gains an IPv4 address, such as a tunnel's.
func (p *pod) withFamily(sidecar *redirect.Sidecar) *redirect.Sidecar {
	if sidecar != nil && p.sandbox != nil {
		if ips := p.sandbox.vouchedFor(p.obj); len(ips) > 0 && !slices.ContainsFunc(ips, netip.Addr.Is4) {
			sidecar = new(*sidecar)
			sidecar.DualStack = true
		}
	}
	return sidecar
}

// An outcome is where converge left a pod.
type outcome struct {
	state agentapi.State
	err   error
}

// converge makes the pod's sandbox, ztunnel and the probe rule match its plan. A cause is given
// when the runtime is waiting for the answer.
func (a *agent) converge(ctx context.Context, p *pod, cause string) outcome {
	plan, err := a.decide(p)
	var o outcome
	switch {
	case p.sandbox == nil:
		o = a.withoutSandbox(ctx, p, plan)
	case !a.serving.Load():
		// Start-up only collects what ztunnel and the probe rule must keep. The first sweep does the rest.
		if plan.Mode == mesh.Ambient || p.sandbox.dirty {
			_ = a.offer(ctx, p)
		}
		return o
	case err != nil:
		o = outcome{agentapi.Uncaptured, err}
	case plan.Mode == mesh.Ambient:
		o = a.enrol(ctx, p, plan, cause != "")
	case plan.Mode == mesh.Sidecar:
		o = a.captureSidecar(ctx, p, plan, cause != "")
	default:
		o = a.release(ctx, p)
	}
	if plan.Mode == mesh.Ambient && o.state == agentapi.Captured {
		a.annotate(p, true)
	} else if plan.Mode != mesh.Ambient && o.state.Healthy() {
		a.annotate(p, false)
	}
	a.report(p, plan, o, cause)
	return o
}

// enrolled says what the annotation claims. It is a reason to look, never evidence.
func enrolled(p *pod) bool { return p.obj.Annotations[annotation.Redirection] != "" }

func (a *agent) withoutSandbox(ctx context.Context, p *pod, plan mesh.Plan) outcome {
	running := len(p.obj.IPs()) > 0 && p.released.IsZero() && !p.obj.Spec.HostNetwork
	if running && a.probes != nil && (plan.Mode == mesh.Ambient || enrolled(p)) {
		// ztunnel may be serving it, so it must keep its proxy and its probes.
		a.ztunnel.Set(zds.Workload{UID: p.uid})
		p.probed = true
		return outcome{agentapi.Unknown, errors.Join(errNotFound, a.probes.Set(ctx, p.uid, a.uncontested(p)))}
	}
	a.withdraw(ctx, p)
	// By now the kubelet would have reported the end of the old sandbox, so there is a new one.
	running = running || p.obj.Status.Phase == "Running" && !p.released.IsZero() && time.Since(p.released) > 2*patience
	switch {
	case plan.Mode == mesh.None:
		return outcome{state: agentapi.Outside}
	case running && a.host == nil && p.obj.DeletionTimestamp == nil:
		return outcome{agentapi.Unknown, errors.New("the agent has no view of the node's processes, so it cannot check pods that missed the plugin")}
	case running && p.obj.DeletionTimestamp == nil:
		return outcome{agentapi.Unknown, errNotFound}
	}
	return outcome{state: agentapi.Waiting}
}

// offer gives the sandbox to ztunnel and its addresses to the probe rule.
func (a *agent) offer(ctx context.Context, p *pod) error {
	if a.probes == nil {
		return nil
	}
	var ns *netns.NS
	if plan, _ := a.decide(p); plan.Mode == mesh.Ambient {
		ns = p.sandbox.kernel.NS
	}
	a.ztunnel.Set(zds.Workload{UID: p.uid, Name: p.obj.Name, Namespace: p.obj.Namespace, ServiceAccount: cmp.Or(p.obj.Spec.ServiceAccountName, "default"), NS: ns})
	p.probed = true
	return a.probes.Set(ctx, p.uid, p.sandbox.vouchedFor(p.obj))
}

func (a *agent) enrol(ctx context.Context, p *pod, plan mesh.Plan, wait bool) outcome {
	s := p.sandbox
	probeErr := a.offer(ctx, p)
	if !wait && !s.dirty && errors.Is(a.ztunnel.Served(p.uid), zds.ErrPending) {
		// A running pod loses no connection if ztunnel listens first. It gets its rules in any case.
		_ = a.awaitZtunnel(ctx, p, time.Second)
	}
	wasEnrolled := s.Ambient
	if s.dirty = true; !s.Ambient {
		s.Ambient = true
		a.save(p)
	}
	if err := a.apply(ctx, p, plan, wasEnrolled, wait); err != nil {
		return outcome{agentapi.Uncaptured, err}
	}
	err := a.ztunnel.Served(p.uid)
	if wait && errors.Is(err, zds.ErrNoZtunnel) {
		// A waiting ADD can hold up containerd's reload of its config, so this is brief.
		err = a.awaitZtunnel(ctx, p, 2*time.Second)
	}
	if wait && errors.Is(err, zds.ErrPending) {
		err = a.awaitZtunnel(ctx, p, addTimeout)
	}
	if err = errors.Join(err, probeErr); err != nil {
		return outcome{agentapi.Unserved, err}
	}
	return outcome{state: agentapi.Captured}
}

func (a *agent) awaitZtunnel(ctx context.Context, p *pod, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return a.ztunnel.Wait(ctx, p.uid)
}

func (a *agent) captureSidecar(ctx context.Context, p *pod, plan mesh.Plan, adding bool) outcome {
	s := p.sandbox
	known := s.Sidecar != nil
	if !known && !a.repairsInPlace(p) {
		// A pod that has rules is adopted in every mode. One that has none is the operator's to deal with.
		drift, err := s.kernel.Check(ctx, plan.Capture)
		if err == nil && drift == redirect.Missing {
			err = errors.New("it started without its rules, and repair in place is off for it; restart the pod")
		}
		if err != nil {
			return outcome{agentapi.Uncaptured, err}
		}
	}
	if err := a.apply(ctx, p, plan, known, adding); err != nil {
		return outcome{agentapi.Uncaptured, err}
	}
	a.withdraw(ctx, p)
	if !known {
		s.Sidecar, s.Ambient = plan.Capture.Sidecar, false
		a.save(p)
	}
	return outcome{state: agentapi.Captured}
}

// apply writes the rules, and tells the operator if they should have been there already.
func (a *agent) apply(ctx context.Context, p *pod, plan mesh.Plan, hadRules, adding bool) error {
	s := p.sandbox
	drift, err := s.kernel.Apply(ctx, plan.Capture)
	// A pod that was seen outside the mesh has just been labelled. Any other was missed.
	missed := drift == redirect.Missing && !hadRules && !s.fromRuntime() && p.status.Mode != mesh.None
	if missed && plan.Mode == mesh.Sidecar {
		a.metrics.countRepair("repair", err)
	}
	if err != nil {
		return fmt.Errorf("writing its rules: %w", err)
	}
	unchanged := reflect.DeepEqual(s.applied, plan.Capture)
	s.applied = plan.Capture
	switch {
	case adding || drift == redirect.InPlace:
	case missed:
		a.repaired(p, "missed", "Repaired", "The pod was running without its capture rules, so its traffic bypassed the mesh until now. It has them now.")
	case unchanged || hadRules && (drift == redirect.Missing || drift == redirect.Routes):
		a.repaired(p, string(drift), "Healed", fmt.Sprintf("Something altered the pod's capture rules (%s). They are restored.", drift))
	case drift == redirect.Foreign:
		a.log.Info("took over the pod's rules", "pod", nameOf(p.obj), "backend", a.backend)
		a.metrics.repairs.WithLabelValues("takeover").Inc()
	}
	return nil
}

// release takes a pod out of the ambient mesh. The rules go first, so that nothing is sent to a
// proxy that has gone. A pod that never had ours keeps whatever it has, istio-init's rules too.
func (a *agent) release(ctx context.Context, p *pod) outcome {
	if s := p.sandbox; s.dirty {
		if err := s.kernel.Remove(ctx); err != nil {
			return outcome{agentapi.Unserved, fmt.Errorf("removing its rules: %w", err)}
		}
		s.dirty, s.Ambient, s.applied = false, false, redirect.Capture{}
		a.save(p)
	}
	a.withdraw(ctx, p)
	return outcome{state: agentapi.Outside}
}
