package integration

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func (s *subject) excludePorts(outbound, inbound []rules.PortRange) {
	s.edit(func(a *rules.Ambient) { a.ExcludeOutboundPorts, a.ExcludeInboundPorts = outbound, inbound },
		func(s *rules.Sidecar) { s.ExcludeOutboundPorts, s.ExcludeInboundPorts = outbound, inbound })
}

// dial makes each connection twice, since it matters which end sends first afterwards.
func dial(probe *Probe, when string, flows ...string) map[string]*Client {
	all := map[string]*Client{}
	for _, flow := range flows {
		all[fmt.Sprint(flow, " ", when)] = probe.Dial(probe.Flow(flow))
		all[fmt.Sprint(flow, " ", when, ", from its server")] = probe.Dial(probe.Flow(flow)).FromServer()
	}
	return all
}

func (s *subject) expectFates(family int, want string, groups ...map[string]*Client) {
	s.t.Helper()
	for _, group := range groups {
		for name, connection := range group {
			s.expectVerdict(family, name, connection.Fate(), want)
		}
	}
}

var (
	meantForTheProxy = []string{"app tcp service:80", "remote tcp pod:80"}
	rightlyDirect    = []string{"proxy tcp service:80", "app tcp service:3306", "remote tcp pod:9090", "app tcp pod:80"}
)

func TestConnectionsFromAGapEndAndAllOthersCarryOn(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.excludePorts(onePort(3306), onePort(9090))
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			for _, tracked := range []bool{false, true} {
				before := dial(probe, "before the gap", append(rightlyDirect, meantForTheProxy...)...)
				if s.mode != "sidecar" {
					before["the proxy's call from a client's address"] = probe.Dial(probe.Flow("as-client tcp pod:80"))
				}
				flush(t, s.NS)
				if tracked {
					s.trackConnections()
				}
				when := fmt.Sprint("in the gap, tracked: ", tracked)
				escaped, direct := dial(probe, when, meantForTheProxy...), dial(probe, when, rightlyDirect...)
				s.apply(rules.Missing)
				s.expectFates(family, "reset", escaped)
				s.expectFates(family, "carries on", before, direct)
			}
		})
	})
}

func TestALateCaptureEndsTheConnectionsThatItWouldHaveTaken(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		s.excludePorts(onePort(3306), onePort(9090))
		s.eachFamily(func(probe *Probe, family int) {
			escaped, direct := dial(probe, "early", meantForTheProxy...), dial(probe, "early", rightlyDirect...)
			s.apply(rules.Missing)
			s.expectFates(family, "reset", escaped)
			s.expectFates(family, "carries on", direct)
			s.remove()
		})
	})
}

func TestConnectionsFromAPartialFlushEndAlsoAfterARestart(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			for _, restart := range []bool{false, true} {
				if s.kernel.Backend == rules.Nftables {
					s.nft("flush chain inet istio-cni nat-output")
				} else {
					s.iptables("-t nat -F OUTPUT")
				}
				escaped := dial(probe, "in the gap", "app tcp service:80")
				if restart {
					s.kernel.Close()
				}
				s.apply(rules.Changed)
				s.expectFates(family, "reset", escaped)
			}
		})
	})
}

func TestAGuestsConnectionFromAGapEnds(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		g := s.addGuest("docker0", 1)
		s.reroute("docker0")
		s.eachFamily(func(probe *Probe, family int) {
			flow := probe.Flow("app tcp service:80")
			flow.From = g.ns
			escaped := probe.Dial(flow)
			s.apply(rules.Missing)
			s.expectVerdict(family, "the guest's connection", escaped.Fate(), "reset")
			s.remove()
		})
	}, "ambient", "sidecar")
}

func TestANewPlanOrBackEndEndsNoConnection(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		s.excludePorts(onePort(3306), onePort(9090))
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			for _, restart := range []bool{false, true} {
				open := dial(probe, "under the old plan", append(rightlyDirect, meantForTheProxy...)...)
				s.excludePorts(nil, nil)
				if restart {
					s.kernel.Close()
				}
				s.apply(rules.Changed)
				home := s.kernel.Backend
				for _, backend := range []rules.Backend{rules.Nftables, rules.IptablesNft, home} {
					s.kernel.Backend = backend
					_, err := s.kernel.Apply(s.t.Context(), s.capture)
					Must(s.t, err)
				}
				s.expectFates(family, "carries on", open)
				s.excludePorts(onePort(3306), onePort(9090))
				s.apply(rules.Changed)
			}
		})
	})
}

