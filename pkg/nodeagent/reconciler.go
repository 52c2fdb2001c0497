package nodeagent

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

// A reconciler brings one pod at a time to its plan. Its methods need the pod's lock.
type reconciler struct {
	planner
	*actions
	cache    *kube.Cache
	repair   settings.Repair
	runtimes *runtimeClasses
	starts   *startCounter
	// seesProcesses says that the host's /proc is mounted.
	seesProcesses bool
	wakeIn        func(uid string, delay time.Duration)

	// listed is set once the API server has listed the pods and namespaces.
	listed atomic.Bool
}

// An outcome is where converge left a pod, and how it got there.
type outcome struct {
	decide.Step
	plan  plan
	facts decide.Facts
}

// rulesInPlace reports that the kernel has just been seen to hold the plan's rules.
func (o outcome) rulesInPlace() bool {
	return o.facts.Done&decide.Write != 0 && o.facts.KernelErr == nil
}

// reconcile brings a pod up to date, and reports the outcome. Whatever fails is tried again by the next sweep.
func (r *reconciler) reconcile(ctx context.Context, p *pod, trigger decide.Trigger) {
	if !r.listed.Load() {
		r.healFromRecord(ctx, p)
		return
	}
	switch isKnown := r.refresh(p); {
	case !isKnown && p.obj != nil:
		// Its namespace's own event will bring it back.
		return
	case !isKnown && (p.wasCached || r.cache.Covers(p.slot.RecordedAt())):
		p.slot.End(ctx)
		r.reporter.forget(p)
		return
	case !isKnown:
		// The plugin, working alone, has recorded a pod that the cache has yet to hear of.
		r.healFromRecord(ctx, p)
		return
	case p.obj.Finished():
		p.slot.End(ctx)
		r.reporter.report(p, outcome{Step: decide.Step{State: agentapi.Waiting}, plan: r.of(p)})
	default:
		r.locate(ctx, p, trigger)
		r.starts.observe(p, trigger)
		r.reporter.report(p, r.converge(ctx, p, trigger))
	}
	r.reporter.repairBroken(p, r.repair)
}

// refresh takes the pod and its namespace from the cache, and reports whether both are known.
func (r *reconciler) refresh(p *pod) bool {
	p.obj, p.unlisted = r.cache.Pod(p.uid), false
	if p.obj == nil {
		return false
	}
	p.wasCached = true
	if namespace := r.cache.Namespace(p.obj.Namespace); namespace != nil {
		p.namespace = namespace
	}
	return p.namespace != nil
}

// healFromRecord keeps an enrolled sandbox captured, and changes nothing else.
func (r *reconciler) healFromRecord(ctx context.Context, p *pod) {
	p.slot.Locate(ctx, sandbox.Subject{}, sandbox.RecordOnly)
	box := p.slot.Current
	if box == nil || box.Guessed || box.Sidecar == nil && (!box.Ambient || !r.settings.Ambient) {
		return
	}
	meta := metav1.ObjectMeta{Namespace: box.Namespace, Name: box.Name, UID: types.UID(p.uid)}
	p.obj, p.unlisted = &kube.Pod{ObjectMeta: meta}, true
	r.reporter.report(p, r.converge(ctx, p, decide.Background))
}

func (r *reconciler) subject(p *pod) sandbox.Subject {
	return sandbox.Subject{
		Namespace:   p.obj.Namespace,
		Name:        p.obj.Name,
		IPs:         p.obj.IPs(),
		CgroupNames: p.obj.CgroupNames,
	}
}

func (r *reconciler) locate(ctx context.Context, p *pod, trigger decide.Trigger) {
	plan, subject := r.of(p), r.subject(p)
	// A sidecar pod whose validation has failed may have no process left.
	mayGuess := plan.Capture.Sidecar != nil && trigger != decide.Start && p.obj.DeletionTimestamp == nil
	if mayGuess && p.slot.Current == nil && failedValidation(r.repair, p.obj) {
		subject.GuessIPs, subject.GuessFor = uncontested(r.cache, p.obj), plan.Capture
	}

	effort := sandbox.RecordOnly
	switch {
	case p.obj.Spec.HostNetwork:
		return
	case trigger == decide.Start:
		// Even a pod outside the mesh may have been in it before we started.
		effort = sandbox.SearchLastScan
	case plan.Mode != mesh.None || isAnnotated(p.obj):
		effort = sandbox.Search
	}
	p.slot.Locate(ctx, subject, effort)
}

