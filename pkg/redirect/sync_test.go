package redirect

import (
	"net/netip"
	"testing"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

func TestWhichQueriesAreStale(t *testing.T) {
	at := netip.MustParseAddrPort
	pod, server := at("10.2.0.9:40000"), at("10.96.0.10:53")
	direct := netfilter.Connection{From: pod, To: server, Lands: server}
	redirected := netfilter.Connection{From: pod, To: server, Lands: at("127.0.0.1:15053")}
	upstream := direct
	upstream.Zone = rules.UpstreamZone
	for name, c := range map[string]struct {
		query               netfilter.Connection
		withDNS, withoutDNS bool
	}{
		"direct":              {direct, true, false},
		"redirected":          {redirected, false, true},
		"the proxy's":         {upstream, false, false},
		"a guest's":           {netfilter.Connection{From: at("172.17.0.2:40000"), To: server, Lands: server}, false, false},
		"the pod's own NAT's": {netfilter.Connection{From: pod, To: server, Lands: at("127.0.0.11:5353")}, false, false},
	} {
		for dns, want := range map[bool]bool{true: c.withDNS, false: c.withoutDNS} {
			set := rules.Build(rules.Capture{Ambient: &rules.Ambient{DNS: dns}}, rules.IPv4Only, rules.Current)
			if got := isStale(c.query, set, []netip.Addr{pod.Addr()}); got != want {
				t.Errorf("%s, with DNS capture %t: stale is %t", name, dns, got)
			}
		}
	}
}

func TestWhichFamiliesAPodGets(t *testing.T) {
	ipv4, ipv6 := netip.MustParseAddr("10.2.0.9"), netip.MustParseAddr("fd00::9")
	with := func(addrs ...netip.Addr) routing.Network { return routing.Network{Addrs: addrs, IPv6: true} }
	sidecar, ambient := rules.Capture{Sidecar: &rules.Sidecar{}}, rules.Capture{Ambient: &rules.Ambient{IPv6: true}}
	for name, c := range map[string]struct {
		capture  rules.Capture
		network  routing.Network
		stack    rules.Stack
		keepIPv6 bool
	}{
		"ambient, before it has an IPv6 address": {ambient, with(ipv4), rules.DualStack, false},
		"ambient, with IPv6 switched off":        {ambient, routing.Network{Addrs: []netip.Addr{ipv4}}, rules.IPv4Only, true},
		"a sidecar that listens in one family":   {sidecar, with(ipv4, ipv6), rules.IPv4Only, false},
		"a sidecar in an IPv6 pod":               {sidecar, with(ipv6), rules.DualStack, false},
		"a sidecar that has lost its address":    {sidecar, with(), rules.IPv4Only, true},
	} {
		if got := targetOf(c.capture, c.network); got.Stack != c.stack || got.KeepIPv6 != c.keepIPv6 {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestLostRoutingOutweighsOldRules(t *testing.T) {
	for _, c := range [][3]rules.Drift{
		{rules.InPlace, rules.Outdated, rules.Outdated}, {rules.Outdated, rules.InPlace, rules.Outdated},
		{rules.Outdated, rules.Routes, rules.Routes},
		{rules.Missing, rules.Routes, rules.Missing}, {rules.Changed, rules.Outdated, rules.Changed},
	} {
		if got := combine(c[0], c[1]); got != c[2] {
			t.Errorf("rules %q and routing %q give %q, want %q", c[0], c[1], got, c[2])
		}
	}
}
