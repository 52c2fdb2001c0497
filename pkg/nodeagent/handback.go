package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/rules"
)

// exitWorkers is how many pods are handed back, released or closed at once. It is well above the number of cores,
// since most of that time goes in waiting for the kernel.
const exitWorkers = 16

// handBack moves each pod's rules to those flavours of iptables, under Istio's names. Ambient pods go first: Istio
// must be able to remove their rules, while a sidecar's last as long as its pod in any form.
func (r *reconciler) handBack(ctx context.Context, flavours rules.Flavours) error {
	move := func(p *pod, plan plan) error {
		if plan.Mode == mesh.Ambient {
			// Istio may release the pod, and the record would then mislead an agent of ours that came back.
			r.sandboxes.Records.Remove(p.uid)
		}
		return p.slot.Current().Kernel.HandBack(ctx, flavours, plan.Capture)
	}
	// These were leaving the mesh as the signal came.
	remove := func(p *pod, _ plan) error { return r.removeRules(ctx, p) }
	return errors.Join(
		r.eachWithRules(ctx, mesh.Ambient, move),
		r.eachWithRules(ctx, mesh.None, remove),
		r.eachWithRules(ctx, mesh.Sidecar, move))
}

// releaseAmbientPods takes them out of the mesh, and waits briefly until ztunnel and the API server have heard.
func (r *reconciler) releaseAmbientPods(ctx context.Context) error {
	err := r.eachWithRules(ctx, mesh.Ambient, func(p *pod, _ plan) error {
		r.patches.Cancel(annotationKey(p))
		// With the annotation left on it, peers would go on sending to a ztunnel that had gone.
		if err := r.api.RemoveAnnotation(ctx, p.obj.Ref(), annotation.Redirection); err != nil {
			return fmt.Errorf("its annotation cannot be removed: %w", err)
		}
		p.releasing = true
		current := newPass(p, r.planOf(p), decide.Background)
		r.converge(ctx, p, current)
		r.publish(p, current)
		return current.step.Problem
	})
	ctx, cancel := context.WithTimeout(ctx, drainTimeout)
	defer cancel()
	r.ztunnel.Drain(ctx)
	r.patches.Drain(ctx)
	return err
}

// eachWithRules calls visit for every pod of this mode whose sandbox has rules, and returns all that went wrong.
func (r *reconciler) eachWithRules(ctx context.Context, mode mesh.Mode, visit func(*pod, plan) error) error {
	var mu sync.Mutex
	var failures error
	busy := r.pods.each(ctx, r.pods.uids(), exitWorkers, requestTimeout, func(p *pod) {
		if box := p.slot.Current(); box == nil || !box.HasRules || !r.canPlan(p) {
			return
		}
		plan := r.planOf(p)
		if plan.Mode != mode || plan.err != nil {
			return
		}
		if err := visit(p, plan); err != nil {
			mu.Lock()
			defer mu.Unlock()
			failures = errors.Join(failures, fmt.Errorf("%s: %w", p.name(), err))
		}
	})
	if len(busy) > 0 {
		failures = errors.Join(failures, fmt.Errorf("%d pods were busy", len(busy)))
	}
	return failures
}

// canPlan reports whether the pod can be planned, from the cache or else from its record.
func (r *reconciler) canPlan(p *pod) bool {
	if p.fromRecord && r.cache.Pod(p.uid) == nil {
		return p.slot.Current() != nil
	}
	return r.cache.HasListed() && r.refresh(p)
}
