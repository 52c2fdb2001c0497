package rules

import (
	"maps"
	"net/netip"
	"slices"

	"istio-cni/pkg/annotation"
)

// ResetPort is a port that is assigned to nothing, so the kernel resets what is redirected there. Unlike a
// rule that rejects, that needs no further table or module, and spares connections that are under way.
const ResetPort = 4

// PrimaryInterface is the name that runtimes give a pod's interface on the cluster's network.
const PrimaryInterface = "eth0"

const whyReset = "the proxy lacks " + annotation.ProxyDualStack + ", so clients must fall back to IPv4"

// ForSandbox returns the capture of a new sandbox, with what its addresses decide. The CNI result assigned
// it some addresses, of which Multus tells none, and byInterface has the routable ones that it holds.
func (c Capture) ForSandbox(assigned []netip.Addr, byInterface map[string][]netip.Addr) Capture {
	if c.Sidecar == nil || c.Sidecar.DualStack {
		return c
	}
	s := *c.Sidecar
	own := s.ownAddresses(assigned, byInterface)
	switch {
	case !slices.ContainsFunc(own, netip.Addr.Is6):
		return c
	case !slices.ContainsFunc(own, netip.Addr.Is4):
		s.DualStack = true
	case own[0].Is4():
		s.ResetIPv6 = true
	}
	return Capture{Sidecar: &s}
}

// ownAddresses returns the addresses that the pod's status will have, the assigned ones first. Those of
// further interfaces count only if the primary one has none, and those of excluded interfaces never do.
func (s *Sidecar) ownAddresses(assigned []netip.Addr, byInterface map[string][]netip.Addr) (own []netip.Addr) {
	hasPrimary := len(byInterface[PrimaryInterface]) > 0 && !s.excludes(PrimaryInterface)
	assigned = slices.Clone(assigned)
	for _, name := range slices.Sorted(maps.Keys(byInterface)) {
		addrs := byInterface[name]
		if s.excludes(name) || hasPrimary && name != PrimaryInterface {
			assigned = slices.DeleteFunc(assigned, func(a netip.Addr) bool { return slices.Contains(addrs, a) })
		} else {
			own = append(own, addrs...)
		}
	}
	return append(assigned, own...)
}

func (s *Sidecar) excludes(name string) bool {
	return slices.ContainsFunc(s.ExcludeInterfaces, func(i Interface) bool { return i.matches(name) })
}

// ResetsIPv6 reports whether the IPv6 rules reset connections, instead of capturing them.
func (c Capture) ResetsIPv6() bool {
	return c.Sidecar != nil && c.Sidecar.ResetIPv6 && !c.Sidecar.DualStack
}

// resetIPv6 refuses the TCP that is meant for a proxy which takes only IPv4.
func (s *Sidecar) resetIPv6(set *Set) {
	out := set.Chain(NATOut, IPv6)
	out.Pass(annotation.ExcludeInterfaces, LeavesBy(s.ExcludeInterfaces))
	out.Pass(annotation.ExcludeOutboundPorts, TCP, ToPorts(s.ExcludeOutboundPorts))
	out.Pass(whyOwnPod, OverLo)
	for _, byProxy := range s.owners() {
		out.Pass(whyProxy, byProxy)
	}
	out.Pass(annotation.ExcludeOutboundIPRanges, ToRanges(s.ExcludeOutboundRanges))
	out.Redirect(whyReset, ResetPort, TCP, ToPorts(s.OutboundPorts))
	out.Redirect(whyReset, ResetPort, TCP, ToRanges(s.OutboundRanges))
	out.Pass(annotation.IncludeOutboundIPRanges, TCP)
	out.Pass(annotation.ProxyDualStack, UDP, toPort(53))

	in := set.Chain(NATIn, IPv6)
	fromGuest := ArrivesOn(s.VirtualInterfaces)
	in.Redirect(whyReset, ResetPort, TCP, fromGuest, ToRanges(s.OutboundRanges))
	in.Pass(s.whyGuests(), fromGuest)
	in.Pass(annotation.ExcludeInterfaces, ArrivesOn(s.ExcludeInterfaces))
	in.Pass(whyHBONE, TCP, toPort(hbonePort))
	in.Redirect(whyReset, ResetPort, s.inboundPorts(in)...)
	in.Pass(annotation.IncludeInboundPorts, TCP)
}
