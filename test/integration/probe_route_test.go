package integration

import (
	"fmt"
	"strings"
	"testing"

	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func TestProbesReachAnAmbientPodWithAnotherDefaultRoute(t *testing.T) {
	tunnels := map[string]func(*subject){
		"default route": func(s *subject) { s.ip("route del default", "route add default dev vpn0") },
		"halves": func(s *subject) {
			ip(s.t, s.NS, "route add 0.0.0.0/1 dev vpn0", "route add 128.0.0.0/1 dev vpn0",
				"route add ::/1 dev vpn0", "route add 8000::/1 dev vpn0")
		},
		"two next hops": func(s *subject) {
			ip(s.t, s.NS, "route replace default nexthop dev eth0 nexthop dev vpn0 weight 256",
				"route replace 192.0.2.0/24 dev vpn0", "route replace ::/0 dev vpn0")
		},
		"a rule that refuses the rest": func(s *subject) {
			s.ip("route add {external} dev vpn0", "rule add prohibit", "rule add lookup main suppress_prefixlength 0")
		},
		"policy rule": func(s *subject) {
			s.ip("route add default dev vpn0 table 51820", "rule add not fwmark 51820 lookup 51820")
		},
	}
	subtests(t, tunnels, func(t *testing.T, n *Node, tunnel func(*subject)) {
		host := hostprobe.Host{NS: n.NS, Backend: rules.Nftables, Probe: rules.DefaultProbeSource(), IPv6: true}
		defer host.Close()
		for _, isLate := range []bool{false, true} {
			s := newSubject(t, n, rules.Nftables, "ambient")
			s.kernel.Host = n.NS
			expectProbeRoute := func(want bool) {
				t.Helper()
				for _, family := range dualStack {
					flag := fmt.Sprint("-", family)
					state := Run(t, s.NS, "", "ip", flag, "rule") + Run(t, s.NS, "", "ip", flag, "route", "show", "table", "all")
					Must(t, Expect(strings.Contains(state, " 1593") == want, "the pod has\n%s", state))
				}
			}
			drift := rules.Missing
			if isLate {
				s.apply(drift)
				expectProbeRoute(false)
				drift = rules.Outdated
			}
			ip(t, s.NS, "link add vpn0 up type veth peer name far", "link set far up", "addr add 10.99.0.1/24 dev vpn0")
			Sysctl(t, s.NS, "ipv4/conf/all/rp_filter", "1")
			tunnel(s)
			s.apply(drift)
			Must(t, host.Set(t.Context(), s.UID, s.IPs))
			_, err := host.Apply(t.Context())
			Must(t, err)
			s.expect(verdicts{"kubelet tcp pod:80": "direct from-probe-address"})
			for _, family := range dualStack {
				Must(t, contains(Run(t, s.NS, "", "ip", "route", "get", s.Address("external", family).String()), "vpn0"))
			}
			expectProbeRoute(true)
			if isLate {
				s.remove()
			} else {
				Must(t, s.kernel.HandBack(t.Context(), inBothFamilies(rules.IptablesNft), s.capture))
			}
			expectProbeRoute(false)
		}
	})
}
