package nodeagent

import (
	"errors"
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/rules"
)

// An outcome is where one pass has left a pod. It never changes, and it is all that the reporter learns.
type outcome struct {
	pod     kube.PodRef
	created time.Time
	trigger decide.Trigger
	// status lacks the caveats, which only an inspection adds.
	status agentapi.PodStatus
	// problem is the error behind status.Problem, and transient says that it ends by itself in a healthy start.
	problem   error
	transient bool
	// annotationRefused says that the problem is the API server's refusal of our annotation.
	annotationRefused bool
	fromRecord        bool
	// staleLabels says that the pod is outside the mesh by a cache that may lack a change of labels.
	staleLabels bool
	// running says that the pod has a sandbox, or by the kubelet's account must have one.
	running bool
	// heldBack says that the runtime was refused a new sandbox, so that nothing has run in it.
	heldBack bool
	// ztunnelOutage says that ztunnel has stopped serving the pod, or has taken too long to begin.
	ztunnelOutage bool

	// These are about the sandbox, and zero if there is none.
	hasSandbox   bool
	runtimeID    string
	backend      rules.Backend
	rulesInPlace bool
	// unverifiable says that the sandbox has rules, and that there was no plan to compare them with.
	unverifiable bool
	contested    bool
	// kernelErr is why the rules could not be read or written, and drift how they differed from the plan.
	kernelErr error
	drift     rules.Drift
	write     *write
	// released says that the pod has lost its rules because ambient mode is off.
	released bool
	// left says that it has just been taken out of the ambient mesh, for whatever reason.
	left   bool
	timing timing
}

// A write says why a pod's rules had to be written, and whether that worked.
type write struct {
	repair decide.Repair
	// drift is what was wrong when the first attempt began.
	drift rules.Drift
	err   error
}

// A timing bounds the moment at which a pod lost its rules.
type timing struct {
	// began is the start of the pass, and verifiedAt when the rules were last found in place before that.
	began, verifiedAt time.Time
	// kernelEventAt is nil unless the kernel reported a change. watched says that it reports all of them.
	kernelEventAt *time.Time
	watched       bool
}

// publish ends a pass: it asks for the annotation, keeps the outcome, and hands that to the reporter.
func (r *reconciler) publish(p *pod, current *pass) {
	step, facts := current.step, current.facts
	if step.State == "" {
		return
	}
	running := facts.Sandbox != nil || len(p.obj.IPs()) > 0 && !p.obj.Finished() && p.slot.EndedAt().IsZero()
	if step.State == agentapi.Outside {
		p.capture.wasUnenrolled = true
		if running && !r.cache.Connected() {
			// A label may have put the pod into the mesh since the agent was cut off.
			r.confirmOutside(p)
		}
	}
	r.annotate(p, step.Annotation)
	if facts.Sandbox != nil || step.State == agentapi.Outside && facts.Pod.HasAddress {
		p.accountedFor = !p.capture.outsideOnStaleLabels
	}

	now := &outcome{
		pod:               p.obj.Ref(),
		created:           r.api.LocalTime(p.obj.CreationTimestamp.Time),
		trigger:           facts.Trigger,
		status:            statusOf(p, current),
		problem:           step.Problem,
		transient:         step.Transient,
		annotationRefused: facts.Pod.AnnotationErr != nil && errors.Is(step.Problem, facts.Pod.AnnotationErr),
		fromRecord:        p.fromRecord,
		staleLabels:       p.capture.outsideOnStaleLabels,
		running:           running,
		heldBack:          current.newSandbox && step.Refuse,
		ztunnelOutage:     isZtunnelOutage(p, facts),
		contested:         p.capture.limiter.Contested(time.Now()),
		kernelErr:         facts.KernelErr,
		drift:             facts.Drift,
		write:             current.write,
		released:          current.removedRules && !r.set.Mesh.Ambient,
		left:              current.removedRules && current.wasEnrolled,
		timing:            current.timing,
	}
	if facts.Restarting && facts.RulesInPlace() {
		// The container was let through, so a problem is no more urgent than in a sync.
		now.trigger = decide.Background
	}
	if box := p.slot.Current(); box != nil {
		kernel := box.Kernel.State()
		now.hasSandbox, now.runtimeID, now.rulesInPlace = true, box.RuntimeID, facts.RulesInPlace()
		now.backend, now.timing.watched = kernel.Backend, kernel.Watched
		now.unverifiable = p.fromRecord && facts.Drift == rules.Changed && box.Capture() == rules.Capture{}
	}
	r.reporter.report(p.last.Swap(now), now)
}

// isZtunnelOutage allows for the time that ztunnel takes to find a new agent. Its proxies keep running meanwhile.
func isZtunnelOutage(p *pod, facts decide.Facts) bool {
	if facts.Mode != mesh.Ambient || facts.Sandbox == nil || facts.Pod.FromRecord {
		return false
	}
	switch facts.Ztunnel {
	case decide.ZtunnelServes:
		return false
	case decide.ZtunnelRefused:
		return true
	case decide.ZtunnelAbsent:
		return p.capture.wasServed || facts.Sandbox.Offered > transientLimit
	}
	// While a ztunnel has yet to answer, nothing is known to have changed.
	return p.last.Load().ztunnelOutage
}

func statusOf(p *pod, current *pass) agentapi.PodStatus {
	plan := current.plan
	status := agentapi.PodStatus{
		Namespace: p.obj.Namespace,
		Name:      p.obj.Name,
		UID:       p.uid,
		Mode:      plan.Mode,
		State:     current.step.State,
		Reason:    plan.Reason,
		Warnings:  plan.Warnings,
	}
	if current.step.Problem != nil {
		status.Problem = oneLine(current.step.Problem)
	}
	status.Exemptions = plan.Capture.Exemptions(p.addrs())
	if box := p.slot.Current(); box != nil && plan.Capture.MissesIPv6(box.Addrs) {
		setting := "AMBIENT_IPV6=true on the agent"
		if plan.Mode == mesh.Sidecar {
			setting = annotation.ProxyDualStack + "=true on its proxy"
		}
		status.Warnings = append(slices.Clip(status.Warnings), "its IPv6 traffic is not captured; that needs "+setting)
	}
	return status
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
