package redirect

import (
	"net/netip"
	"slices"

	"istio-cni/internal/pure/annotation"
)

// The ports that Envoy and ztunnel listen on.
const (
	outboundPort = 15001
	inboundPort  = 15006
	hbonePort    = 15008
	dnsProxyPort = 15053
)

const (
	// tproxyMark is on the packets that Envoy sends from a client's address.
	tproxyMark = 1337
	// selfCallMark is on Envoy's calls to its own pod, which must come back in as inbound traffic.
	selfCallMark = 1338
)

const (
	whyLocalhost = "localhost is never captured"
	whyOnlyTCP   = "only TCP and DNS are captured"
	whyOwnPod    = "traffic within the pod is not captured"
	whyHBONE     = "port 15008 is HBONE, which the proxy takes directly"
	whyProxy     = "the proxy sent it"
)

var (
	aliasIPv6 = netip.AddrFrom16([16]byte{15: 6})
	// fromPassthrough matches the source that Envoy uses to hand a connection to the application.
	fromPassthrough = fromAddr(netip.AddrFrom4([4]byte{127, 0, 0, 6}), aliasIPv6)
)

func buildSidecar(s *Sidecar, rs *ruleset, f family) {
	rs.alias = f == ipv6
	outboundSidecar(s, chain{rs, natOut, f})
	inboundSidecar(s, chain{rs, natIn, f})
	if s.TProxy {
		rs.policy = tproxyPolicy
		chain{rs, mangleIn, f}.pass(annotation.ExcludeInterfaces, arrivesOn(s.ExcludeInterfaces))
	}
	if s.DropInvalid {
		chain{rs, mangleIn, f}.add(annotation.ProxyInvalidDrop, action{verb: drop}, invalid)
	}
	if s.TProxy {
		transparentSidecar(s, chain{rs, mangleIn, f}, chain{rs, mangleOut, f})
	}
	if s.DNS {
		dnsZonesSidecar(s, chain{rs, rawIn, f}, chain{rs, rawOut, f})
	}
}

func ownersSidecar(s *Sidecar) []cond { return []cond{byUID(s.UID), byGID(s.GID)} }

func outboundSidecar(s *Sidecar, out chain) {
	out.pass(annotation.ExcludeInterfaces, leavesBy(s.ExcludeInterfaces))
	out.pass(annotation.ExcludeOutboundPorts, tcp, toPorts(s.ExcludeOutboundPorts))
	out.pass(annotation.ExcludeOutboundPorts, udp, toPorts(s.ExcludeOutboundPorts))
	out.pass("the proxy hands a connection to the application", overLo, fromPassthrough)

	capturesLoopback := slices.ContainsFunc(s.OutboundRanges, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
	for _, byProxy := range ownersSidecar(s) {
		direct := toPort(hbonePort)
		if s.DNS && byProxy.field == socketUID {
			direct = toPort(53, hbonePort)
		}
		out.redirect("the proxy calls its own pod", inboundPort, tcp, overLo, byProxy, not(toLocalhost), not(direct))
		switch {
		case capturesLoopback:
		case s.DNS:
			out.pass(whyOwnPod, tcp, overLo, not(byProxy), not(toPort(53)))
		default:
			out.pass(whyOwnPod, overLo, not(byProxy))
		}
		out.pass(whyProxy, byProxy)
	}

	if s.DNS {
		out.redirect(annotation.ProxyDNSCapture, dnsProxyPort, tcp, toPort(53))
		out.redirect(annotation.ProxyDNSCapture, dnsProxyPort, udp, toPort(53))
	}
	out.pass(whyLocalhost, toLocalhost)
	out.pass(annotation.ExcludeOutboundIPRanges, toRanges(s.ExcludeOutboundRanges))
	out.redirect(annotation.IncludeOutboundPorts, outboundPort, tcp, toPorts(s.OutboundPorts))
	out.redirect(annotation.IncludeOutboundIPRanges, outboundPort, tcp, toRanges(s.OutboundRanges))
	out.pass(annotation.IncludeOutboundIPRanges, tcp)
	if !s.DNS {
		out.pass(annotation.ProxyDNSCapture, udp, toPort(53))
	}
}

func inboundSidecar(s *Sidecar, in chain) {
	virtual := choose(s.Kubevirt, annotation.KubevirtInterfaces, annotation.VirtualInterfaces)
	in.redirect(virtual, outboundPort, tcp, arrivesOn(s.VirtualInterfaces), toRanges(s.OutboundRanges))
	in.pass(virtual, arrivesOn(s.VirtualInterfaces))
	if s.TProxy {
		return
	}
	in.pass(annotation.ExcludeInterfaces, arrivesOn(s.ExcludeInterfaces))
	in.pass(whyHBONE, tcp, toPort(hbonePort))
	in.redirect(annotation.IncludeInboundPorts, inboundPort, inboundPortsSidecar(s, in)...)
	in.pass(annotation.IncludeInboundPorts, tcp)
}

// inboundPorts lets the excluded ports pass, and returns the conditions for the captured ones.
func inboundPortsSidecar(s *Sidecar, in chain) []cond {
	if !s.AllInbound {
		return []cond{tcp, toPorts(s.InboundPorts)}
	}
	in.pass("the health and metrics ports of the proxy", tcp, toPort(15020, 15021, 15090))
	in.pass(annotation.ExcludeInboundPorts, tcp, toPorts(s.ExcludeInboundPorts))
	return []cond{tcp}
}

func transparentSidecar(s *Sidecar, in, out chain) {
	const why = annotation.InterceptionMode
	asClient := marked(tproxyMark, allBits)
	in.add(why, action{verb: setConnMark, value: tproxyMark, mask: allBits}, tcp, asClient)
	in.pass(whyProxy, tcp, asClient)
	in.pass(whyProxy, tcp, fromLo, fromPassthrough)
	in.pass(whyOwnPod, tcp, fromLo, not(marked(selfCallMark, allBits)))
	captured := inboundPortsSidecar(s, in)
	with := func(c cond) []cond { return append(slices.Clone(captured), c) }
	in.add(why, action{verb: setMark, value: tproxyMark}, with(established)...)
	in.pass(why, with(established)...)
	in.add(annotation.IncludeInboundPorts, action{verb: tproxyTo, value: inboundPort}, with(not(toLocalhost))...)
	// With no listener, nftables carries on to the next rule, which would reach the application.
	in.add("the proxy is not listening", action{verb: drop}, with(not(toLocalhost))...)
	in.pass(annotation.IncludeInboundPorts, tcp)

	out.pass(annotation.ExcludeInterfaces, leavesBy(s.ExcludeInterfaces))
	out.pass(whyProxy, tcp, overLo, asClient)
	for _, byProxy := range ownersSidecar(s) {
		out.add(why, action{verb: setMark, value: selfCallMark}, tcp, overLo, not(toLocalhost), byProxy)
	}
	out.add(why, action{verb: restoreMark}, tcp, connMarked(tproxyMark, allBits))
}

// dnsZones keeps the application's queries and the proxy's apart in conntrack, where they would
// collide whenever both pick the same source port.
func dnsZonesSidecar(s *Sidecar, in, out chain) {
	const why = annotation.ProxyDNSCapture
	upstream, app := action{verb: setZone, value: 1}, action{verb: setZone, value: 2}
	in.add(why, upstream, udp, fromPort(53))
	for _, byProxy := range ownersSidecar(s) {
		out.add(why, upstream, udp, toPort(53), byProxy)
		out.add(why, app, udp, fromPort(dnsProxyPort), byProxy)
	}
	out.add(why, app, udp, toPort(53))
}
