package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"reflect"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/rules"
)

const (
	// connectWait is how long an ADD waits for an absent ztunnel. It is brief, since a waiting ADD can
	// hold up containerd's reload of its config.
	connectWait = 2 * time.Second
	// A capture with more list items than this takes megabytes to render, so only a few do so at once.
	longCapture      = 256
	longCaptureTurns = 2
)

// ztunnel is what a pod needs of zds.Server.
type ztunnel interface {
	Set(zds.Workload)
	Remove(uid string)
	Served(uid string) error
	Wait(ctx context.Context, uid string) error
}

// probeSet is what a pod needs of the node's probe rule.
type probeSet interface {
	Set(ctx context.Context, uid string, addrs []netip.Addr) error
}

// actions does each decide.Action. Its methods need the pod's lock.
type actions struct {
	ztunnel ztunnel
	// probes is nil with ambient mode off, when nothing asks for Offer or Keep.
	probes   probeSet
	reporter *reporter
	// uncontested returns the addresses that this pod reports, and no other does.
	uncontested func(*kube.Pod) []netip.Addr
	longTurns   chan struct{}
}

// take does one action, and adds what it found to the facts.
func (a *actions) take(ctx context.Context, action decide.Action, p *pod, plan plan, facts *decide.Facts) {
	switch action {
	case decide.Offer:
		facts.ProbeErr = a.offer(ctx, p)
	case decide.Keep:
		facts.ProbeErr = a.keep(ctx, p)
	case decide.Withdraw:
		a.withdraw(ctx, p)
	case decide.Read:
		facts.Drift, facts.KernelErr = a.inTurn(ctx, plan.Capture, p.slot.Current.Kernel.Check)
	case decide.Write:
		facts.Drift, facts.KernelErr = a.write(ctx, p, plan, facts.Trigger)
	case decide.Remove:
		facts.KernelErr = a.remove(ctx, p)
	case decide.Await:
		a.await(ctx, p)
	}
}

func (a *actions) offer(ctx context.Context, p *pod) error {
	box := p.slot.Current
	if p.capture.offeredAt.IsZero() {
		p.capture.offeredAt = time.Now()
	}
	a.ztunnel.Set(zds.Workload{
		UID:            p.uid,
		Name:           p.obj.Name,
		Namespace:      p.obj.Namespace,
		ServiceAccount: cmp.Or(p.obj.Spec.ServiceAccountName, "default"),
		NS:             box.Handle,
	})
	return a.setProbed(ctx, p, box.VouchedFor(p.obj.IPs()))
}

func (a *actions) keep(ctx context.Context, p *pod) error {
	a.ztunnel.Set(zds.Workload{UID: p.uid})
	if box := p.slot.Current; box != nil {
		return a.setProbed(ctx, p, box.VouchedFor(p.obj.IPs()))
	}
	return a.setProbed(ctx, p, a.uncontested(p.obj))
}

func (a *actions) setProbed(ctx context.Context, p *pod, addrs []netip.Addr) error {
	p.capture.probed = true
	p.capture.probeErr = a.probes.Set(ctx, p.uid, addrs)
	return p.capture.probeErr
}

func (a *actions) withdraw(ctx context.Context, p *pod) {
	a.ztunnel.Remove(p.uid)
	if p.capture.probed {
		// The next sweep repeats a failed write, and reports it.
		_ = a.probes.Set(ctx, p.uid, nil)
	}
	c := &p.capture
	c.probed, c.probeErr, c.offeredAt, c.served = false, nil, time.Time{}, false
}

// sandboxEnding lets go of the sandbox, and forgets what was known of its rules.
func (a *actions) sandboxEnding(ctx context.Context, p *pod) {
	a.withdraw(ctx, p)
	if p.slot.Current != nil {
		p.capture = captureState{}
		a.reporter.sandboxEnded(p)
	}
}

// await returns early if ztunnel answers. The caller reads the answer itself.
func (a *actions) await(ctx context.Context, p *pod) {
	if errors.Is(a.ztunnel.Served(p.uid), zds.ErrNoZtunnel) {
		brief, cancel := context.WithTimeout(ctx, connectWait)
		defer cancel()
		if !errors.Is(a.ztunnel.Wait(brief, p.uid), zds.ErrPending) {
			return
		}
	}
	_ = a.ztunnel.Wait(ctx, p.uid)
}

