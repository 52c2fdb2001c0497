package redirect

import "istio-cni/internal/pure/annotation"

const (
	// ztunnelMark is on every socket that ztunnel opens in the pod.
	ztunnelMark = 0x539
	// replyMark routes the application's replies back to ztunnel, which connects from the client's address.
	replyMark   = 0x111
	ambientMask = 0xfff
)

func buildAmbient(a *Ambient, rs *ruleset, f family) {
	const (
		whyAmbient = "the pod is in the ambient mesh"
		whyProbe   = "a health probe from the node"
		whyReplies = "replies go back to ztunnel"
	)
	byZtunnel, probe := marked(ztunnelMark, ambientMask), probeOf(a.Probe, f)

	in := chain{rs, natIn, f}
	in.redirect(annotation.VirtualInterfaces, outboundPort, tcp, arrivesOn(a.VirtualInterfaces))
	if a.BypassInbound {
		in.pass(annotation.BypassInbound)
	} else {
		in.pass(whyProbe, tcp, fromAddr(probe))
		in.pass(whyHBONE, tcp, toPort(hbonePort))
		in.redirect(whyAmbient, inboundPort, tcp, not(toLocalhost), not(byZtunnel))
	}

	out := chain{rs, natOut, f}
	out.pass(whyProbe, tcp, toAddr(probe))
	out.pass(whyProxy, byZtunnel)
	if a.DNS {
		out.redirect(annotation.DNSCapture, dnsProxyPort, udp, toPort(53), not(overLo))
		out.redirect(annotation.DNSCapture, dnsProxyPort, tcp, toPort(53), not(toLocalhost))
	}
	out.pass(whyReplies, tcp, marked(replyMark, ambientMask))
	out.pass(whyOwnPod, overLo)
	out.redirect(whyAmbient, outboundPort, tcp, not(toLocalhost))
	out.pass(annotation.DNSCapture, udp, toPort(53))

	rs.policy = ambientPolicy
	chain{rs, mangleIn, f}.add(whyReplies, action{verb: setConnMark, value: replyMark, mask: ambientMask}, byZtunnel)
	chain{rs, mangleOut, f}.add(whyReplies, action{verb: restoreMark}, connMarked(replyMark, ambientMask))

	if a.DNS {
		// ztunnel's queries get their own conntrack zone, so that they cannot collide with the application's.
		zone := action{verb: setZone, value: 1}
		chain{rs, rawOut, f}.add(annotation.DNSCapture, zone, udp, toPort(53), byZtunnel)
		chain{rs, rawIn, f}.add(annotation.DNSCapture, zone, udp, fromPort(53), not(byZtunnel))
	}
}