// An application that only listens, as to a watch or a subscription, would otherwise wait for ever.
func TestAnApplicationHearsThatItsConnectionFromAGapHasEnded(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.eachFamily(func(probe *Probe, family int) {
			escaped := probe.Dial(probe.Flow("app tcp service:80"))
			s.apply(rules.Missing)
			s.expectVerdict(family, "the server's next message", escaped.FromServer().Fate(), "reset")
			Must(t, Expect(escaped.Hears(), "IPv%d: only the server knows that the connection has ended", family))
			s.remove()
		})
	})
}

func TestALateCaptureSparesConnectionsWithinThePod(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		s.eachFamily(func(probe *Probe, family int) {
			within := dial(probe, "early", "app tcp localhost:80", "app tcp pod:53", "proxy tcp localhost:80")
			s.apply(rules.Missing)
			s.expectFates(family, "carries on", within)
			s.remove()
		})
	})
}

func TestInboundConnectionsFromAFlushOfTPROXYEndAfterARestart(t *testing.T) {
	eachSubject(t, func(_ *testing.T, s *subject) {
		// This gives the NAT chain for incoming packets a redirect, which says nothing about inbound capture.
		s.reroute("docker0")
		s.apply(rules.Missing)
		s.eachFamily(func(probe *Probe, family int) {
			s.kernel.Close()
			if s.kernel.Backend == rules.Nftables {
				s.nft("flush chain inet istio-cni mangle-prerouting")
			} else {
				s.iptables("-t mangle -F")
			}
			escaped := dial(probe, "in the gap", "remote tcp pod:80")
			s.apply(rules.Changed)
			s.expectFates(family, "reset", escaped)
		})
	}, "tproxy")
}

func TestConnectionsEndThatAFamilyWithNoRulesLetPass(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		expectEnd := func() {
			t.Helper()
			probe := s.Probe(6, Ztunnel)
			defer probe.Close()
			escaped := dial(probe, "in the gap", meantForTheProxy...)
			s.apply(rules.Changed)
			s.expectFates(6, "reset", escaped)
		}
		s.trackConnections()
		Sysctl(t, s.NS, "ipv6/conf/all/disable_ipv6", "1")
		s.apply(rules.Missing)
		Sysctl(t, s.NS, "ipv6/conf/all/disable_ipv6", "0")
		ip(t, s.NS, fmt.Sprint("addr add ", s.Address("pod", 6), " dev eth0 nodad"), "route add ::/0 dev eth0")
		expectEnd()
		if s.kernel.Backend == rules.Nftables {
			return
		}

		s.kernel.Close()
		program := map[rules.Backend]string{rules.IptablesNft: "ip6tables-nft", rules.IptablesLegacy: "ip6tables-legacy"}
		Run(t, s.NS, "*raw\nCOMMIT\n*mangle\nCOMMIT\n*nat\nCOMMIT\n", program[s.kernel.Backend]+"-restore", "--wait")
		s.kernel.Recall(s.capture)
		expectEnd()
	}, "ambient")
}

func TestAConnectionEndsThatOneRuleDeletedUnderNoAgentLetPass(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	agent.Kill()
	const chain = "inet istio-cni nat-output"
	listed := Run(t, pod.NS, "list chain "+chain, "nft", "--handle", "-f", "-")
	for _, rule := range regexp.MustCompile(`redirect to :15001 .* (handle \d+)`).FindAllStringSubmatch(listed, -1) {
		Run(t, pod.NS, "delete rule "+chain+" "+rule[1], "nft", "-f", "-")
	}
	probe := pod.Probe(4, Ztunnel)
	defer probe.Close()
	Must(t, Expect(probe.Where("app tcp service:80") == "direct", "the rule is still there:\n%s", listed))
	escaped := probe.Dial(probe.Flow("app tcp service:80"))

	n.StartAgent()
	Eventually(t, soon, func() error {
		return errors.Join(pod.ServedBy(z), contains(strings.Join(pod.Events(), " "), "Healed"))
	})
	fate := escaped.Fate()
	Must(t, Expect(fate == "reset", "the connection from the gap %s", fate))
}

// A socket that is bound is about to listen or connect. Taken for a connection, it would be aborted once it had.
func TestASocketThatIsOnlyBoundIsNoConnection(t *testing.T) {
	ns := NewNS(t)
	var listed []nlsock.TCPSocket
	list := func() error { return nlsock.ListTCP(func(s nlsock.TCPSocket) { listed = append(listed, s) }) }
	Must(t, ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		return errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Port: 80}), list(), unix.Listen(fd, 1), list(), unix.Close(fd))
	}))
	Must(t, Expect(len(listed) == 1 && listed[0].Listening, "before and after listen, the sockets are %+v", listed))
}
