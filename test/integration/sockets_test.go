package integration

import (
	"syscall"
	"testing"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func (s *subject) captureDNS(on bool) {
	s.edit(func(a *rules.Ambient) { a.DNS = on }, func(s *rules.Sidecar) { s.DNS = on })
}

// trackConnections turns conntrack on in the pod, as any firewall or NAT rule of its own does.
func (s *subject) trackConnections() {
	s.nft("table inet own { chain out { type nat hook output priority -100; udp dport 9 redirect; }; }")
}

func TestADNSSocketInUseFollowsTheRules(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.trackConnections()
		s.eachFamily(func(probe *Probe, family int) {
			client := probe.Dial(probe.Flow("app udp service:53"))
			s.expectVerdict(family, "before joining", client.Query(), "direct")
			s.apply(rules.Missing)
			s.expectVerdict(family, "after joining", client.Query(), "15053")
			s.captureDNS(false)
			s.apply(rules.Changed)
			s.expectVerdict(family, "with DNS capture off", client.Query(), "direct")
			s.captureDNS(true)
			s.apply(rules.Changed)
			s.expectVerdict(family, "with DNS capture on again", client.Query(), "15053")
			s.remove()
			s.expectVerdict(family, "after leaving", client.Query(), "direct")
		})
	})
}

func TestOtherConntrackEntriesSurviveAChangeOfRules(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.captureDNS(false)
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			// Only their entries remember these translations, once the rules that made them have gone.
			s.nft("table inet own { chain out { type nat hook output priority -100; udp dport 5353 redirect to 53; }; }")
			flow := probe.Flow("app udp service:5353")
			translated := probe.Dial(flow)
			s.expectVerdict(family, "the pod's own translation", translated.Query(), "direct")
			s.nft("flush table inet own")
			connection := probe.Dial(probe.Flow("app tcp service:80"))

			excluded := []rules.PortRange{{First: 80, Last: uint16(80 + family)}}
			s.edit(func(a *rules.Ambient) { a.ExcludeOutboundPorts = excluded },
				func(s *rules.Sidecar) { s.ExcludeOutboundPorts = excluded })
			s.apply(rules.Changed)
			s.expectVerdict(family, "the pod's own translation, afterwards", translated.Query(), "direct")
			s.expectVerdict(family, "a captured connection", connection.Fate(), "carries on")
			s.expectVerdict(family, "a new connection", probe.Where("app tcp service:80"), "direct")

			s.edit(func(a *rules.Ambient) { a.ExcludeOutboundPorts = nil },
				func(s *rules.Sidecar) { s.ExcludeOutboundPorts = nil })
			s.apply(rules.Changed)
		})
	}, "ambient", "sidecar")
}

func TestQueriesOfTheApplicationAndTheProxyDoNotCollide(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			// A child that another test forks would keep a closed socket, and so its port, until its exec.
			syscall.ForkLock.RLock()
			defer syscall.ForkLock.RUnlock()
			want := map[string]string{"app": "15053", "proxy": "direct"}
			for port, order := range map[uint16][]string{40001: {"app", "proxy", "app"}, 40002: {"proxy", "app", "proxy"}} {
				for _, who := range order {
					flow := probe.Flow(who + " udp service:53")
					flow.Source, flow.SourcePort = s.Address("pod", family), port
					s.expectVerdict(family, "the query of the "+who, probe.Send(flow), want[who])
				}
			}
		})
	})
}
