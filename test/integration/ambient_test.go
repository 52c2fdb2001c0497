package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

func TestRunningPodsJoinAndLeaveByLabel(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		z := n.StartZtunnel()
		pod := n.NewPod(n.Namespace(false), Spec{Families: dualStack}).Add().Run()
		const ownTable = "table inet own { chain in { type filter hook input priority 0; tcp dport 23 drop; }; }"
		Run(t, pod.NS, ownTable, "nft", "-f", "-")
		for _, program := range []string{"iptables-nft", "iptables-legacy"} {
			addOwnRule := program + " --wait -t nat -A OUTPUT -p udp --dport 123 -j REDIRECT"
			Run(t, pod.NS, "", strings.Fields(addOwnRule)...)
		}
		before := netState(t, pod.NS)

		n.Label(pod.Namespace, true)
		Eventually(t, soon, enrolled(pod, z))
		pod.Patch("labels", Object{AmbientLabel: "none"})
		Eventually(t, soon, released(pod, z))
		n.Label(pod.Namespace, false)
		pod.Patch("labels", Object{AmbientLabel: "ambient"})
		Eventually(t, soon, enrolled(pod, z))
		pod.Patch("labels", Object{AmbientLabel: nil})
		Eventually(t, soon, released(pod, z))

		// iptables-nft adds a built-in chain when it first needs it. In the pod's own table, that stays.
		const builtIn = "\n\tchain PREROUTING {\n\t\ttype nat hook prerouting priority dstnat; policy accept;\n\t}\n"
		after := strings.Replace(netState(t, pod.NS), builtIn, "", 1)
		Must(t, Expect(after == before, "the pod had\n%s\nand has\n%s", before, after))
		Must(t, Expect(pod.Events() == nil, "a healthy pod has the events %q", pod.Events()))
	})
}

func TestCustomSelectorsAndPodAnnotations(t *testing.T) {
	n := newNode(t)
	n.StartAgent(Env{"AMBIENT_ENABLEMENT_SELECTOR": "- podSelector:\r\n    matchLabels: {team: blue}\r\n"})
	z := n.StartZtunnel()
	pod := n.NewPod(n.Namespace(false), Spec{Labels: Object{"team": "blue"}}).Add().Run()
	Eventually(t, soon, enrolled(pod, z))
	Must(t, ambientPod(n).Add().Is(Free))

	pod.Patch("annotations", Object{
		"ambient.istio.io/bypass-inbound-capture": "true",
		"ambient.istio.io/dns-capture":            "maybe",
	})
	Eventually(t, soon, is(pod, Mode{"15001", "direct", "direct from-probe-address"}))
	Eventually(t, soon, hasEvent(pod, "PartlyCaptured", "ambient.istio.io/dns-capture", "maybe"))
}

// leftovers names what the node still holds for a pod.
func leftovers(a *Agent, z *ztunnel.Ztunnel, p *Pod) error {
	_, served := z.Workloads()[p.UID]
	_, record := os.Stat(p.Node.RunDir + "/sandboxes/" + p.UID + ".json")
	probed := strings.Contains(strings.ReplaceAll(netState(p.Node.T, p.Node.NS), "\n", " "), p.IPs[0].String()+" ")
	return Expect(!served && record != nil && !probed && len(a.Holds()) == 0,
		"left over: workload %t, record %t, probe address %t, namespaces %v", served, record == nil, probed, a.Holds())
}

func TestPodsThatGoLeaveNothing(t *testing.T) {
	ways := map[string]func(*Pod){
		"DEL":                     func(p *Pod) { p.Must(Call{Verb: "DEL"}); p.DestroySandbox() },
		"deleted with no DEL":     func(p *Pod) { p.Delete() },
		"finished with no DEL":    func(p *Pod) { p.Report(Object{"phase": "Succeeded"}) },
		"sandbox gone unreported": func(p *Pod) { p.DestroySandbox() },
	}
	backends := map[string]Env{"nftables": Backends["nftables"], "iptables": Backends["iptables-nft"]}
	subtests(t, backends, func(t *testing.T, n *Node, backend Env) {
		agent, z := n.StartAgent(backend), n.StartZtunnel()
		for name, leave := range ways {
			pod := ambientPod(n).Add().Run()
			Eventually(t, soon, enrolled(pod, z))
			Must(t, contains(fmt.Sprint(leftovers(agent, z, pod)), "workload true, record true, probe address true"))
			t.Log(name)
			leave(pod)
			Eventually(t, afterSweep, func() error { return leftovers(agent, z, pod) })
		}
	})
}

