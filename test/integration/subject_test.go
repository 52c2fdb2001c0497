package integration

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

var kernelBackends = map[string]rules.Backend{
	"nftables": rules.Nftables, "iptables-nft": rules.IptablesNft, "iptables-legacy": rules.IptablesLegacy,
}

// captureModes are the names that a subject's mode may have.
var captureModes = []string{"ambient", "sidecar", "tproxy"}

// A subject is a dual-stack pod whose kernel the test programs itself, with no agent. DNS is captured.
type subject struct {
	*Pod
	t       *testing.T
	mode    string
	kernel  *redirect.Pod
	capture rules.Capture
}

func newSubject(t *testing.T, n *Node, backend rules.Backend, mode string) *subject {
	s := &subject{Pod: n.NewPod("default", Spec{Families: dualStack}), t: t, mode: mode}
	s.kernel = &redirect.Pod{NS: s.NS, Backend: backend}
	t.Cleanup(s.kernel.Close)
	if mode == "ambient" {
		s.capture.Ambient = &rules.Ambient{DNS: true, IPv6: true, Probe: rules.DefaultProbeSource()}
		return s
	}
	s.capture.Sidecar = &rules.Sidecar{
		UID: 1337, GID: 1337, TProxy: mode == "tproxy", DNS: true, DualStack: true, AllInbound: true,
		OutboundRanges: []netip.Prefix{rules.IPv4.Everything(), rules.IPv6.Everything()},
	}
	return s
}

// eachSubject runs a test on each back end, in the given modes or else in all.
func eachSubject(t *testing.T, test func(*testing.T, *subject), modes ...string) {
	if len(modes) == 0 {
		modes = captureModes
	}
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		for _, mode := range modes {
			t.Run(mode, func(t *testing.T) { test(t, newSubject(t, n, backend, mode)) })
		}
	})
}

// edit changes a copy of the capture, since one that is in use must stay as it is.
func (s *subject) edit(ambient func(*rules.Ambient), sidecar func(*rules.Sidecar)) {
	if s.capture.Ambient != nil {
		s.capture.Ambient = new(*s.capture.Ambient)
		ambient(s.capture.Ambient)
		return
	}
	s.capture.Sidecar = new(*s.capture.Sidecar)
	sidecar(s.capture.Sidecar)
}

// apply expects Check and Apply to find this drift, and a restarted agent to find none afterwards.
func (s *subject) apply(want rules.Drift) {
	s.t.Helper()
	s.check(want)
	drift, err := s.kernel.Apply(s.t.Context(), s.capture)
	Must(s.t, errors.Join(err, Expect(drift == want, "Apply found the drift %q, want %q", drift, want)))
	s.check(rules.InPlace)

	fresh := redirect.Pod{NS: s.NS, Backend: s.kernel.Backend}
	defer fresh.Close()
	drift, err = fresh.Check(s.t.Context(), s.capture)
	Must(s.t, errors.Join(err, Expect(drift == rules.InPlace, "read afresh, the drift is %q", drift)))
}

func (s *subject) check(want rules.Drift) {
	s.t.Helper()
	drift, err := s.kernel.Check(s.t.Context(), s.capture)
	Must(s.t, err)
	if drift != want {
		s.t.Fatalf("Check found the drift %q, want %q, in\n%s", drift, want, netState(s.t, s.NS))
	}
}

func (s *subject) remove() {
	s.t.Helper()
	Must(s.t, s.kernel.Remove(s.t.Context()))
}

// expectState compares all the pod's rules and routing with an earlier netState.
func (s *subject) expectState(want string) {
	s.t.Helper()
	got := netState(s.t, s.NS)
	Must(s.t, Expect(got == want, "the pod has\n%s\nwant\n%s", got, want))
}

// eachFamily calls use with listeners in IPv4, and then in IPv6.
func (s *subject) eachFamily(use func(probe *Probe, family int)) {
	s.t.Helper()
	// Under TPROXY the proxy runs as root, and is known by its group.
	proxy := map[string]Owner{"ambient": Ztunnel, "sidecar": Envoy, "tproxy": {GID: Envoy.GID}}[s.mode]
	for _, ip := range s.IPs {
		family := 4
		if ip.Is6() {
			family = 6
		}
		func() {
			s.t.Helper()
			probe := s.Probe(family, proxy)
			defer probe.Close()
			probe.Patience = 900 * time.Millisecond // less than TCP waits before it tries again
			use(probe, family)
		}()
	}
}

// verdicts says where each flow must land.
type verdicts map[string]string

func (s *subject) expect(want verdicts) {
	s.t.Helper()
	s.eachFamily(func(probe *Probe, family int) {
		s.t.Helper()
		for _, flow := range slices.Sorted(maps.Keys(want)) {
			s.expectVerdict(family, flow, probe.Where(flow), want[flow])
		}
	})
}

func (s *subject) expectVerdict(family int, what, got, want string) {
	s.t.Helper()
	if got != want {
		s.t.Errorf("IPv%d, %s: got %q, want %q", family, what, got, want)
	}
}

// expectCaptured tries each way in and out, and the proxy's call from a client's address.
func (s *subject) expectCaptured() {
	s.t.Helper()
	want := verdicts{"app tcp service:80": "15001", "app udp service:53": "15053", "remote tcp pod:80": "15006"}
	if s.mode == "tproxy" {
		want["remote tcp pod:80"] = "15006 tproxy"
	}
	if s.mode != "sidecar" {
		want["as-client tcp pod:80"] = "direct"
	}
	s.expect(want)
}

func (s *subject) expectFree() {
	s.t.Helper()
	s.expect(verdicts{"app tcp service:80": "direct", "app udp service:53": "direct", "remote tcp pod:80": "direct"})
}

// ip runs commands of the ip program in both families. In them, {PLACE} stands for that place's address.
func (s *subject) ip(commands ...string) {
	s.t.Helper()
	for _, family := range dualStack {
		Run(s.t, s.NS, s.spell(strings.Join(commands, "\n"), family), "ip", fmt.Sprint("-", family), "-batch", "-")
	}
}

// iptables runs a command in both families, with the flavour that shares its tables with the back end.
func (s *subject) iptables(command string) {
	s.t.Helper()
	flavour := "nft"
	if s.kernel.Backend == rules.IptablesLegacy {
		flavour = "legacy"
	}
	for family, program := range map[int]string{4: "iptables-", 6: "ip6tables-"} {
		Run(s.t, s.NS, "", strings.Fields(program+flavour+" --wait "+s.spell(command, family))...)
	}
}

func (s *subject) nft(script string) {
	s.t.Helper()
	Run(s.t, s.NS, script, "nft", "-f", "-")
}

func (s *subject) spell(text string, family int) string {
	for _, place := range []string{"pod", "service", "external", "net1", "net1-peer"} {
		text = strings.ReplaceAll(text, "{"+place+"}", s.Address(place, family).String())
	}
	return text
}

func interfaceList(t T, names ...string) (list []rules.Interface) {
	for _, name := range names {
		parsed, err := rules.ParseInterface(name)
		Must(t, err)
		list = append(list, parsed)
	}
	return list
}
