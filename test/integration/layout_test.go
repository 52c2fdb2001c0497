package integration

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// releaseAsIstio removes what Istio's agent knows of in an ambient pod.
func (s *subject) releaseAsIstio() {
	for _, table := range []string{"raw", "mangle", "nat"} {
		for builtin, chain := range map[string]string{"PREROUTING": "ISTIO_PRERT", "OUTPUT": "ISTIO_OUTPUT"} {
			if table == "raw" && builtin == "PREROUTING" {
				// We have no such chain. Nor has Istio, in a pod without DNS capture.
				continue
			}
			s.iptables("-t " + table + " -D " + builtin + " -j " + chain)
			s.iptables("-t " + table + " -F " + chain)
			s.iptables("-t " + table + " -X " + chain)
		}
	}
	s.ip("rule del pref 32764", "route flush table 100")
}

// waysBack holds each way from one of our back ends to a flavour of iptables.
func waysBack() map[string][2]string {
	ways := pairs()
	for name, way := range ways {
		if way[1] == "nftables" {
			delete(ways, name)
		}
	}
	return ways
}

func inBothFamilies(flavour rules.Backend) rules.Flavours {
	return rules.Flavours{IPv4: flavour, IPv6: flavour}
}

func TestIstioCanReleaseWhatWeHandBack(t *testing.T) {
	subtests(t, waysBack(), func(t *testing.T, n *Node, way [2]string) {
		s, host := probedSubject(t, n, kernelBackends[way[0]])
		s.kernel.Protect = true
		s.apply(rules.InPlace)
		applyHost(t, host, rules.Missing)

		traffic := watchTraffic(t, s.Pod, Ambient)
		s.kernel.Backend = kernelBackends[way[1]]
		Must(t, s.kernel.HandBack(t.Context(), inBothFamilies(s.kernel.Backend), s.capture))
		Must(t, host.HandBack(t.Context(), inBothFamilies(s.kernel.Backend)))
		s.kernel.Close()
		host.Close()
		traffic.end()
		s.expectCaptured()
		s.expectProbed(true)
		s.expectCaptures(true)
		node := netState(t, n.NS)
		Must(t, contains(node, "ISTIO_POSTRT", "add istio-inpod-probes-v4 "+s.IPs[0].String()))
		Must(t, Expect(!strings.Contains(node, "istio-cni"), "the node still has our table:\n%s", node))

		s.releaseAsIstio()
		s.expectFree()
		pod := netState(t, s.NS)
		Must(t, Expect(!strings.Contains(strings.ToLower(pod), "istio") && !strings.Contains(pod, "fwmark"),
			"after Istio's release the pod has\n%s", pod))
	})
}

func TestAPodThatWasHandedBackIsTakenAgainAsCaptured(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		ours, backend := netState(t, s.NS), s.kernel.Backend
		if backend == rules.Nftables {
			s.kernel.Backend = rules.IptablesNft
		}
		Must(t, s.kernel.HandBack(t.Context(), inBothFamilies(s.kernel.Backend), s.capture))
		s.expectCaptured()

		s.kernel.Close()
		s.kernel.Backend = backend
		drift, err := s.kernel.Apply(t.Context(), s.capture)
		Must(t, errors.Join(err, Expect(drift.Captures(), "the drift is %q", drift)))
		s.expectState(ours)
	})
}

func TestHandingBackSparesATableThatThePodUses(t *testing.T) {
	s := newSubject(t, newNode(t), rules.Nftables, "ambient")
	defer s.AddNet1()()
	s.routeBySource(100)
	s.apply(rules.Missing)
	s.kernel.Backend = rules.IptablesNft
	Must(t, s.kernel.HandBack(t.Context(), inBothFamilies(s.kernel.Backend), s.capture))
	s.expectCaptured()
	s.expectRoutedBySource()
}
