// Package redirect puts a pod's capture rules into the kernel, and tells whether they are there.
//
// A Capture becomes one small rule model (model.go, built by sidecar.go, ambient.go and host.go).
// The nftables and iptables back ends render that model, and Trace walks it.
//
// Each rule carries a digest of itself as its comment, and that is what Check reads back. Somebody
// who rewrites a rule and copies its comment goes unnoticed; they already have NET_ADMIN in the pod.
package redirect

import (
	"net/netip"
	"slices"
)

func probeOf(p ProbeSource, f family) netip.Addr {
	if f == ipv6 {
		return p.IPv6
	}
	return p.IPv4
}

// wantsIPv6 says whether to write IPv6 rules. IPv4 rules are always written, and IPv6 rules as soon
// as the proxy listens for them, so that a link-local or later address is no way around the proxy.
func wantsIPv6Capture(c Capture, n network) bool {
	switch {
	case c.Ambient != nil:
		return c.Ambient.IPv6 && n.ipv6
	case c.Sidecar != nil:
		onlyIPv6 := len(n.addrs) > 0 && !slices.ContainsFunc(n.addrs, netip.Addr.Is4)
		return onlyIPv6 || c.Sidecar.DualStack && n.ipv6
	}
	return false
}

func rulesCapture(c Capture, n network) *ruleset {
	rs := &ruleset{}
	for _, f := range familiesWith(wantsIPv6Capture(c, n)) {
		switch {
		case c.Sidecar != nil:
			buildSidecar(c.Sidecar, rs, f)
		case c.Ambient != nil:
			buildAmbient(c.Ambient, rs, f)
		}
	}
	return rs
}
