package rules

import (
	"net/netip"
	"slices"

	"istio-cni/pkg/annotation"
)

// The ports that Envoy and ztunnel listen on.
const (
	outboundPort = 15001
	inboundPort  = 15006
	hbonePort    = 15008
	DNSProxyPort = 15053
)

const (
	// TProxyMark is on the packets that Envoy sends from a client's address.
	TProxyMark = 1337
	// selfCallMark is on Envoy's calls to its own pod, which must come back in as inbound traffic.
	selfCallMark = 1338
	// tproxyGuestMark is on a connection from a client's address that has not come back in over lo.
	tproxyGuestMark = 1339
	// ArrivalBit makes a Policy's ArrivalMark of its Mark.
	ArrivalBit = 0x1000
)

const (
	whyLocalhost = "localhost is never captured"
	whyOnlyTCP   = "only TCP and DNS are captured"
	whyOwnPod    = "traffic within the pod is not captured"
	whyHBONE     = "port 15008 is HBONE, which the proxy takes directly"
	whyProxy     = "the proxy sent it"
)

// proxyOwnPorts are the proxy's health and metrics ports, which are never captured.
var proxyOwnPorts = []uint16{15020, 15021, 15090}

// fromPassthrough matches the source that Envoy uses to hand a connection to the application.
func fromPassthrough() Negatable { return fromAddr(netip.AddrFrom4([4]byte{127, 0, 0, 6}), AliasIPv6) }

func (s *Sidecar) build(set *Set, f Family) {
	set.Alias = f == IPv6
	s.outbound(set.Chain(NATOut, f))
	s.inbound(set.Chain(NATIn, f))
	mangleIn := set.Chain(MangleIn, f)
	if s.TProxy {
		mangleIn.Pass(annotation.ExcludeInterfaces, ArrivesOn(s.ExcludeInterfaces))
	}
	if s.DropInvalid {
		mangleIn.Add(annotation.ProxyInvalidDrop, Action{Verb: Drop}, Invalid)
	}
	if s.TProxy {
		s.transparent(set, f)
	}
	if s.DNS {
		s.dnsZones(set, f)
	}
}

func (s *Sidecar) owners() []Negatable { return []Negatable{ByUID(s.UID), ByGID(s.GID)} }

