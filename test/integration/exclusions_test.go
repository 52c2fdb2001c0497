package integration

import (
	"errors"
	"net/netip"
	"testing"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func (s *subject) exclude(change func(*rules.Ambient)) {
	s.t.Helper()
	s.edit(change, nil)
	s.apply(rules.Changed)
}

func onePort(port uint16) []rules.PortRange {
	return []rules.PortRange{{First: port, Last: port}}
}

func TestEachAmbientExclusionOpensJustWhatItNames(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		defer s.AddNet1()()
		vm := s.addGuest("virbr0", 1)
		s.reroute("virbr0")
		s.apply(rules.Missing)
		whole := s.capture
		want := verdicts{
			"app tcp service:3306": "15001", "app tcp service:9090": "15001", "app tcp external:80": "15001",
			"app tcp net1-peer:80": "15001", "app udp external:53": "15053",
			"remote tcp pod:9090": "15006", "remote tcp pod:3306": "15006", "remote tcp net1:80": "15006",
		}
		expectOpen := func(flows ...string) {
			t.Helper()
			for _, flow := range flows {
				want[flow] = "direct"
			}
			s.expect(want)
			s.expectCaptured()
		}
		expectOpen()

		s.exclude(func(a *rules.Ambient) { a.ExcludeOutboundPorts = onePort(3306) })
		expectOpen("app tcp service:3306")
		s.exclude(func(a *rules.Ambient) { a.ExcludeInboundPorts = onePort(9090) })
		expectOpen("remote tcp pod:9090")
		s.exclude(func(a *rules.Ambient) {
			a.ExcludeOutboundRanges = []netip.Prefix{
				netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32"),
			}
		})
		expectOpen("app tcp external:80")
		s.exclude(func(a *rules.Ambient) { a.ExcludeInterfaces = interfaceList(t, "net+") })
		expectOpen("app tcp net1-peer:80", "remote tcp net1:80")
		s.expectFromGuest(vm, verdicts{
			"app tcp service:3306": "direct", "app tcp external:80": "direct", "app tcp service:80": "15001",
		})

		s.capture = whole
		s.apply(rules.Changed)
		s.expect(verdicts{"app tcp service:3306": "15001", "remote tcp pod:9090": "15006"})
	}, "ambient")
}

func TestExcludingPort53ReachesADNSSocketInUse(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			client := probe.Dial(probe.Flow("app udp service:53"))
			s.expectVerdict(family, "at first", client.Query(), "15053")
			s.exclude(func(a *rules.Ambient) { a.ExcludeOutboundPorts = onePort(53) })
			s.expectVerdict(family, "with the port excluded", client.Query(), "direct")
			s.exclude(func(a *rules.Ambient) { a.ExcludeOutboundPorts = nil })
			s.expectVerdict(family, "with the exclusion gone", client.Query(), "15053")
		})
	}, "ambient")
}

func TestAnAnnotationExcludesOnlyWithTheOperatorsConsent(t *testing.T) {
	const key, flow = traffic + "excludeOutboundPorts", "app tcp service:3306"
	n := newNode(t)
	agent, _, pod := meshNode(n)
	lands := func(want string) func() error {
		return func() error {
			probe := pod.Probe(4, Ztunnel)
			defer probe.Close()
			return errors.Join(contains(probe.Where(flow), want), contains(probe.Where("app tcp service:80"), "15001"))
		}
	}
	pod.Patch("annotations", Object{key: "3306"})
	Eventually(t, soon, hasEvent(pod, key, "AMBIENT_POD_EXCLUSIONS"))
	Must(t, lands("15001")())

	agent.Stop()
	n.StartAgent(Env{"AMBIENT_POD_EXCLUSIONS": "true"})
	Eventually(t, soon, lands("direct"))
	for _, command := range [][]string{{"status"}, {"explain", pod.String()}, {"report"}} {
		Eventually(t, soon, func() error { return contains(n.Operator(command...).Stdout, "3306") })
	}

	pod.Patch("annotations", Object{key: "3306,mysql"})
	Eventually(t, soon, lands("15001"))
	Eventually(t, soon, hasEvent(pod, key, "mysql"))
}
