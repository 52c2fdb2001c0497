package nodeagent

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/sandbox/record"
	"istio-cni/pkg/settings"
)

// syncTimeout bounds all that one sync does.
const syncTimeout = time.Minute

// The reconciler owns the pods, and brings each to its plan. A method that takes a *pod needs that pod's lock.
type reconciler struct {
	set       *settings.Settings
	api       *kube.Client
	cache     *kube.Cache
	runtimes  *kube.RuntimeClasses
	sandboxes *sandbox.Registry
	ztunnel   ztunnel
	// probes is nil with ambient mode off, when no step needs it.
	probes   *probeRule
	queue    *queue
	reporter *reporter
	calls    *pluginCalls
	machine  inspect.Machine

	pods *podTable
	// patches holds the changes to pods that wait for the API server.
	patches *kube.Outbox
	// admitting counts the requests of the runtime's that are under way.
	admitting atomic.Int32
	// largeWrites admits a few large captures at a time.
	largeWrites *semaphore.Weighted
}

func newReconciler(
	env environment, cache *kube.Cache, queue *queue, reporter *reporter, probes *probeRule, calls *pluginCalls,
) *reconciler {
	sandboxes := &sandbox.Registry{Log: env.log, Records: record.In(env.set.RunDir), Finder: env.finder}
	return &reconciler{
		set:         env.set,
		api:         env.api,
		cache:       cache,
		runtimes:    env.api.NewRuntimeClasses(),
		sandboxes:   sandboxes,
		ztunnel:     env.ztunnel,
		probes:      probes,
		queue:       queue,
		reporter:    reporter,
		calls:       calls,
		machine:     env.machine,
		pods:        &podTable{sandboxes: sandboxes, kernel: env.kernel, queue: queue, byUID: map[string]*pod{}},
		patches:     kube.NewOutbox(env.log),
		largeWrites: semaphore.NewWeighted(largeCapturesAtOnce),
	}
}

// A pass is one run of converge for one pod: why it runs, and what it has found so far.
type pass struct {
	plan  plan
	facts decide.Facts
	// newSandbox says that the runtime has just made the sandbox, so that it cannot have rules yet.
	newSandbox bool
	timing     timing

	// These are its results.
	step decide.Step
	// write is nil unless the rules had to be compared with the plan in order to be written.
	write *write
	// removedRules says that the pod had rules, which have been taken out.
	removedRules bool
	// wasEnrolled says that its record had it in the ambient mesh until then.
	wasEnrolled bool
}

func newPass(p *pod, plan plan, trigger decide.Trigger) *pass {
	return &pass{
		plan:   plan,
		facts:  decide.Facts{Trigger: trigger, Mode: plan.Mode, PlanErr: plan.err},
		timing: timing{began: time.Now(), verifiedAt: p.capture.verifiedAt},
	}
}

// sync brings one pod up to date, for any reason but a request of the runtime's. The sweep repeats what fails.
func (r *reconciler) sync(ctx context.Context, uid string) {
	p := r.pods.lockOrWake(uid)
	if p == nil {
		return
	}
	defer r.pods.unlock(p)
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()

	began, kernelEventAt := time.Now(), p.kernelEventAt.Swap(nil)
	r.syncLocked(ctx, p, decide.Background, kernelEventAt)
	if kernelEventAt != nil {
		pause := p.capture.limiter.Synced(time.Now(), time.Since(began))
		p.pausedUntil.Store(new(time.Now().Add(pause)))
	}
}

func (r *reconciler) syncLocked(ctx context.Context, p *pod, trigger decide.Trigger, kernelEventAt *time.Time) {
	isKnown := r.cache.HasListed() && r.refresh(p)
	if isKnown && trigger == decide.Start && len(p.obj.IPs()) > 0 {
		p.accountedFor = true
	}
	switch {
	case isKnown && p.obj.Finished():
		r.syncFinished(ctx, p, trigger)
		return
	case isKnown:
		r.locate(ctx, p, trigger)
		r.calls.observe(p, trigger)
	case p.obj != nil && !p.fromRecord:
		// The cache has the pod but not its namespace, whose arrival will queue the pod again.
		return
	case r.cache.HasListed() && (p.wasCached || r.cache.Covers(p.slot.RecordedAt())):
		r.forget(ctx, p)
		return
	case !r.loadFromRecord(ctx, p):
		return
	}

	current := newPass(p, r.planOf(p), trigger)
	current.timing.kernelEventAt = kernelEventAt
	r.converge(ctx, p, current)
	r.publish(p, current)
	r.repairFailedValidation(p)
}

