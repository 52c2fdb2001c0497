package integration

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

type dice struct{ *rand.Rand }

func newDice(backend rules.Backend) dice {
	return dice{rand.New(rand.NewPCG(*seed, uint64(len(backend))))}
}

func (d dice) one(choices ...string) string { return choices[d.IntN(len(choices))] }

// some returns a list of the choices, or nil for no annotation.
func (d dice) some(choices ...string) any {
	if d.IntN(2) == 0 {
		return nil
	}
	var list []string
	for range d.IntN(4) {
		list = append(list, d.one(choices...))
	}
	return strings.Join(list, ",")
}

var someRanges = []string{
	"10.96.0.0/12", "192.0.2.7/32", "192.0.0.0/8", "198.51.100.0/24", "127.0.0.0/8", "172.30.0.0/16", "10.128.0.0/9",
	"fd00::/8", "fd00:96::10/128", "2001:db8::/32", "::/0",
}

func (d dice) spec() Spec {
	fewPorts := []string{"53", "80", "3000-3400", "8080", "8000-9090", "15008", "15020"}
	ports := append([]string{"1-65535"}, fewPorts...)
	flag := func() string { return d.one("true", "false") }
	return Spec{
		Sidecar:  d.IntN(3) > 0,
		Families: dualStack,
		Env:      Env{annotation.ProxyDNSCapture: flag(), annotation.ProxyDualStack: d.one("true", flag())},
		Annotations: Object{
			annotation.InterceptionMode:        d.one("REDIRECT", "TPROXY"),
			annotation.VirtualInterfaces:       d.some("net1", "virbr0", "ne+"),
			annotation.IncludeInboundPorts:     d.some(ports...),
			annotation.ExcludeInboundPorts:     d.some(ports...),
			annotation.IncludeOutboundPorts:    d.some(ports...),
			annotation.ExcludeOutboundPorts:    d.some(fewPorts...),
			annotation.IncludeOutboundIPRanges: d.some(someRanges...),
			annotation.ExcludeOutboundIPRanges: d.some(someRanges...),
			annotation.ExcludeInterfaces:       d.some("net1", "net2", "net3", "net+", "br+"),
			annotation.DNSCapture:              flag(),
			annotation.BypassInbound:           d.one("false", flag()),
		},
	}
}

// flow returns a connection whose target is listening, and the interface that it uses.
func (d dice) flow() (text, link string) {
	port := AppPorts[d.IntN(len(AppPorts))]
	who := d.one("app", "app", "proxy", "proxy-group", "uid-1337")
	place := d.one("service", "external", "localhost", "pod", "net1-peer")
	if d.IntN(3) == 0 {
		who, place = "remote", d.one("pod", "net1")
	} else if d.IntN(8) == 0 {
		who, place = "kubelet", "pod"
	}
	if strings.HasPrefix(place, "net1") {
		link = "net1"
	} else if d.IntN(4) == 0 {
		return fmt.Sprintf("%s udp %s:%s", who, place, d.one("53", "80")), ""
	}
	return fmt.Sprintf("%s tcp %s:%d", who, place, port), link
}

// connectionOf describes a flow for a trace.
func (s *subject) connectionOf(f Flow, link string) rules.Connection {
	return rules.Connection{
		Inbound: f.From != s.NS, UDP: f.UDP, To: f.To, From: f.Source, Interface: link,
		UID: uint32(f.Owner.UID), GID: uint32(f.Owner.GID), Mark: uint32(f.Owner.Mark),
	}
}

// landsOn reports whether a probe's verdict is that port of the proxy or, for 0, the flow's target.
func landsOn(verdict string, port uint16) bool {
	want := fmt.Sprint(port)
	if port == 0 {
		want = "direct"
	}
	return strings.Fields(verdict)[0] == want
}

func TestExplainAgreesWithRealPackets(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		d := newDice(backend)
		settings := mesh.Settings{Ambient: true, IPv6: true, PodExclusions: true, Probe: rules.DefaultProbeSource()}
		probeSources := map[int]netip.Addr{4: settings.Probe.IPv4, 6: settings.Probe.IPv6}
		ip(t, n.NS, fmt.Sprintf("addr add %s dev lo", probeSources[4]),
			fmt.Sprintf("addr add %s dev lo nodad", probeSources[6]))
		for range 40 {
			var parsed mesh.Pod
			Must(t, json.Unmarshal([]byte(JSON(d.spec().Manifest())), &parsed))
			plan, err := settings.Decide(&parsed, Env{AmbientLabel: "ambient"})
			Must(t, err)
			s := newSubject(t, n, backend, string(plan.Mode))
			s.capture = plan.Capture
			removeNet1 := s.AddNet1()
			_, err = s.kernel.Apply(t.Context(), s.capture)
			Must(t, err)
			s.eachFamily(func(probe *Probe, family int) {
				for range 30 {
					text, link := d.flow()
					flow := probe.Flow(text)
					if flow.From == n.NS {
						flow.Source = probeSources[family]
					}
					got, want := probe.Send(flow), s.capture.Trace(s.IPs, s.connectionOf(flow, link))
					if !landsOn(got, want.Port) {
						t.Errorf("seed %d: IPv%d %s lands on %s, and explain says %+v, for %s",
							*seed, family, text, got, want, JSON(s.capture))
					}
				}
			})
			removeNet1()
		}
	})
}