// write puts the plan's rules in place, and tells the operator if they should have been there already.
func (a *actions) write(ctx context.Context, p *pod, plan plan, trigger decide.Trigger) (rules.Drift, error) {
	box := p.slot.Current
	if p.unlisted && box.Capture() == (rules.Capture{}) {
		// The plan is a guess, which is better than no rules and worse than any.
		drift, err := box.Kernel.Check(ctx, plan.Capture)
		if err != nil || drift != rules.Missing {
			return drift, err
		}
	}

	before := knownBeforeWrite(p, plan)
	if plan.Mode == mesh.Ambient {
		// The record comes first, so that no crash leaves rules that nobody would take out.
		recordCapture(p, plan)
	}
	drift, err := a.inTurn(ctx, plan.Capture, box.Kernel.Apply)
	before.Admitting = trigger.Admits()
	before.Drift = cmp.Or(before.Drift, drift)
	repair := decide.Classify(before)
	a.reporter.wrote(p, plan, repair, before.Drift, err)
	if err != nil {
		p.capture.unfinished = &before
		return drift, err
	}

	recordCapture(p, plan)
	if repair == decide.Healed {
		p.capture.pace.Healed(time.Now())
	}
	p.capture.verifiedAt, p.capture.unfinished = time.Now(), nil
	p.capture.wasOutside, p.capture.unconfirmed = false, false
	return drift, nil
}

func knownBeforeWrite(p *pod, plan plan) decide.Written {
	if p.capture.unfinished != nil {
		return *p.capture.unfinished
	}
	box := p.slot.Current
	// A sandbox's sidecar capture is fixed.
	sameCapture := box.Sidecar != nil || reflect.DeepEqual(box.Capture(), plan.Capture)
	return decide.Written{
		Enrolled:   box.Enrolled(),
		WasOutside: (p.capture.wasOutside || box.FromRuntime()) && !p.capture.unconfirmed,
		SamePlan:   sameCapture && box.Writer == agentapi.Version,
		Verified:   !p.capture.verifiedAt.IsZero(),
	}
}

// recordCapture saves the plan's capture in the sandbox's record, if that lacks it.
func recordCapture(p *pod, plan plan) {
	box := p.slot.Current
	box.HasRules = true
	if p.unlisted {
		return
	}
	isRecorded := box.Sidecar != nil || reflect.DeepEqual(box.Capture(), plan.Capture)
	if isRecorded && box.Writer == agentapi.Version {
		return
	}
	box.Sidecar = cmp.Or(box.Sidecar, plan.Capture.Sidecar)
	box.Ambient, box.AmbientCapture = plan.Mode == mesh.Ambient, plan.Capture.Ambient
	box.Writer = agentapi.Version
	p.slot.Save()
}

func (a *actions) remove(ctx context.Context, p *pod) error {
	box := p.slot.Current
	if err := box.Kernel.Remove(ctx); err != nil {
		return err
	}
	// A pod outside the mesh needs no sockets of ours.
	box.Kernel.Close()
	box.HasRules, box.Ambient, box.AmbientCapture, box.Writer = false, false, nil, ""
	p.slot.Save()
	p.capture.verifiedAt, p.capture.unfinished = time.Time{}, nil
	if a.probes == nil {
		a.reporter.releasedWithAmbientOff(p)
	}
	return nil
}

// inTurn runs a comparison or a write. One of a long capture first waits for its turn.
func (a *actions) inTurn(
	ctx context.Context, c rules.Capture, run func(context.Context, rules.Capture) (rules.Drift, error),
) (rules.Drift, error) {
	if rules.ListItems(c) <= longCapture {
		return run(ctx, c)
	}
	select {
	case a.longTurns <- struct{}{}:
		defer func() { <-a.longTurns }()
		return run(ctx, c)
	case <-ctx.Done():
		return "", ctx.Err()
	}
}