// refresh takes the pod and its namespace from the cache, and reports whether both are known.
func (r *reconciler) refresh(p *pod) bool {
	p.obj, p.fromRecord = r.cache.Pod(p.uid), false
	if p.obj == nil {
		return false
	}
	p.wasCached = true
	if namespace := r.cache.Namespace(p.obj.Namespace); namespace != nil {
		p.namespace = namespace
	}
	return p.namespace != nil
}

// loadFromRecord makes up a pod that the cache has yet to hear of, so that it can be healed without the API
// server. It reports whether the pod has an enrolled sandbox.
func (r *reconciler) loadFromRecord(ctx context.Context, p *pod) bool {
	r.noteSandboxChange(ctx, p, p.slot.Locate(ctx, sandbox.Subject{}, sandbox.RecordOnly))
	box := p.slot.Current()
	if box == nil || box.Guessed || box.Sidecar == nil && (!box.Ambient || !r.set.Mesh.Ambient) {
		return false
	}
	meta := metav1.ObjectMeta{Namespace: box.Namespace, Name: box.Name, UID: types.UID(p.uid)}
	p.obj, p.fromRecord = &kube.Pod{ObjectMeta: meta}, true
	return true
}

// syncFinished syncs a pod that will not run again. A short-lived one can finish before the kubelet has reported it
// running.
func (r *reconciler) syncFinished(ctx context.Context, p *pod, trigger decide.Trigger) {
	// If the plugin alone or an earlier agent captured the pod, its record is the only trace once the sandbox has gone.
	wasAdded := p.slot.Current() == nil && !p.slot.RecordedAt().IsZero()
	r.endSandbox(ctx, p)
	finished := newPass(p, r.planOf(p), trigger)
	finished.step = decide.Step{State: agentapi.Waiting}
	r.publish(p, finished)
	// A failed validation has kept the application from running.
	hasRun := len(p.obj.IPs()) > 0 && !failedValidation(r.set.Repair, p.obj)
	if hasRun && !p.accountedFor && !wasAdded && finished.plan.Mode != mesh.None {
		r.reporter.ranUncaptured(p.last.Load())
	}
	// After an outage the pod may arrive before its namespace's labels, so only a fresh cache shows that it was
	// rightly outside the mesh.
	p.accountedFor = p.accountedFor || wasAdded || finished.plan.Mode != mesh.None || r.cache.Fresh()
	if !p.accountedFor {
		r.queue.wakeAfter(p.uid, time.Second)
	}
	r.repairFailedValidation(p)
}

// forget drops all that is held for a deleted pod. Its Events still go out.
func (r *reconciler) forget(ctx context.Context, p *pod) {
	r.endSandbox(ctx, p)
	if last := p.last.Load(); !p.accountedFor && last.running && last.status.Mode != mesh.None {
		r.reporter.ranUncaptured(last)
	}
	r.patches.Cancel(annotationKey(p))
	r.patches.Cancel(repairKey(p))
	r.reporter.forget(p.uid)
	p.wasCached = false
}

// converge takes the steps that decide.Next asks for, until there is none left.
func (r *reconciler) converge(ctx context.Context, p *pod, current *pass) {
	if p.capture.outsideOnStaleLabels && current.plan.Mode == mesh.None {
		r.confirmOutside(p)
	}
	r.gatherFacts(p, &current.facts)
	if !p.fromRecord {
		current.facts.Pod.WhyBypassed = mesh.WhyBypassed(p.obj.Mesh(), current.plan.Capture)
	}
	for {
		r.updateFacts(p, &current.facts)
		current.step = decide.Next(current.facts)
		if current.step.Do == 0 {
			break
		}
		r.takeStep(ctx, p, current)
		current.facts.Done |= current.step.Do
	}
	if current.step.RetryIn > 0 {
		r.queue.wakeAfter(p.uid, current.step.RetryIn)
	}
}