func (s *Sidecar) outbound(out Chain) {
	excludedPorts := ToPorts(s.ExcludeOutboundPorts)
	out.Pass(annotation.ExcludeInterfaces, LeavesBy(s.ExcludeInterfaces))
	out.Pass(annotation.ExcludeOutboundPorts, TCP, excludedPorts)
	out.Pass(annotation.ExcludeOutboundPorts, UDP, excludedPorts)
	out.Pass("the proxy hands a connection to the application", OverLo, fromPassthrough())

	capturesLoopback := slices.ContainsFunc(s.OutboundRanges, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
	for _, byProxy := range s.owners() {
		direct := toPort(hbonePort)
		if s.DNS && byProxy.Field == SocketUID {
			direct = toPort(53, hbonePort)
		}
		out.Redirect("the proxy calls its own pod", inboundPort, TCP, OverLo, byProxy, Not(toLocalhost()), Not(direct))
		switch {
		case !capturesLoopback && s.DNS:
			out.Pass(whyOwnPod, TCP, OverLo, Not(byProxy), Not(toPort(53)))
		case !capturesLoopback:
			out.Pass(whyOwnPod, OverLo, Not(byProxy))
		}
		out.Pass(whyProxy, byProxy)
	}

	if s.DNS {
		out.Redirect(annotation.ProxyDNSCapture, DNSProxyPort, TCP, toPort(53))
		out.Redirect(annotation.ProxyDNSCapture, DNSProxyPort, UDP, toPort(53))
	}
	out.Pass(whyLocalhost, toLocalhost())
	out.Pass(annotation.ExcludeOutboundIPRanges, ToRanges(s.ExcludeOutboundRanges))
	out.Redirect(annotation.IncludeOutboundPorts, outboundPort, TCP, ToPorts(s.OutboundPorts))
	out.Redirect(annotation.IncludeOutboundIPRanges, outboundPort, TCP, ToRanges(s.OutboundRanges))
	out.Pass(annotation.IncludeOutboundIPRanges, TCP)
	if !s.DNS {
		out.Pass(annotation.ProxyDNSCapture, UDP, toPort(53))
	}
}

func (s *Sidecar) whyGuests() string {
	if s.Kubevirt {
		return annotation.KubevirtInterfaces
	}
	return annotation.VirtualInterfaces
}

func (s *Sidecar) inbound(in Chain) {
	why := s.whyGuests()
	if len(s.VirtualInterfaces) > 0 {
		fromGuest := ArrivesOn(s.VirtualInterfaces)
		in.Redirect(why, outboundPort, TCP, fromGuest, ToRanges(s.OutboundRanges))
		in.Pass(why, fromGuest)
	}
	if s.TProxy {
		return
	}
	in.Pass(annotation.ExcludeInterfaces, ArrivesOn(s.ExcludeInterfaces))
	in.Pass(whyHBONE, TCP, toPort(hbonePort))
	in.Redirect(annotation.IncludeInboundPorts, inboundPort, s.inboundPorts(in)...)
	in.Pass(annotation.IncludeInboundPorts, TCP)
}

// inboundPorts lets the excluded ports pass, and returns the conditions for the captured ones.
func (s *Sidecar) inboundPorts(in Chain) []Condition {
	if !s.AllInbound {
		return []Condition{TCP, ToPorts(s.InboundPorts)}
	}
	in.Pass("the health and metrics ports of the proxy", TCP, toPort(proxyOwnPorts...))
	in.Pass(annotation.ExcludeInboundPorts, TCP, ToPorts(s.ExcludeInboundPorts))
	return []Condition{TCP}
}

func (s *Sidecar) transparent(set *Set, f Family) {
	const why = annotation.InterceptionMode
	in, out := set.Chain(MangleIn, f), set.Chain(MangleOut, f)
	asClient := Marked(TProxyMark, AllBits)
	arrival := uint32(TProxyMark)
	if set.Format >= Format2 {
		arrival |= ArrivalBit
		s.guestReplies(set, f)
	}

	in.Add(why, Action{Verb: SetConnMark, Value: TProxyMark, Mask: AllBits}, TCP, asClient)
	in.Pass(whyProxy, TCP, asClient)
	in.Pass(whyProxy, TCP, FromLo, fromPassthrough())
	in.Pass(whyOwnPod, TCP, FromLo, Not(Marked(selfCallMark, AllBits)))
	captured := s.inboundPorts(in)
	established := append(slices.Clone(captured), Established)
	fresh := append(slices.Clone(captured), Not(toLocalhost()))
	in.Add(why, Action{Verb: SetMark, Value: arrival}, established...)
	in.Pass(why, established...)
	in.Add(annotation.IncludeInboundPorts, Action{Verb: TProxy, Port: inboundPort, Value: arrival}, fresh...)
	// With no listener, nftables carries on to the next rule, which would reach the application.
	in.Add("the proxy is not listening", Action{Verb: Drop}, fresh...)
	in.Pass(annotation.IncludeInboundPorts, TCP)

	out.Pass(annotation.ExcludeInterfaces, LeavesBy(s.ExcludeInterfaces))
	out.Pass(whyProxy, TCP, OverLo, asClient)
	for _, byProxy := range s.owners() {
		out.Add(why, Action{Verb: SetMark, Value: selfCallMark}, TCP, OverLo, Not(toLocalhost()), byProxy)
	}
	out.Add(why, Action{Verb: RestoreMark}, TCP, ConnMarked(TProxyMark, AllBits))
}
