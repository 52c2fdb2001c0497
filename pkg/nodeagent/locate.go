package nodeagent

import (
	"context"
	"fmt"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/sandbox"
)

// findSandboxes learns every pod's sandbox, with one scan of the node's processes. It writes no rules.
func (r *reconciler) findSandboxes(ctx context.Context) error {
	r.sandboxes.Finder.Scan()
	busy := r.pods.each(ctx, r.cache.PodUIDs(), workers, syncTimeout, func(p *pod) {
		r.syncLocked(ctx, p, decide.Start, nil)
	})
	if len(busy) > 0 {
		return fmt.Errorf("the work on %d pods is stuck", len(busy))
	}
	return nil
}

// scanProcesses makes the scans that searches ask for, and wakes those pods, until ctx is done.
func (r *reconciler) scanProcesses(ctx context.Context) {
	for waiting := range r.sandboxes.Finder.Scans(ctx) {
		r.queue.wakeAll(waiting)
	}
}

// locate brings the pod's slot up to date, from its record or by a search.
func (r *reconciler) locate(ctx context.Context, p *pod, trigger decide.Trigger) {
	if p.obj.Spec.HostNetwork {
		return
	}
	plan, subject := r.planOf(p), r.subject(p)
	// A sidecar pod whose validation has failed may have no process left.
	mayGuess := plan.Capture.Sidecar != nil && trigger != decide.Start && p.obj.DeletionTimestamp == nil
	if mayGuess && p.slot.Current() == nil && failedValidation(r.set.Repair, p.obj) {
		subject.GuessIPs, subject.GuessFor = r.cache.UnsharedIPs(p.obj), plan.Capture
	}

	effort := sandbox.RecordOnly
	switch {
	case trigger == decide.Start:
		// Even a pod outside the mesh may have been in it before the agent started.
		effort = sandbox.SearchLastScan
	case plan.Mode != mesh.None || p.isAnnotated():
		effort = sandbox.Search
	}
	r.noteSandboxChange(ctx, p, p.slot.Locate(ctx, subject, effort))
}

func (r *reconciler) subject(p *pod) sandbox.Subject {
	return sandbox.Subject{
		Namespace:   p.obj.Namespace,
		Name:        p.obj.Name,
		IPs:         p.obj.IPs(),
		Terminating: p.obj.DeletionTimestamp != nil,
		CgroupNames: p.obj.CgroupNames,
		PodExists:   func(uid string) bool { return r.cache.Pod(uid) != nil },
	}
}

// noteSandboxChange acts on what a call of the pod's slot has changed.
func (r *reconciler) noteSandboxChange(ctx context.Context, p *pod, change sandbox.Change) {
	if change.Ended {
		r.withdraw(ctx, p)
		p.capture = captureState{}
		r.reporter.sandboxEnded(p.uid)
	}
	if change.TakenFrom != "" {
		r.queue.wake(change.TakenFrom)
	}
	if change.RetryIn > 0 {
		r.queue.wakeAfter(p.uid, change.RetryIn)
	}
}

// endSandbox also withdraws a pod with no known sandbox, which ztunnel may have been told to keep.
func (r *reconciler) endSandbox(ctx context.Context, p *pod) {
	r.withdraw(ctx, p)
	r.noteSandboxChange(ctx, p, p.slot.End(ctx))
}