// confirmOutside keeps syncing until the cache has caught up. If the pod joins the mesh before that, it
// has run uncaptured for a time that nobody knows, and that is a gap.
func (r *reconciler) confirmOutside(p *pod) {
	p.capture.outsideOnStaleLabels = !r.cache.Fresh()
	if p.capture.outsideOnStaleLabels {
		r.queue.wakeAfter(p.uid, time.Second)
	}
}

// gatherFacts fills in what no step of one pass changes.
func (r *reconciler) gatherFacts(p *pod, facts *decide.Facts) {
	_, annotationErr := r.patches.State(annotationKey(p))
	facts.Node = decide.NodeFacts{Ambient: r.set.Mesh.Ambient, SeesProcesses: r.machine.Host != nil}
	facts.ProbeErr = p.capture.probeErr
	facts.Pod = decide.PodFacts{
		FromRecord:    p.fromRecord,
		HasAddress:    len(p.obj.IPs()) > 0 && !p.obj.Spec.HostNetwork,
		Running:       p.obj.Status.Phase == "Running",
		Deleting:      p.obj.DeletionTimestamp != nil,
		NetAdmin:      p.obj.NetAdmin,
		Annotated:     p.isAnnotated(),
		AnnotationErr: annotationErr,
	}
	if isSandboxed, _ := r.runtimes.IsSandboxed(p.obj.Spec.RuntimeClassName); isSandboxed {
		facts.Pod.SandboxedRuntime = p.obj.Spec.RuntimeClassName
	}
	if ended := p.slot.EndedAt(); !ended.IsZero() {
		facts.Pod.SandboxGone = max(time.Since(ended), time.Nanosecond)
	}
	if box := p.slot.Current(); box != nil {
		facts.Sandbox = &decide.SandboxFacts{Doubtful: facts.Mode != mesh.None && p.slot.Doubtful()}
		repair := r.set.Repair
		facts.Pod.MayRepair = !box.HasRules && repair.Mode() == settings.RepairInPlace && inRepairScope(repair, p.obj)
	}
}

// updateFacts reads again what any step, or ztunnel at any time, can change.
func (r *reconciler) updateFacts(p *pod, facts *decide.Facts) {
	box := p.slot.Current()
	if box == nil {
		return
	}
	facts.Sandbox.HasRules, facts.Sandbox.Unwatched = box.HasRules, !box.Kernel.State().Watched
	if facts.Mode != mesh.Ambient {
		return
	}
	facts.Sandbox.Offered = time.Since(p.capture.offeredAt)
	facts.ZtunnelErr = r.ztunnel.Served(p.uid)
	switch {
	case facts.ZtunnelErr == nil:
		facts.Ztunnel, p.capture.wasServed = decide.ZtunnelServes, true
	case errors.Is(facts.ZtunnelErr, zds.ErrNoZtunnel):
		facts.Ztunnel = decide.ZtunnelAbsent
	case errors.Is(facts.ZtunnelErr, zds.ErrPending):
		facts.Ztunnel = decide.ZtunnelPending
	default:
		facts.Ztunnel = decide.ZtunnelRefused
	}
}

// readRuntimeClasses wakes the pods of each runtime class whose handler has been read, until ctx is done.
func (r *reconciler) readRuntimeClasses(ctx context.Context) {
	for class := range r.runtimes.Read(ctx) {
		for _, obj := range r.cache.Pods() {
			if obj.Spec.RuntimeClassName == class {
				r.queue.wake(string(obj.UID))
			}
		}
	}
}

// dropPods empties the table, and closes what the pods hold. Their rules and records stay, for the next agent.
func (r *reconciler) dropPods(ctx context.Context) {
	r.pods.each(ctx, r.pods.uids(), exitWorkers, requestTimeout, func(p *pod) {
		r.withdraw(ctx, p)
		r.patches.Cancel(annotationKey(p))
		r.patches.Cancel(repairKey(p))
		p.slot.Close()
		p.obj, p.wasCached = nil, false
	})
}