// converge takes the steps that decide.Next asks for, until there is none left.
func (r *reconciler) converge(ctx context.Context, p *pod, trigger decide.Trigger) outcome {
	plan := r.of(p)
	if p.capture.unconfirmed && plan.Mode == mesh.None {
		r.confirmOutside(p)
	}
	facts := decide.Facts{
		Trigger:  trigger,
		Node:     decide.NodeFacts{Ambient: r.settings.Ambient, SeesProcesses: r.seesProcesses},
		Pod:      r.podFacts(p),
		Mode:     plan.Mode,
		PlanErr:  plan.err,
		ProbeErr: p.capture.probeErr,
	}
	if p.slot.Current != nil {
		facts.Sandbox = &decide.SandboxFacts{Doubtful: plan.Mode != mesh.None && p.slot.Doubtful()}
	}
	for {
		r.updateFacts(p, &facts)
		step := decide.Next(facts)
		if step.Do == 0 {
			if step.RetryIn > 0 {
				r.wakeIn(p.uid, step.RetryIn)
			}
			return outcome{step, plan, facts}
		}
		r.take(ctx, step.Do, p, plan, &facts)
		facts.Done |= step.Do
	}
}

// confirmOutside keeps looking until the cache has caught up. If the pod joins the mesh before that, it
// has run uncaptured for a time that nobody knows, and that is a gap.
func (r *reconciler) confirmOutside(p *pod) {
	p.capture.unconfirmed = !r.cache.Fresh()
	if p.capture.unconfirmed {
		r.wakeIn(p.uid, time.Second)
	}
}

func (r *reconciler) podFacts(p *pod) decide.PodFacts {
	facts := decide.PodFacts{
		Unlisted:      p.unlisted,
		HasAddress:    len(p.obj.IPs()) > 0 && !p.obj.Spec.HostNetwork,
		Running:       p.obj.Status.Phase == "Running",
		Deleting:      p.obj.DeletionTimestamp != nil,
		NetAdmin:      p.obj.NetAdmin,
		Annotated:     isAnnotated(p.obj),
		AnnotationErr: r.reporter.annotationRefusal(p),
	}
	if class := p.obj.Spec.RuntimeClassName; r.runtimes.isSandboxed(class) {
		facts.SandboxedRuntime = class
	}
	if box := p.slot.Current; box != nil && !box.HasRules {
		facts.MayRepair = r.repair.Mode() == settings.RepairInPlace && inRepairScope(r.repair, p.obj)
	}
	if !p.slot.Ended.IsZero() {
		facts.SandboxGone = max(time.Since(p.slot.Ended), time.Nanosecond)
	}
	return facts
}

// updateFacts reads again what any step, or ztunnel at any time, can change.
func (r *reconciler) updateFacts(p *pod, facts *decide.Facts) {
	if facts.Sandbox == nil {
		return
	}
	facts.Sandbox.HasRules = p.slot.Current.HasRules
	facts.Sandbox.Unwatched = !p.slot.Current.Kernel.State().Watched
	if facts.Mode != mesh.Ambient {
		return
	}
	facts.Sandbox.Offered = time.Since(p.capture.offeredAt)
	facts.ZtunnelErr = r.ztunnel.Served(p.uid)
	switch {
	case facts.ZtunnelErr == nil:
		facts.Ztunnel, p.capture.served = decide.ZtunnelServes, true
	case errors.Is(facts.ZtunnelErr, zds.ErrNoZtunnel):
		facts.Ztunnel = decide.ZtunnelAbsent
	case errors.Is(facts.ZtunnelErr, zds.ErrPending):
		facts.Ztunnel = decide.ZtunnelPending
	default:
		facts.Ztunnel = decide.ZtunnelRefused
	}
}

func isAnnotated(obj *kube.Pod) bool { return obj.Annotations[annotation.Redirection] != "" }

// uncontested returns the addresses in a pod's status that no other pod reports.
func uncontested(cache *kube.Cache, obj *kube.Pod) []netip.Addr {
	ips := obj.IPs()
	for _, other := range cache.Pods() {
		if other.UID == obj.UID || other.Finished() {
			continue
		}
		taken := other.IPs()
		ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return slices.Contains(taken, ip) })
	}
	return ips
}
