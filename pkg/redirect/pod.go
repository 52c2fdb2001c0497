package redirect

import (
	"context"
	"fmt"
	"reflect"

	"istio-cni/internal/netns"
)

// Pod programs one pod's namespace, which the caller keeps open and has checked not to be the
// host's. It is not safe for concurrent use.
type Pod struct {
	NS      *netns.NS
	Backend Backend

	// proof is the last state in which the packet rules were known to be right.
	proof *proof
}

type proof struct {
	capture Capture
	ipv6    bool
	stamp   stamp
	policy  *policy
	alias   bool
}

// Check says how the namespace differs from c. It writes nothing, and reads the rules only if
// somebody has written any since they were last found right.
func (p *Pod) Check(ctx context.Context, c Capture) (Drift, error) { return p.converge(ctx, c, false) }

// Apply makes the namespace capture as c says, and returns what it had to put right. It replaces
// whatever we or Istio left in any back end, and leaves the pod's own rules alone.
func (p *Pod) Apply(ctx context.Context, c Capture) (Drift, error) { return p.converge(ctx, c, true) }

// Remove takes out all that we or Istio put into the namespace.
func (p *Pod) Remove(ctx context.Context) error {
	_, err := p.Apply(ctx, Capture{})
	return err
}

// HasAmbientRouting reports whether we or Istio have set the pod up for ambient mode. The routing
// is the same in every back end, goes in before the rules and comes out after them.
func (p *Pod) HasAmbientRouting() (found bool, err error) {
	err = inside(p.NS, func(k *kernel) error {
		rules, err := k.policyRules()
		found = ambientPolicy.in(rules, ipv4)
		return err
	})
	return found, err
}

func (p *Pod) converge(ctx context.Context, c Capture, write bool) (drift Drift, err error) {
	err = inside(p.NS, func(k *kernel) error {
		drift, err = p.convergeIn(ctx, k, c, write)
		return err
	})
	if err != nil && c.Sidecar != nil && p.Backend != Nftables && p.NS.InOtherUserNamespace() {
		err = fmt.Errorf("iptables cannot match the proxy's uid in a pod with hostUsers: false; set NATIVE_NFTABLES=true (%w)", err)
	}
	return drift, err
}

func (p *Pod) convergeIn(ctx context.Context, k *kernel, c Capture, write bool) (Drift, error) {
	n, err := k.network()
	if err == nil && write && !n.loIPv6 && c != (Capture{}) {
		var raised bool
		if raised, err = k.raiseLoopback(); raised && err == nil {
			n, err = k.network()
		}
	}
	if err != nil {
		return "", err
	}
	// The stamp is read before the rules, so a write in between shows as a new stamp next time.
	now := &proof{capture: c, ipv6: c.wantsIPv6(n)}
	if now.stamp, err = k.readStamp(p.Backend); err != nil {
		return "", err
	}

	var drift Drift
	var steps []func() error
	var rs *ruleset
	if old := p.proof; old != nil && old.stamp == now.stamp && old.ipv6 == now.ipv6 && reflect.DeepEqual(old.capture, c) {
		now = old
	} else {
		p.proof, rs = nil, c.rules(n)
		now.policy, now.alias = rs.policy, rs.alias
		if drift, steps, err = k.diff(ctx, p.Backend, rs); err != nil {
			return "", err
		}
	}
	if drift == InPlace {
		p.proof = now
	}
	routing, err := k.missingRouting(now.policy, now.alias, now.ipv6, n)
	if drift == InPlace && len(routing) > 0 {
		drift = Routes
	}
	if err != nil || !write {
		return drift, err
	}

	if err := run(routing); err != nil {
		return drift, fmt.Errorf("adding policy routes: %w", err)
	}
	if err := run(steps); err != nil {
		return drift, err
	}
	if now.stamp.pristine() && len(steps) > 0 {
		// Nobody else has ever written here, so the rules need not be read back.
		if now.stamp, err = k.readStamp(p.Backend); err == nil {
			p.proof = now
		}
		return drift, err
	}
	if rs == nil {
		return drift, nil
	}
	return drift, k.pruneRouting(rs, n)
}
