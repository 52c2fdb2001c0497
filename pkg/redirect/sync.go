package redirect

import (
	"context"
	"errors"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// A pass is one Apply, Check or HandBack, on a thread inside the namespace.
type pass struct {
	*Pod
	capture rules.Capture
	mode    netfilter.Mode
	layout  routing.Layout
	router  routing.Router
}

// run goes round again if somebody else may have changed the routing while we did.
func (p *pass) run(ctx context.Context) (first rules.Drift, err error) {
	for round := range netfilter.MaxWrites + 1 {
		p.router.Writes = 0
		drift, err := p.round(ctx)
		if round == 0 {
			first = drift
		}
		if err != nil {
			p.routed = false
			return first, err
		}
		if p.router.Writes == 0 || p.feed.Drain() == p.router.Writes {
			return first, errors.Join(p.dropStaleQueries(), p.endEscaped())
		}
		p.networkKnown, p.routed = false, false
	}
	return first, netfilter.ErrContested
}

// round puts the routing in before the rules that need it, and takes it out after them.
func (p *pass) round(ctx context.Context) (rules.Drift, error) {
	plan, err := p.planRouting()
	if err != nil {
		return "", err
	}
	if p.mode == netfilter.Apply {
		if err := p.router.Add(plan); err != nil {
			return plan.Drift, err
		}
	}
	outcome, err := p.keeper.Converge(ctx, p.target, p.mode)
	drift := combine(outcome.Drift, plan.Drift)
	p.escaped = p.escaped || outcome.Wrote && p.hadGap(outcome)
	if err != nil {
		return drift, err
	}
	if p.mode == netfilter.Check {
		p.routed = plan.Tidy()
		return drift, nil
	}

	p.applied = p.target
	isFresh := outcome.Pristine && outcome.Wrote
	movedOnly := p.layout == routing.Istios || outcome.Drift == rules.InPlace || outcome.Drift == rules.Outdated
	p.staleQueries = p.staleQueries || outcome.Wrote && !isFresh && !movedOnly
	want := routingFor(p.target, p.layout)
	if !p.pruned && !isFresh && want.Policy == (rules.Policy{}) {
		if plan, err = p.router.Plan(want, p.network, routing.Leftovers); err != nil {
			return drift, err
		}
	}
	err = p.router.Remove(plan)
	p.routed, p.pruned = err == nil && p.layout == routing.Ours, err == nil
	p.loWasDown = p.loWasDown && (err != nil || !p.network.LoIPv6)
	if plan.ChangesAddresses() {
		p.networkKnown = false
	}
	return drift, err
}

func combine(ofRules, ofRouting rules.Drift) rules.Drift {
	if ofRules == rules.InPlace || ofRules == rules.Outdated && ofRouting == rules.Routes {
		return ofRouting
	}
	return ofRules
}

// planRouting brings network and target up to date, and says what the routing lacks.
func (p *pass) planRouting() (routing.Plan, error) {
	wasRouted := p.routed
	plan, err := p.planRoutingNow()
	if err != nil || !wasRouted || plan.Drift != rules.Routes || p.mode == netfilter.Check {
		return plan, err
	}
	// Switching IPv6 off takes routes and addresses away one by one. Half-way, that looks like damage.
	if err := p.router.RaiseLoopback(); err != nil {
		return plan, err
	}
	return p.planRoutingNow()
}

func (p *pass) planRoutingNow() (routing.Plan, error) {
	if err := p.readNetwork(); err != nil {
		return routing.Plan{}, err
	}
	now := targetOf(p.capture, p.network)
	if !now.Equal(p.target) {
		p.keeper.Invalidate()
		p.routed, p.pruned = false, false
	}
	p.target = now
	if p.routed && p.layout == routing.Ours {
		return routing.Plan{}, nil
	}
	want := routingFor(now, p.layout)
	want.LoWasDown = p.loWasDown
	return p.router.Plan(want, p.network, routing.OnlyWanted)
}

func (p *pass) readNetwork() (err error) {
	if p.feed == nil {
		if p.feed, err = netfilter.Subscribe(netfilter.NetworkTopic); err != nil {
			return err
		}
	} else if p.feed.Drain() > 0 {
		p.networkKnown, p.routed = false, false
	}
	if !p.networkKnown {
		err = p.refreshNetwork()
	}
	if err == nil && !p.routed && !p.network.LoIPv6 && p.mode == netfilter.Apply && p.capture != (rules.Capture{}) {
		// containerd runs the loopback plugin beside the chain, not before it.
		err = p.router.RaiseLoopback()
		if err == nil && p.feed.Drain() > 0 {
			err = p.refreshNetwork()
		}
	}
	p.networkKnown = err == nil
	return err
}

// refreshNetwork also notices that lo is down, or has been. Runtimes take it down just before DEL.
func (p *pass) refreshNetwork() error {
	now, err := routing.ReadNetwork()
	if err != nil {
		return err
	}
	cameBack := p.network.LoIPv6 && now.LoIPv6Since != p.network.LoIPv6Since
	p.network, p.loWasDown = now, p.loWasDown || !now.LoIPv6 || cameBack
	return nil
}
