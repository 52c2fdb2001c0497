package integration

import (
	"errors"
	"fmt"
	"testing"

	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func TestIPv6ThatASidecarCannotTakeIsReset(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.edit(nil, func(c *rules.Sidecar) {
			c.DualStack = false
			c.ExcludeOutboundPorts = []rules.PortRange{{First: 3306, Last: 3306}}
			c.ExcludeInboundPorts = []rules.PortRange{{First: 9090, Last: 9090}}
		})
		s.capture = redirect.ForNewSandbox(s.NS, s.capture, s.IPs, false)
		s.apply(rules.Missing)
		captures, err := s.kernel.Captures(t.Context(), s.capture)
		Must(t, errors.Join(err, Expect(captures, "the pod does not count as captured")))
		s.eachFamily(func(probe *Probe, family int) {
			if family == 4 {
				s.expectVerdict(family, "an outbound connection", probe.Where("app tcp service:80"), "15001")
				return
			}
			for _, text := range []string{"app tcp service:80", "remote tcp pod:80"} {
				flow := probe.Flow(text)
				Must(t, Expect(probe.IsRefused(flow), "%s is not reset", text))
				traced := s.capture.Trace(s.IPs, s.connectionOf(flow, ""))
				Must(t, Expect(traced.Port == rules.ResetPort, "%s is traced as %+v", text, traced))
			}
			for _, flow := range []string{
				"app tcp localhost:80", "app tcp pod:80", "proxy tcp service:80", "app tcp service:3306",
				"app udp service:53", "remote tcp pod:9090", "remote tcp pod:15021",
			} {
				s.expectVerdict(family, flow, probe.Where(flow), "direct")
			}
		})
	}, "sidecar", "tproxy")
}

func landsInIPv6(p *Pod, want string) error {
	probe := p.Probe(6, Envoy)
	defer probe.Close()
	flow := probe.Flow("app tcp service:80")
	got := "reset"
	if want != "reset" || !probe.IsRefused(flow) {
		got = probe.Send(flow)
	}
	return Expect(got == want, "%s: a connection over IPv6 lands on %q, want %q", p, got, want)
}

func TestASandboxKeepsWhatItsAddressesDecidedAtAdd(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		sidecar := func(families ...int) *Pod {
			spec := Spec{Sidecar: true, Families: families, Annotations: Object{traffic + "excludeInterfaces": "net1"}}
			return n.NewPod(n.Namespace(false), spec)
		}
		// Multus attaches another network, and then runs the plugin with no previous result.
		underMultus := func() *Pod {
			p := sidecar(6)
			ip(t, p.NS, "link add net1 up type veth peer name far", "addr add 172.30.0.2/24 dev net1")
			ips := p.IPs
			p.IPs = nil
			p.Add().IPs = ips
			Must(t, landsInIPv6(p, "15001"))
			return p.Run()
		}
		agent := n.UseBuild(Released(t, "8687576")).StartAgent(backend, sidecarOnly)
		older := sidecar(4, 6).Add().Run()
		agent.Stop()

		agent = n.UseBuild(Current()).StartAgent(backend, sidecarOnly)
		want := map[*Pod]string{older: "direct", sidecar(4, 6).Add().Run(): "reset", underMultus(): "15001"}
		agent.Stop()
		alone := sidecar(4, 6).Add().Run()
		Must(t, landsInIPv6(alone, "reset"))
		want[alone], want[underMultus()] = "reset", "15001"

		n.StartAgent(backend, sidecarOnly)
		settled(t, n, len(want))
		Eventually(t, soon, hasEvent(older, "PartlyCaptured", "ISTIO_DUAL_STACK=true"))
		for pod, verdict := range want {
			events := fmt.Sprint(pod.Events())
			Must(t, errors.Join(landsInIPv6(pod, verdict), Expect(pod == older || events == "[]", "%s has %s", pod, events)))
		}
	})
}

// A CNI may list IPv4 first there, and a reset would cut the pod off from every Service.
func TestNoSidecarIsResetInAClusterWhosePrimaryFamilyIsIPv6(t *testing.T) {
	n := newNode(t)
	pod := n.NewPod(n.Namespace(false), Spec{Sidecar: true, Families: dualStack})
	planned := rules.Capture{Sidecar: &rules.Sidecar{AllInbound: true}}
	for _, ipv6Primary := range []bool{false, true} {
		resets := redirect.ForNewSandbox(pod.NS, planned, pod.IPs, ipv6Primary).ResetsIPv6()
		Must(t, Expect(resets != ipv6Primary, "with IPv6 primary: %v, it resets: %v", ipv6Primary, resets))
	}
}

func TestADualStackSidecarThatIsRepairedHasItsIPv6Reset(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly)
	pod := n.NewPod(n.Namespace(false), Spec{Sidecar: true, Families: dualStack}).Run()
	Eventually(t, afterSweep, hasEvent(pod, "Repaired"))
	probe := pod.Probe(6, Envoy)
	defer probe.Close()
	Must(t, Expect(probe.Where("app tcp service:80") != "direct", "its IPv6 goes past the proxy"))
}
