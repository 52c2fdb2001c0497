package redirect

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"

	"istio-cni/internal/kernel/netns"
)

// Pod programs one pod's namespace, which the caller keeps open and has checked not to be the
// host's. It is not safe for concurrent use, and must be closed.
type Pod struct {
	NS      *netns.NS
	Backend Backend

	kernel kernel
	watch  *watch
	// network, and that the routing is right if routed is set, hold until the watch fires.
	network network
	routed  bool
	// proof is the last state in which the packet rules were known to be right.
	proof *proof
}

// Close closes the Pod's sockets, which keep the namespace alive. The rules stay.
func (p *Pod) Close() {
	p.kernel.close()
	p.watch.close()
	p.watch = nil
}

// Addresses returns the namespace's routable addresses, but for those on lo.
func (p *Pod) Addresses() ([]netip.Addr, error) {
	if !p.watch.fired() {
		return p.network.addrs, nil
	}
	p.routed = false
	err := p.kernel.do(p.NS, func() (err error) {
		if p.watch == nil {
			p.watch, err = openWatch()
		}
		if err == nil {
			p.network, err = p.kernel.network()
		}
		return err
	})
	if err != nil {
		p.Close()
	}
	return p.network.addrs, err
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
	err = p.kernel.do(p.NS, func() error {
		rules, err := p.kernel.policyRules()
		found = ambientPolicy.in(rules, ipv4)
		return err
	})
	return found, err
}

func (p *Pod) converge(ctx context.Context, c Capture, write bool) (drift Drift, err error) {
	if _, err := p.Addresses(); err != nil {
		return "", err
	}
	err = p.kernel.do(p.NS, func() error {
		drift, err = p.convergeIn(ctx, c, write)
		return err
	})
	if err != nil && c.Sidecar != nil && p.Backend != Nftables && p.NS.InOtherUserNamespace() {
		err = fmt.Errorf("iptables cannot match the proxy's uid in a pod with hostUsers: false; set NATIVE_NFTABLES=true (%w)", err)
	}
	return drift, err
}

func (p *Pod) convergeIn(ctx context.Context, c Capture, write bool) (drift Drift, err error) {
	k, n := &p.kernel, p.network
	if write && !p.routed && !n.loIPv6 && c != (Capture{}) {
		// containerd runs the loopback plugin beside the chain, not before it.
		if err = k.route.LinkSetUp(lo); err == nil {
			n, err = k.network()
		}
	}
	if err != nil {
		return "", err
	}
	// The stamp is read before the rules, so a write in between shows as a new stamp next time.
	now := &proof{capture: c, ipv6: wantsIPv6Capture(c, n)}
	if now.stamp, err = k.readStamp(p.Backend); err != nil {
		return "", err
	}

	var steps []func() error
	var rs *ruleset
	if old := p.proof; old != nil && old.stamp == now.stamp && old.ipv6 == now.ipv6 && reflect.DeepEqual(old.capture, c) {
		if now = old; p.routed {
			return InPlace, nil
		}
	} else {
		p.proof, p.routed, rs = nil, false, rulesCapture(c, n)
		now.policy, now.alias = rs.policy, rs.alias
		if drift, steps, err = k.diff(ctx, p.Backend, rs); err != nil {
			return "", err
		}
	}
	if drift == InPlace {
		p.proof = now
	}
	routing, err := k.missingRouting(now.policy, now.alias, now.ipv6, n)
	if p.routed = err == nil && len(routing) == 0; drift == InPlace && len(routing) > 0 {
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
