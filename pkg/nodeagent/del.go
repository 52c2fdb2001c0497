package nodeagent

import (
	"context"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/sandbox"
)

// del answers DEL. It matches the sandbox and not the pod, so that a late DEL for an old sandbox spares the new one.
func (r *reconciler) del(ctx context.Context, req *request) {
	r.sandboxes.NoteDel(req.sandbox.ContainerID, req.asked)
	matches := func(o sandbox.Owner) bool {
		if o.ContainerID != "" {
			return o.ContainerID == req.sandbox.ContainerID
		}
		return req.ns != nil && o.NS == req.ns.ID
	}
	// An ADD that is under way owns nothing yet. Its pod's lock puts the DEL behind it.
	if obj, _ := r.cached(req.sandbox); obj != nil {
		r.endMatchingSandbox(ctx, string(obj.UID), decide.Del, matches)
	}
	for _, owner := range r.sandboxes.Owners(matches) {
		r.endMatchingSandbox(ctx, owner.UID, decide.Del, matches)
	}
}

// gc ends the sandboxes of the request's network that are not among those to keep.
func (r *reconciler) gc(ctx context.Context, req *request, keep []string) {
	matches := func(o sandbox.Owner) bool {
		// The runtime's list says nothing of a sandbox that has come since.
		isCovered := o.ContainerID != "" && o.Network == req.sandbox.Network && o.Since.Before(req.asked)
		return isCovered && !slices.Contains(keep, o.ContainerID)
	}
	for _, owner := range r.sandboxes.Owners(matches) {
		if req.callerGone() {
			return
		}
		r.endMatchingSandbox(ctx, owner.UID, decide.GC, matches)
	}
}

func (r *reconciler) endMatchingSandbox(
	ctx context.Context, uid string, trigger decide.Trigger, matches func(sandbox.Owner) bool,
) {
	p, err := r.pods.lock(ctx, uid)
	if err != nil {
		// The sweep will see that the sandbox has gone.
		return
	}
	defer r.pods.unlock(p)
	box := p.slot.Current()
	if box == nil || !matches(r.sandboxes.OwnerOf(box.NS)) {
		return
	}
	wasCaptured := box.Enrolled() && p.accountedFor
	r.endSandbox(ctx, p)
	if obj := r.cache.Pod(uid); wasCaptured && (obj == nil || len(obj.IPs()) == 0) {
		// The status that shows that the pod has run is yet to come, and may reach an agent that has forgotten its ADD.
		p.slot.RecordEnded()
	}
	if r.cache.HasListed() && r.refresh(p) {
		current := newPass(p, r.planOf(p), trigger)
		r.converge(ctx, p, current)
		r.publish(p, current)
	} else if p.fromRecord {
		// p.obj was built from the record of the sandbox that has just ended.
		p.obj, p.fromRecord = nil, false
	}
}

// wakeSandbox has a sandbox's pod synced, if the cache has it.
func (r *reconciler) wakeSandbox(named agentapi.Sandbox) {
	if obj, _ := r.cached(named); obj != nil {
		r.queue.wakeUrgently(string(obj.UID), 0)
	}
}
