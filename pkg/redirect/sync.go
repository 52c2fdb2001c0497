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

// run returns the drift that it first found. It repeats the work if somebody else may have changed the
// routing while we did.
func (p *pass) run(ctx context.Context) (first rules.Drift, err error) {
	for round := range netfilter.MaxWrites + 1 {
		p.router.Writes = 0
		drift, err := p.round(ctx)
		if round == 0 {
			first = drift
		}
		if err != nil && !errors.Is(err, errNetworkChanged) {
			p.routed = false
			return first, err
		}
		if err == nil && (p.router.Writes == 0 || p.feed.Drain() == p.router.Writes) {
			return first, errors.Join(p.dropStaleQueries(), p.endEscaped())
		}
		p.networkKnown, p.routed = false, false
	}
	return first, netfilter.ErrContested
}

// round puts the routing in before the rules that need it, and takes it out after them.
func (p *pass) round(ctx context.Context) (rules.Drift, error) {
	diff, err := p.diffRouting()
	if err != nil {
		return "", err
	}
	if p.mode == netfilter.Apply {
		if err := p.addRouting(diff); err != nil {
			return diff.Drift, err
		}
	}
	result, err := p.syncer.Sync(ctx, p.target, p.mode)
	drift := combine(result.Drift, diff.Drift)
	p.escaped = p.escaped || result.Wrote && p.hadGap(result)
	if err != nil {
		return drift, err
	}
	if p.mode == netfilter.Check {
		p.routed = diff.Empty()
		return drift, nil
	}

	p.applied = p.capture
	isFresh := result.Pristine && result.Wrote
	movedOnly := p.layout == routing.Istios || result.Drift == rules.InPlace || result.Drift == rules.Outdated
	p.staleQueries = p.staleQueries || result.Wrote && !isFresh && !movedOnly
	want := routingFor(p.target, p.layout)
	if !p.pruned && !isFresh && want.Policy == (rules.Policy{}) {
		if diff, err = p.router.Diff(want, p.network, routing.Leftovers); err != nil {
			return drift, err
		}
	}
	err = p.router.Remove(diff)
	p.routed, p.pruned = err == nil && p.layout == routing.Ours, err == nil
	p.loWasDown = p.loWasDown && (err != nil || !p.network.LoIPv6)
	if diff.ChangesAddresses() {
		p.networkKnown = false
	}
	return drift, err
}

// errNetworkChanged says that a diff was out of date by the time of its write.
var errNetworkChanged = errors.New("the pod's network has changed")

// addRouting blames a failure on the pod's own change if there was one, such as switching IPv6 off.
func (p *pass) addRouting(diff routing.Diff) error {
	err := p.router.Add(diff)
	if err != nil && p.router.RaiseLoopback() == nil && p.feed.Drain() > p.router.Writes {
		return errNetworkChanged
	}
	return err
}

// combine returns the drift to report. That of the rules comes first, unless they are in place, or
// only outdated while their routing is lost.
func combine(ofRules, ofRouting rules.Drift) rules.Drift {
	if ofRules == rules.InPlace || ofRules == rules.Outdated && ofRouting == rules.Routes {
		return ofRouting
	}
	return ofRules
}

// diffRouting brings network and target up to date, and says what the routing lacks.
func (p *pass) diffRouting() (routing.Diff, error) {
	wasRouted := p.routed
	diff, err := p.diffRoutingNow()
	if err != nil || !wasRouted || diff.Drift != rules.Routes || p.mode == netfilter.Check {
		return diff, err
	}
	// Switching IPv6 off takes routes and addresses away one by one. Half-way, that looks like damage.
	if err := p.router.RaiseLoopback(); err != nil {
		return diff, err
	}
	return p.diffRoutingNow()
}

func (p *pass) diffRoutingNow() (routing.Diff, error) {
	if err := p.readNetwork(); err != nil {
		return routing.Diff{}, err
	}
	now := targetOf(p.capture, p.network)
	if !now.Equal(p.target) {
		p.syncer.Invalidate()
		p.routed, p.pruned = false, false
	}
	p.target = now
	if p.routed && p.layout == routing.Ours {
		return routing.Diff{}, nil
	}
	want := routingFor(now, p.layout)
	want.LoWasDown, want.Host = p.loWasDown, p.Host
	return p.router.Diff(want, p.network, routing.OnlyWanted)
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
