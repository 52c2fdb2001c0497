package integration

import (
	"fmt"
	"net/netip"
	"testing"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// A guest is a container or a virtual machine behind a bridge in a pod.
type guest struct {
	ns    *netns.NS
	addrs map[int]netip.Addr
}

// addGuest masquerades what the guest sends, as Docker and KubeVirt do. Each needs a number of its own.
func (s *subject) addGuest(bridge string, number int) guest {
	t, g := s.t, guest{NewNS(s.t), map[int]netip.Addr{}}
	for _, ns := range []*netns.NS{s.NS, g.ns} {
		Sysctl(t, ns, "ipv6/conf/default/accept_dad", "0")
	}
	Sysctl(t, s.NS, "ipv4/ip_forward", "1")
	Sysctl(t, s.NS, "ipv6/conf/all/forwarding", "1")
	ip(t, s.NS, "link add name "+bridge+" up type bridge mcast_snooping 0",
		fmt.Sprintf("link add tap%d up master %s type veth peer name eth0 netns %s", number, bridge, PathOf(t, g.ns)))
	ip(t, g.ns, "link set eth0 up")
	for family, network := range map[int]string{4: "172.17.%d.0/24", 6: "fd00:17:%d::/64"} {
		prefix := netip.MustParsePrefix(fmt.Sprintf(network, number))
		gateway := prefix.Addr().Next()
		g.addrs[family] = gateway.Next()
		ip(t, s.NS, fmt.Sprintf("addr add %s/%d dev %s", gateway, prefix.Bits(), bridge))
		ip(t, g.ns, fmt.Sprintf("addr add %s/%d dev eth0", g.addrs[family], prefix.Bits()),
			"route add default via "+gateway.String())
	}
	s.nft("table inet guests { chain post { type nat hook postrouting priority srcnat; " +
		"iifname " + bridge + " oifname eth0 masquerade; }; }")
	s.eachFamily(func(probe *Probe, _ int) {
		Eventually(t, soon, func() error { return contains(g.where(probe, "app udp service:80"), "direct") })
	})
	return g
}

func (g guest) where(probe *Probe, text string) string {
	flow := probe.Flow(text)
	flow.From = g.ns
	return probe.Send(flow)
}

func (s *subject) expectFromGuest(g guest, want verdicts) {
	s.t.Helper()
	s.eachFamily(func(probe *Probe, family int) {
		s.t.Helper()
		for flow, verdict := range want {
			s.expectVerdict(family, fmt.Sprint("from ", g.addrs[family], ", ", flow), g.where(probe, flow), verdict)
		}
	})
}

func (s *subject) reroute(names ...string) {
	list := interfaceList(s.t, names...)
	s.edit(func(a *rules.Ambient) { a.VirtualInterfaces = list },
		func(s *rules.Sidecar) { s.VirtualInterfaces = list })
}

func TestNestedContainersAreCapturedAndGetDNSAnswers(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		docker, compose := s.addGuest("docker0", 1), s.addGuest("br-5f2a", 2)
		s.reroute("docker0", "br+")
		s.apply(rules.Missing)
		for _, g := range []guest{docker, compose} {
			s.expectFromGuest(g, verdicts{
				"app tcp service:80": "15001", "app udp service:53": "direct", "app udp pod:53": "direct",
			})
		}
		s.expectCaptured()

		s.remove()
		s.expectFromGuest(docker, verdicts{"app tcp service:80": "direct", "app udp service:53": "direct"})
	})
}

func TestAWildcardCoversNoOtherInterface(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.edit(func(a *rules.Ambient) { a.BypassInbound = true }, func(s *rules.Sidecar) { s.AllInbound = false })
		s.reroute("docker0", "br+")
		s.apply(rules.Missing)
		for i, bridge := range []string{"virbr0", "docker01", "b0"} {
			s.expectFromGuest(s.addGuest(bridge, i), verdicts{"app tcp service:80": "direct"})
		}
	}, "ambient", "sidecar")
}

// addVirtualMachine translates the pod's port 8000 to a guest's, as KubeVirt's masquerade binding does.
func (s *subject) addVirtualMachine() guest {
	vm := s.addGuest("k6t-eth0", 1)
	Sysctl(s.t, s.NS, "ipv4/conf/k6t-eth0/route_localnet", "1")
	s.nft(fmt.Sprintf(`table inet kubevirt {
		chain to-guest { tcp dport 8000 dnat ip to %s; tcp dport 8000 dnat ip6 to %s; }
		chain pre { type nat hook prerouting priority -100; iifname eth0 jump to-guest; }
		chain out { type nat hook output priority -100; fib daddr type local jump to-guest; }
		chain post {
			type nat hook postrouting priority 100
			oifname k6t-eth0 ip saddr 127.0.0.6 masquerade
			oifname k6t-eth0 ip6 saddr ::6 masquerade
		}
	}`, vm.addrs[4], vm.addrs[6]))
	return vm
}

func TestAVirtualMachineAnswersTheProxy(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		vm := s.addVirtualMachine()
		expectAnswer := func(who string) {
			t.Helper()
			s.eachFamily(func(probe *Probe, family int) {
				t.Helper()
				probe.Listen(vm.ns, netip.AddrPortFrom(vm.addrs[family], 8000), "guest")
				s.expectVerdict(family, who, probe.Where(who+" tcp pod:8000"), "guest")
			})
		}
		proxy := "as-client"
		if s.mode == "sidecar" {
			proxy = "passthrough"
		}
		s.apply(rules.Missing)
		expectAnswer(proxy)

		s.reroute("k6t-eth0")
		s.apply(rules.Changed)
		Sysctl(t, s.NS, "ipv4/conf/all/src_valid_mark", "1")
		expectAnswer(proxy)
		s.expectFromGuest(vm, verdicts{"app tcp service:80": "15001"})
		s.expectCaptured()

		s.remove()
		expectAnswer("remote")
	})
}

func TestADNSServerBehindThePodsOwnNATAnswers(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		for _, ports := range [][2]int{{53, 80}, {80, 53}} {
			s.nft(fmt.Sprintf("table inet own { chain in%d { type nat hook prerouting priority -100; "+
				"udp dport %[1]d redirect to %d; }; }", ports[0], ports[1]))
			s.expect(verdicts{fmt.Sprint("remote udp pod:", ports[0]): "direct"})
		}
	})
}
