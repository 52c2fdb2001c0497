package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
)

// asIstio leaves one of testdata/upstream-state in a namespace, as Istio would in that back end.
func asIstio(t *testing.T, ns *netns.NS, backend, state string, pod *Pod) {
	if backend == "nftables" {
		script := Read("testdata/upstream-state/" + state + ".nftables")
		Run(t, ns, strings.ReplaceAll(script, "10.244.1.24", pod.IPs[0].String()), "nft", "-f", "-")
		return
	}
	if state == "ambient-host" {
		const script = "create istio-inpod-probes-v4 hash:ip comment\nadd istio-inpod-probes-v4 %s comment %s\n"
		Run(t, ns, fmt.Sprintf(script, pod.IPs[0], pod.UID), "ipset", "restore")
	}
	Run(t, ns, Read("testdata/upstream-state/"+state+".iptables"), backend+"-restore", "--wait")
}

// pairs holds each way from one back end to another.
func pairs() map[string][2]string {
	all := map[string][2]string{}
	for from := range Backends {
		for to := range Backends {
			all[from+" to "+to] = [2]string{from, to}
		}
	}
	return all
}

// settled waits until the agent has found each pod's rules right.
func settled(t *testing.T, n *Node, pods int) {
	t.Helper()
	Eventually(t, afterSweep, func() error {
		out := n.Operator("status")
		return Expect(out.Status == 0 && strings.Count(out.Stdout, " captured ") == pods, "status says:\n%s", out.Stdout)
	})
}

func TestTakeoverFromIstioUnderTraffic(t *testing.T) {
	subtests(t, pairs(), func(t *testing.T, n *Node, way [2]string) {
		ambient := n.NewPod(n.Namespace(true), Spec{Annotations: Object{"ambient.istio.io/redirection": "enabled"}}).Run()
		sidecar := sidecarPod(n, nil).Run()
		tproxy := Spec{
			Sidecar:     true,
			Env:         Env{"ISTIO_META_DNS_CAPTURE": "true"},
			Annotations: Object{"sidecar.istio.io/interceptionMode": "TPROXY"},
		}
		transparent := n.NewPod(sidecar.Namespace, tproxy).Run()
		pristine := netState(t, ambient.NS)
		ip(t, ambient.NS, "rule add pref 32764 fwmark 0x111/0xfff lookup 100", "route add local default dev lo table 100")
		ip(t, transparent.NS, "rule add fwmark 1337 lookup 133", "route add local default dev lo table 133")
		asIstio(t, n.NS, way[0], "ambient-host", ambient)
		states := map[string]*Pod{"ambient-pod": ambient, "sidecar-pod": sidecar, "sidecar-tproxy-dns-pod": transparent}
		for state, pod := range states {
			asIstio(t, pod.NS, way[0], state, pod)
		}

		traffic := watchTraffic(t, ambient, Ambient)
		n.StartAgent(Backends[way[1]])
		z := n.StartZtunnel()
		settled(t, n, 3)
		traffic.end()
		Must(t, errors.Join(sidecar.Is(Sidecar), ambient.ServedBy(z)))
		Must(t, transparent.Is(Mode{"15001", "15006 tproxy", "15006 tproxy"}))
		for old, spec := range map[*Pod]Spec{sidecar: {Sidecar: true}, transparent: tproxy} {
			got, want := netState(t, old.NS), netState(t, n.NewPod(old.Namespace, spec).Add().NS)
			rules := func(state string) int {
				return strings.Count(state, " -j ") + strings.Count(state, "counter") + strings.Count(state, "comment")
			}
			Must(t, Expect(rules(got) == rules(want), "an adopted pod has\n%s\nand a new one\n%s", got, want))
			Must(t, Expect(old.Events() == nil, "a takeover made the events %q", old.Events()))
		}

		n.Label(ambient.Namespace, false)
		Eventually(t, soon, released(ambient, z))
		Must(t, Expect(netState(t, ambient.NS) == pristine, "the released pod still has\n%s", netState(t, ambient.NS)))
	})
}

// Until the agent has listed its pods, only the rule that it found says which addresses the kubelet probes.
func TestTakeoverWithNoAPIServerKeepsProbesWorking(t *testing.T) {
	subtests(t, map[string]string{"nftables": "nftables", "iptables": "iptables-nft"},
		func(t *testing.T, n *Node, backend string) {
			pod := n.NewPod(n.Namespace(true), Spec{Annotations: Object{"ambient.istio.io/redirection": "enabled"}}).Run()
			asIstio(t, n.NS, backend, "ambient-host", pod)
			asIstio(t, pod.NS, backend, "ambient-pod", pod)
			n.CutAPI()

			watchTraffic(t, pod, Ambient)
			n.LaunchAgent()
			Eventually(t, afterSweep, func() error {
				state := netState(t, n.NS)
				isOurs := strings.Contains(state, "istio-cni-host") && !strings.Contains(state, "istio-ambient-nat") &&
					!strings.Contains(state, "ISTIO_POSTRT")
				return Expect(isOurs && strings.Contains(state, pod.IPs[0].String()), "the node has\n%s", state)
			})
		})
}

func TestSwitchBetweenBackendsUnderTraffic(t *testing.T) {
	subtests(t, map[string]Mode{"ambient": Ambient, "sidecar": Sidecar}, func(t *testing.T, n *Node, mode Mode) {
		agent := n.StartAgent(Backends["nftables"])
		n.StartZtunnel()
		pod := n.NewPod(n.Namespace(true), Spec{Sidecar: mode == Sidecar}).Add().Run()
		first := netState(t, pod.NS)
		traffic := watchTraffic(t, pod, mode)
		tour := []string{"iptables-nft", "iptables-legacy", "nftables", "iptables-legacy", "iptables-nft", "nftables"}
		for _, backend := range tour {
			agent.Stop()
			agent = n.StartAgent(Backends[backend])
			settled(t, n, 1)
		}
		traffic.end()
		Must(t, Expect(netState(t, pod.NS) == first, "after the round trip the pod has\n%s", netState(t, pod.NS)))
		Eventually(t, afterSweep, func() error {
			host := netState(t, n.NS)
			isLeft := strings.Contains(host, "ISTIO_") || strings.Contains(host, "istio-inpod-probes")
			return Expect(!isLeft, "the node still has\n%s", host)
		})
	})
}
