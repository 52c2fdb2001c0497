package rules

import "istio-cni/pkg/annotation"

const (
	// ztunnelMark is on every socket that ztunnel opens in the pod.
	ztunnelMark = 0x539
	// ReplyMark routes the application's replies back to ztunnel, which connects from the client's address.
	ReplyMark = 0x111
	// ambientGuestMark is on a connection of ztunnel's to the pod that has not come back in over lo.
	ambientGuestMark = 0x112
	// AmbientMask covers those marks.
	AmbientMask = 0xfff
)

const (
	whyAmbient = "the pod is in the ambient mesh"
	whyProbe   = "a health probe from the node"
	whyReplies = "replies go back to ztunnel"
)

func byZtunnel() Negatable { return Marked(ztunnelMark, AmbientMask) }

func (a *Ambient) build(set *Set, f Family) {
	a.inbound(set.Chain(NATIn, f))
	a.outbound(set.Chain(NATOut, f))
	a.replies(set, f)
	if a.DNS {
		a.dnsZones(set, f)
	}
}

func (a *Ambient) inbound(in Chain) {
	if len(a.VirtualInterfaces) > 0 {
		// What a guest sends is the pod's outbound traffic.
		fromGuest := ArrivesOn(a.VirtualInterfaces)
		in.Pass(annotation.ExcludeOutboundPorts, TCP, fromGuest, ToPorts(a.ExcludeOutboundPorts))
		in.Pass(annotation.ExcludeOutboundIPRanges, fromGuest, ToRanges(a.ExcludeOutboundRanges))
		in.Redirect(annotation.VirtualInterfaces, outboundPort, TCP, fromGuest)
	}
	if a.BypassInbound {
		in.Pass(annotation.BypassInbound)
		return
	}
	in.Pass(whyProbe, TCP, fromAddr(a.Probe.Of(in.family)))
	in.Pass(whyHBONE, TCP, toPort(hbonePort))
	in.Pass(annotation.ExcludeInterfaces, ArrivesOn(a.ExcludeInterfaces))
	in.Pass(annotation.ExcludeInboundPorts, TCP, ToPorts(a.ExcludeInboundPorts))
	in.Redirect(whyAmbient, inboundPort, TCP, Not(toLocalhost()), Not(byZtunnel()))
}

func (a *Ambient) outbound(out Chain) {
	excludedPorts := ToPorts(a.ExcludeOutboundPorts)
	out.Pass(whyProbe, TCP, toAddr(a.Probe.Of(out.family)))
	out.Pass(whyProxy, byZtunnel())
	out.Pass(annotation.ExcludeInterfaces, LeavesBy(a.ExcludeInterfaces))
	out.Pass(annotation.ExcludeOutboundPorts, TCP, excludedPorts)
	out.Pass(annotation.ExcludeOutboundPorts, UDP, excludedPorts)
	if a.DNS {
		out.Redirect(annotation.DNSCapture, DNSProxyPort, UDP, toPort(53), Not(OverLo))
		out.Redirect(annotation.DNSCapture, DNSProxyPort, TCP, toPort(53), Not(toLocalhost()))
	}
	out.Pass(whyReplies, TCP, Marked(ReplyMark, AmbientMask))
	out.Pass(whyOwnPod, OverLo)
	out.Pass(annotation.ExcludeOutboundIPRanges, ToRanges(a.ExcludeOutboundRanges))
	out.Redirect(whyAmbient, outboundPort, TCP, Not(toLocalhost()))
	out.Pass(annotation.DNSCapture, UDP, toPort(53))
}

func (a *Ambient) replies(set *Set, f Family) {
	in, out := set.Chain(MangleIn, f), set.Chain(MangleOut, f)
	opened := []Condition{byZtunnel()}
	if set.Format >= Format3 {
		// The kernel routes each packet of a marked connection twice, and those that ztunnel accepts need no mark.
		opened = append(opened, fromClient)
	}
	in.Add(whyReplies, Action{Verb: SetConnMark, Value: ReplyMark, Mask: AmbientMask}, opened...)
	out.Add(whyReplies, Action{Verb: RestoreMark}, ConnMarked(ReplyMark, AmbientMask))
	if set.Format >= Format2 {
		a.guestReplies(set, f)
	}
}
