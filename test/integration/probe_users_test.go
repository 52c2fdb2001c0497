package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// passesZtunnel returns an error unless exactly the users marked true reach the pod from its node uncaptured.
func passesZtunnel(p *Pod, users map[int]bool) (err error) {
	for _, family := range dualStack {
		probe := p.Probe(family, Ztunnel)
		for uid, passes := range users {
			flow := probe.Flow("kubelet tcp pod:80")
			flow.Owner = Owner{UID: uid, GID: uid}
			got, want := probe.Send(flow), map[bool]string{true: "direct from-probe-address", false: "15006"}[passes]
			err = errors.Join(err, Expect(got == want, "IPv%d, uid %d lands on %q, want %q", family, uid, got, want))
		}
		probe.Close()
	}
	return err
}

// showKubelet shows the agent a process with the kubelet's name. A lower pid is an older process.
func showKubelet(t *testing.T, n *Node, pid, uid int, ns *netns.NS, cgroup string) {
	dir := fmt.Sprint(n.Root, "/host/proc/", 9_000_000+pid)
	Write(t, dir+"/comm", "kubelet\n")
	Write(t, dir+"/cgroup", "0::"+cgroup+"\n")
	Write(t, dir+"/stat", fmt.Sprintf("1 (kubelet) S%s %d 0\n", strings.Repeat(" 0", 18), pid))
	Write(t, dir+"/status", fmt.Sprintf("Name:\tkubelet\nUid:\t%d\t%[1]d\t%[1]d\t%[1]d\n", uid))
	Must(t, errors.Join(os.Mkdir(dir+"/ns", 0o755), os.Symlink(PathOf(t, ns), dir+"/ns/net")))
}

func TestOnlyRootTheKubeletAndNamedUsersPassZtunnel(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		showKubelet(t, n, 1, 101, n.NS, "/kubepods/besteffort/pod0f6c1c6e-7a53-4d0c-9d3b-0123456789ab/app")
		showKubelet(t, n, 2, 102, NewNS(t), "/")
		showKubelet(t, n, 3, 990, n.NS, "/system.slice/kubelet.service")
		showKubelet(t, n, 4, 103, n.NS, "/user.slice")
		n.StartAgent(backend, Env{"HOST_PROBE_UIDS": "472, 65534"})
		z := n.StartZtunnel()
		pod := n.NewPod(n.Namespace(true), Spec{Families: dualStack}).Add().Run()
		Eventually(t, soon, enrolled(pod, z))
		Must(t, passesZtunnel(pod, map[int]bool{
			0: true, 990: true, 472: true, 65534: true, 101: false, 102: false, 103: false,
		}))
	})
}

func TestAnUpgradeNarrowsTheProbeRuleUnnoticed(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent := n.UseBuild(Released(t, "8687576")).StartAgent(backend)
		z := n.StartZtunnel()
		pod := n.NewPod(n.Namespace(true), Spec{Families: dualStack}).Add().Run()
		Eventually(t, soon, enrolled(pod, z))
		Must(t, passesZtunnel(pod, map[int]bool{0: true, 101: true}))

		watch := watchTraffic(t, pod, Ambient)
		agent.Stop()
		agent = n.UseBuild(Current()).StartAgent(backend)
		Eventually(t, afterSweep, func() error { return Expect(z.Snapshots() == 2, "ztunnel has no new snapshot") })
		settled(t, n, 1)
		watch.end()
		repairs := agent.Metric(`istio_cni_repairs_total{cause="host"}`)
		Must(t, errors.Join(
			passesZtunnel(pod, map[int]bool{0: true, 101: false}),
			Expect(repairs == 0 && pod.Events() == nil, "there are %v repairs and the events %q", repairs, pod.Events())))
	})
}

func TestTheProbeRuleIsHandedBackForEveryUser(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		s, host := probedSubject(t, n, backend)
		applyHost(t, host, rules.Missing)
		Must(t, passesZtunnel(s.Pod, map[int]bool{0: true, 101: false}))

		flavour := backend
		if backend == rules.Nftables {
			flavour = rules.IptablesNft
		}
		Must(t, host.HandBack(t.Context(), inBothFamilies(flavour)))
		Must(t, passesZtunnel(s.Pod, map[int]bool{0: true, 101: true}))
	})
}
