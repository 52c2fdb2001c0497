package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
	. "istio-cni/test/internal/fixture"
)

type dice struct{ *rand.Rand }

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

func (d dice) spec() Spec {
	ports := []string{"53", "80", "3000-3400", "8080", "8000-9090", "15008", "15020", "1-65535"}
	ranges := []string{"10.96.0.0/12", "192.0.2.7", "192.0.0.0/8", "198.51.100.0/24", "127.0.0.0/8", "172.30.0.0/16", "10.128.0.0/9", "fd00::/8", "2001:db8::/32", "::/0"}
	flag := func() string { return d.one("true", "false") }
	return Spec{Sidecar: d.IntN(4) > 0, Families: dualStack, Env: Env{"ISTIO_META_DNS_CAPTURE": flag(), "ISTIO_DUAL_STACK": d.one("true", flag())},
		Annotations: Object{
			"sidecar.istio.io/interceptionMode": d.one("REDIRECT", "TPROXY"), "istio.io/reroute-virtual-interfaces": d.some("net1", "virbr0"),
			traffic + "includeInboundPorts": d.some(ports...), traffic + "excludeInboundPorts": d.some(ports...),
			traffic + "includeOutboundPorts": d.some(ports...), traffic + "excludeOutboundPorts": d.some(ports[:7]...),
			traffic + "includeOutboundIPRanges": d.some(ranges...), traffic + "excludeOutboundIPRanges": d.some(ranges...),
			traffic + "excludeInterfaces":  d.some("net1", "net2", "net3"),
			"ambient.istio.io/dns-capture": flag(), "ambient.istio.io/bypass-inbound-capture": d.one("false", flag())}}
}

// flow returns a connection whose target is listening, and the interface that it uses.
func (d dice) flow() (text, link string) {
	port := AppPorts[d.IntN(len(AppPorts))]
	who, place := d.one("app", "app", "proxy", "proxy-group", "uid-1337"), d.one("service", "external", "localhost", "pod", "net1-peer")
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

func TestExplainAgreesWithRealPackets(t *testing.T) {
	backends := map[string]redirect.Backend{"nftables": redirect.Nftables, "iptables-nft": redirect.IptablesNft, "iptables-legacy": redirect.IptablesLegacy}
	subtests(t, backends, func(t *testing.T, n *Node, backend redirect.Backend) {
		d := dice{rand.New(rand.NewPCG(*seed, uint64(len(backend))))}
		settings := mesh.Settings{Ambient: true, IPv6: true, Probe: redirect.DefaultProbeSource()}
		ip(t, n.NS, "addr add "+settings.Probe.IPv4.String()+" dev lo", "addr add "+settings.Probe.IPv6.String()+" dev lo nodad")
		for range 40 {
			spec := d.spec()
			var parsed mesh.Pod
			Must(t, json.Unmarshal([]byte(JSON(spec.Manifest())), &parsed))
			plan, err := settings.Decide(&parsed, Env{AmbientLabel: "ambient"})
			Must(t, err)
			pod := n.NewPod("default", spec)
			removeNet1 := pod.AddNet1()
			kernel := redirect.Pod{NS: pod.NS, Backend: backend}
			_, err = kernel.Apply(context.Background(), plan.Capture)
			kernel.Close()
			Must(t, err)
			for _, family := range dualStack {
				probe := pod.Probe(family, map[bool]Owner{true: Envoy, false: Ztunnel}[spec.Sidecar])
				probe.Patience = 900 * time.Millisecond
				for range 30 {
					text, link := d.flow()
					f := probe.Flow(text)
					if f.From == n.NS {
						f.Source = map[int]netip.Addr{4: settings.Probe.IPv4, 6: settings.Probe.IPv6}[family]
					}
					want := plan.Capture.Trace(pod.IPs, redirect.Connection{Inbound: f.From != pod.NS, UDP: f.UDP, To: f.To, From: f.Source, Interface: link,
						UID: uint32(f.Owner.UID), GID: uint32(f.Owner.GID), Mark: uint32(f.Owner.Mark)})
					if got := strings.Fields(probe.Send(f))[0]; strings.Replace(got, "direct", "0", 1) != fmt.Sprint(want.Port) {
						t.Errorf("seed %d: IPv%d %s lands on %s, and explain says %+v, for %s", *seed, family, text, got, want, JSON(plan.Capture))
					}
				}
				probe.Close()
			}
			removeNet1()
		}
	})
}
