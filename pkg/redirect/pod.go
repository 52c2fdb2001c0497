// Package redirect makes one pod's network namespace hold a capture's rules and routing, and tells
// whether it does.
//
// The rules are read back whole, so an edit shows. What it cannot see is a way around them that a pod
// with NET_ADMIN builds elsewhere, such as marking its packets as the proxy's.
package redirect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// Pod programs one pod's namespace, which the caller keeps open and has checked not to be the
// host's. It is not safe for concurrent use, and must be closed. From the first Apply or Check it holds
// two sockets, and a third if its rules are protected.
type Pod struct {
	NS      *netns.NS
	Backend rules.Backend
	// Host, if set, is the node's namespace. It shows the way to the node from a pod that has replaced its
	// default route.
	Host *netns.NS
	// Protect asks for rules that nothing in the pod can change while the Pod is open.
	Protect bool
	// Watcher, if set, calls OnChange when somebody else changes the namespace's rules, links, addresses
	// or routes: once, until the next Apply or Check. OnChange must not block.
	Watcher  *netfilter.Watcher
	OnChange func()

	syncer  netfilter.Syncer
	watch   netfilter.Watch
	watched bool
	target  netfilter.Target
	// crossIPv6 is as in netfilter.Config.
	crossIPv6 bool

	// feed reports changes to links, addresses and routes. Until it does, network is up to date if
	// networkKnown is set, and the routing is right if routed is.
	feed         *netfilter.Feed
	network      routing.Network
	networkKnown bool
	routed       bool
	// loWasDown says that lo has been down since the routing was last put right.
	loWasDown bool
	// pruned says that no routing is left over from another mode.
	pruned bool
	// staleQueries says that the rules have changed, and conntrack has not been brought in line yet.
	staleQueries bool
	// applied is the capture whose rules were last in place.
	applied rules.Capture
	// escaped says that the rules have had a gap, whose connections have not been ended yet.
	escaped bool
}

// State describes a pod's rules. Where Watched is false, OnChange is not called for every change, and the
// caller must poll.
type State = netfilter.State

// State is as of the last Apply or Check.
func (p *Pod) State() State {
	state := p.syncer.State()
	state.Watched = state.Watched && p.watched
	return state
}

// Close closes the Pod's sockets, which keep the namespace alive. The rules stay, no longer protected.
// The Pod may be used again.
func (p *Pod) Close() {
	p.watch.Close()
	p.syncer.Close()
	p.feed.Close()
	p.feed, p.target, p.applied = nil, netfilter.Target{}, rules.Capture{}
	p.watched, p.networkKnown, p.routed, p.pruned = false, false, false, false
}

// Addresses returns the namespace's routable addresses, but for those on lo.
func (p *Pod) Addresses() ([]netip.Addr, error) {
	// The notifications stay in the feed, for the watcher and the next Apply.
	if p.networkKnown && !p.feed.Pending() {
		return p.network.Addrs, nil
	}
	var now routing.Network
	err := p.NS.Do(func() (err error) {
		now, err = routing.ReadNetwork()
		return err
	})
	return now.Addrs, err
}

// Check says how the namespace differs from c. It writes nothing, and reads the rules only if
// somebody, this Pod included, has written any since they were last read and found right.
func (p *Pod) Check(ctx context.Context, c rules.Capture) (rules.Drift, error) {
	return p.sync(ctx, c, netfilter.Check, routing.Ours)
}

// Apply makes the namespace capture as c says, and returns what it had to put right. It replaces
// whatever we or Istio left in any back end, and leaves the pod's own rules and routes alone. If the rules
// were missing or altered, it ends the TCP connections that went past the proxy.
func (p *Pod) Apply(ctx context.Context, c rules.Capture) (rules.Drift, error) {
	return p.sync(ctx, c, netfilter.Apply, routing.Ours)
}

// Recall tells a Pod that has not applied anything yet that the namespace was given the rules of c. Any difference
// from them is then a gap, and cannot be taken for an earlier plan.
func (p *Pod) Recall(c rules.Capture) { p.applied = cmp.Or(p.applied, c) }

// Remove takes out all that we or Istio put into the namespace.
func (p *Pod) Remove(ctx context.Context) error {
	_, err := p.Apply(ctx, rules.Capture{})
	return err
}

// HandBack moves the rules to those flavours of iptables, under the names, routing table and priority that
// Istio removes.
func (p *Pod) HandBack(ctx context.Context, flavours rules.Flavours, c rules.Capture) error {
	p.Backend = flavours.IPv4
	// Istio never touches a sidecar's rules again, so they can stay together.
	p.crossIPv6 = c.Ambient != nil && flavours.IPv6 != flavours.IPv4
	_, err := p.sync(ctx, c, netfilter.Apply, routing.Istios)
	return err
}

func (p *Pod) configure() {
	p.syncer.Configure(netfilter.Config{
		NS: p.NS, Scope: rules.InPod, Backend: p.Backend, CrossIPv6: p.crossIPv6, Protect: p.Protect,
	})
}

func (p *Pod) sync(
	ctx context.Context, c rules.Capture, mode netfilter.Mode, layout routing.Layout,
) (drift rules.Drift, err error) {
	p.configure()
	p.watch.Disarm()
	err = p.NS.Do(func() (err error) {
		pass := pass{Pod: p, capture: c, mode: mode, layout: layout}
		defer pass.router.Close()
		drift, err = pass.run(ctx)
		return err
	})
	isArmed := p.watch.Arm(p.Watcher, p.OnChange, p.feed, p.syncer.Feed())
	onIptables := p.syncer.State().Backend != rules.Nftables
	p.watched = isArmed && p.feed != nil
	if err != nil && c.Sidecar != nil && onIptables && p.NS.InOtherUserNamespace() {
		err = fmt.Errorf(
			"iptables cannot match the proxy's uid in a pod with hostUsers: false; set NATIVE_NFTABLES=true (%w)", err)
	}
	return drift, err
}