func TestLateNewsOfAnOldSandboxSparesTheNewOne(t *testing.T) {
	n := newNode(t)
	_, z, old := meshNode(n)
	lateDel := Call{Verb: "DEL", Env: Env{"CNI_CONTAINERID": old.ContainerID, "CNI_NETNS": ""}}
	old.NewSandbox().Add().Must(lateDel)
	Must(t, enrolled(old, z)())

	heir := n.NewPod(old.Namespace, Spec{})
	old.DestroySandbox()
	heir.IPs = old.IPs
	heir.NewSandbox().Add().Run()
	old.Delete()
	Eventually(t, soon, func() error { return Expect(len(z.Workloads()) == 1, "ztunnel has %v", z.Workloads()) })
	Eventually(t, soon, enrolled(heir, z))
}

func TestRestartDropsNothingAndCatchesUp(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, z, staying := meshNode(n, backend)
		leaving, joining, deleted := ambientPod(n).Add().Run(), plainPod(n).Add().Run(), ambientPod(n).Add().Run()
		starting := ambientPod(n).Add()
		agent.Kill()
		Must(t, staying.Is(Ambient))
		n.Label(leaving.Namespace, false)
		n.Label(joining.Namespace, true)
		deleted.Delete()

		stop := watchTraffic(t, staying, Ambient)
		n.StartAgent(backend)
		for _, check := range []func() error{released(leaving, z), enrolled(joining, z), enrolled(starting, z)} {
			Eventually(t, soon, func() error { return stop.between(check) })
		}
		stop.end()
		dropped := strings.Join(z.Dropped(), " ")
		Must(t, contains(dropped, leaving.UID, deleted.UID))
		Must(t, Expect(len(z.Dropped()) == 2, "ztunnel dropped %s", dropped))
	})
}

func TestAgentWaitsForTheAPIServer(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	agent.Kill()
	n.CutAPI()
	agent = n.LaunchAgent()
	unready(t, agent, "API server")
	Must(t, enrolled(pod, z)())
	Must(t, Expect(z.Snapshots() == 1, "ztunnel got a snapshot before the pods were known"))
	n.RestoreAPI()
	Eventually(t, 2*afterSweep, func() error {
		return errors.Join(agent.Ready(), Expect(z.Snapshots() == 2, "no new snapshot"))
	})
	Must(t, errors.Join(enrolled(pod, z)(), Expect(z.Dropped() == nil, "ztunnel dropped %v", z.Dropped())))
}

func TestAgentWithoutTheHostsProcesses(t *testing.T) {
	n := newNode(t)
	Must(t, os.Remove(n.Root+"/host/proc/1/ns/net"))
	agent := n.StartAgent(sidecarOnly, Env{"REPAIR_ENABLED": "false"})
	Must(t, sidecarPod(n, nil).Add().Is(Sidecar))
	agent.Stop()
	agent = n.LaunchAgent()
	Eventually(t, soon, func() error {
		return errors.Join(Expect(agent.Exited(), "it runs"), contains(n.Log(), "ambient mode needs", "/host/proc"))
	})
}

func TestASelectorForEveryPodSparesZtunnel(t *testing.T) {
	n := newNode(t)
	n.StartAgent(Env{"AMBIENT_ENABLEMENT_SELECTOR": "- podSelector: {}"})
	Must(t, n.NewPod(n.System, Spec{Name: "ztunnel-abcde"}).Add().Is(Free))
	refused(t, n.NewPod(n.Namespace(false), Spec{Name: "ztunnel-abcde"}).Call(Call{}), 11, "no ztunnel")
}
