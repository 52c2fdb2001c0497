package redirect

import (
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// targetOf returns the rules that a pod with these addresses should have.
func targetOf(c rules.Capture, n routing.Network) netfilter.Target {
	t := netfilter.Target{Capture: c, Stack: rules.StackOf(c, n.Addrs)}
	if !n.IPv6 {
		t.Stack = rules.IPv4Only
	}
	mayHaveBeenIPv6Only := c.Sidecar != nil && len(n.Addrs) == 0
	t.KeepIPv6 = t.Stack == rules.IPv4Only && (!n.IPv6 || mayHaveBeenIPv6Only)
	return t
}

// routingFor returns the routing that a target's rules need.
func routingFor(t netfilter.Target, layout routing.Layout) routing.Want {
	alias := t.Capture.Sidecar != nil && proxiedStack(t) == rules.DualStack
	want := routing.Want{Policy: rules.PolicyOf(t.Capture), Alias: alias, Stack: proxiedStack(t), Layout: layout}
	// Istio would never remove a probe route, so a pod that is handed back has none.
	if ambient := t.Capture.Ambient; ambient != nil && layout == routing.Ours {
		want.Probe.IPv4 = ambient.Probe.IPv4
		if t.Stack == rules.DualStack {
			want.Probe.IPv6 = ambient.Probe.IPv6
		}
	}
	return want
}

// proxiedStack returns the families whose traffic goes to the proxy.
func proxiedStack(t netfilter.Target) rules.Stack {
	if t.Capture.ResetsIPv6() {
		return rules.IPv4Only
	}
	return t.Stack
}
