package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/rules"
)

const (
	// connectWait is how long an ADD waits for an absent ztunnel. It is brief, since a waiting ADD can
	// hold up containerd's reload of its config.
	connectWait = 2 * time.Second
	// A capture with more list items than largeCapture takes megabytes to render, so only a few do so at once.
	largeCapture        = 256
	largeCapturesAtOnce = 2
)

// takeStep does the action of the pass's current step, and adds what it found to the facts.
func (r *reconciler) takeStep(ctx context.Context, p *pod, current *pass) {
	facts := &current.facts
	switch current.step.Do {
	case decide.Offer:
		facts.ProbeErr = r.offer(ctx, p)
	case decide.Keep:
		facts.ProbeErr = r.keep(ctx, p)
	case decide.Withdraw:
		r.withdraw(ctx, p)
	case decide.Read:
		facts.Drift, facts.KernelErr = r.limitLarge(ctx, current.plan.Capture, p.slot.Current().Kernel.Check)
	case decide.Write:
		facts.Drift, facts.KernelErr = r.writeRules(ctx, p, current)
	case decide.Remove:
		current.wasEnrolled = p.slot.Current().Ambient
		facts.KernelErr = r.removeRules(ctx, p)
		current.removedRules = facts.KernelErr == nil
	case decide.Await:
		r.awaitZtunnel(ctx, p)
	}
}

func (r *reconciler) offer(ctx context.Context, p *pod) error {
	box := p.slot.Current()
	if p.capture.offeredAt.IsZero() {
		p.capture.offeredAt = time.Now()
	}
	r.ztunnel.Set(zds.Workload{
		UID:            p.uid,
		Name:           p.obj.Name,
		Namespace:      p.obj.Namespace,
		ServiceAccount: cmp.Or(p.obj.Spec.ServiceAccountName, "default"),
		NS:             box.Handle,
	})
	return r.addToProbeRule(ctx, p, box.AssignedAddrs(p.obj.IPs()))
}

func (r *reconciler) keep(ctx context.Context, p *pod) error {
	r.ztunnel.Set(zds.Workload{UID: p.uid})
	if box := p.slot.Current(); box != nil {
		return r.addToProbeRule(ctx, p, box.AssignedAddrs(p.obj.IPs()))
	}
	return r.addToProbeRule(ctx, p, r.cache.UnsharedIPs(p.obj))
}

func (r *reconciler) addToProbeRule(ctx context.Context, p *pod, addrs []netip.Addr) error {
	p.capture.inProbeRule = true
	p.capture.probeErr = r.probes.Set(ctx, p.uid, addrs)
	return p.capture.probeErr
}

func (r *reconciler) withdraw(ctx context.Context, p *pod) {
	r.ztunnel.Remove(p.uid)
	if p.capture.inProbeRule {
		// The next sweep repeats a failed write, and reports it.
		_ = r.probes.Set(ctx, p.uid, nil)
	}
	c := &p.capture
	c.inProbeRule, c.probeErr, c.offeredAt, c.wasServed = false, nil, time.Time{}, false
}

// awaitZtunnel returns early if ztunnel answers. The caller reads the answer itself.
func (r *reconciler) awaitZtunnel(ctx context.Context, p *pod) {
	if errors.Is(r.ztunnel.Served(p.uid), zds.ErrNoZtunnel) {
		brief, cancel := context.WithTimeout(ctx, connectWait)
		defer cancel()
		if !errors.Is(r.ztunnel.Wait(brief, p.uid), zds.ErrPending) {
			return
		}
	}
	_ = r.ztunnel.Wait(ctx, p.uid)
}

// writeRules puts the plan's rules in place, and notes in the pass whether they should have been there already.
func (r *reconciler) writeRules(ctx context.Context, p *pod, current *pass) (rules.Drift, error) {
	box, capture := p.slot.Current(), current.plan.Capture
	if p.fromRecord && box.Capture() == (rules.Capture{}) {
		// An old record lacks the pod's annotations, so the plan is a guess. Write it only where there are no rules.
		drift, err := box.Kernel.Check(ctx, capture)
		if err != nil || drift != rules.Missing {
			return drift, err
		}
	}

	if capture.Sidecar != nil && box.Sidecar == nil {
		capture = r.pinIPFamilies(ctx, box.Handle, capture, p.obj.IPs(), true)
		current.plan.Capture = capture
	}

	before := knownBeforeWrite(ctx, p, capture)
	if before.SamePlan {
		box.Kernel.Recall(capture)
	}
	if capture.Ambient != nil && !p.fromRecord {
		// The record comes first, so that no crash leaves rules that nobody would take out.
		p.slot.Enroll(capture)
	}
	drift, err := r.limitLarge(ctx, capture, box.Kernel.Apply)
	before.NewSandbox = current.newSandbox
	before.Drift = cmp.Or(before.Drift, drift)
	current.write = &write{repair: decide.Classify(before), drift: before.Drift, err: err}
	if err != nil {
		p.capture.failedWrite = &before
		return drift, err
	}

	if !p.fromRecord {
		p.slot.Enroll(capture)
	}
	if current.write.repair == decide.Healed {
		p.capture.limiter.Healed(time.Now())
	}
	// Somebody may have changed the rules since the write, so the time before it is the last one that is sure.
	p.capture.verifiedAt, p.capture.failedWrite = current.timing.began, nil
	p.capture.wasUnenrolled, p.capture.outsideOnStaleLabels = false, false
	return drift, nil
}

func knownBeforeWrite(ctx context.Context, p *pod, capture rules.Capture) decide.Written {
	if p.capture.failedWrite != nil {
		return *p.capture.failedWrite
	}
	box := p.slot.Current()
	known := decide.Written{
		Enrolled:      box.Enrolled(),
		WasUnenrolled: (p.capture.wasUnenrolled || box.FromRuntime()) && !p.capture.outsideOnStaleLabels,
		SamePlan:      box.IsEnrolledWith(capture),
		Verified:      !p.capture.verifiedAt.IsZero(),
	}
	if known.Enrolled && !known.SamePlan {
		// A new release or a new plan explains different rules, but not rules that capture nothing.
		captures, err := box.Kernel.Captures(ctx, cmp.Or(box.Capture(), capture))
		known.StoppedCapturing = err == nil && !captures
	}
	return known
}

func (r *reconciler) removeRules(ctx context.Context, p *pod) error {
	kernel := p.slot.Current().Kernel
	if err := kernel.Remove(ctx); err != nil {
		return err
	}
	// A pod outside the mesh needs no sockets of ours.
	kernel.Close()
	p.slot.Unenroll()
	p.capture.verifiedAt, p.capture.failedWrite = time.Time{}, nil
	return nil
}

// limitLarge runs a comparison or a write. That of a large capture first waits until few others run.
func (r *reconciler) limitLarge(
	ctx context.Context, c rules.Capture, run func(context.Context, rules.Capture) (rules.Drift, error),
) (rules.Drift, error) {
	if rules.ListItems(c) > largeCapture {
		if err := r.largeWrites.Acquire(ctx, 1); err != nil {
			return "", err
		}
		defer r.largeWrites.Release(1)
	}
	return run(ctx, c)
}
