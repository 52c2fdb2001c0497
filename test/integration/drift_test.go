package integration

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

func TestDriftHeals(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, z, flushed := meshNode(n, backend)
		sidecar, edited := sidecarPod(n, nil).Add().Run(), sidecarPod(n, nil).Add().Run()
		unrouted := ambientPod(n).Add().Run()
		routed := netState(t, unrouted.NS)

		flush(t, flushed.NS)
		flush(t, sidecar.NS)
		flush(t, n.NS)
		Run(t, n.NS, "", "ipset", "flush")
		ip(t, unrouted.NS, "rule del pref 90", "route flush table 1337")
		if flavour := backend["FORCE_IPTABLES_BINARY"]; flavour == "" {
			Run(t, edited.NS, "", "nft", "insert rule inet istio-cni nat-output accept")
		} else {
			Run(t, edited.NS, "", "iptables-"+flavour, "--wait", "-t", "nat", "-I", "ISTIO_OUTPUT", "-j", "RETURN")
		}

		Eventually(t, afterSweep, func() error {
			return errors.Join(enrolled(flushed, z)(), sidecar.Is(Sidecar), edited.Is(Sidecar),
				Expect(netState(t, unrouted.NS) == routed, "no routes"))
		})
		for cause, pod := range map[string]*Pod{"missing": sidecar, "changed": edited, "routes": unrouted} {
			Eventually(t, soon, hasEvent(pod, "Healed", cause))
			Must(t, Expect(agent.Metric(`istio_cni_repairs_total{cause="`+cause+`"}`) > 0, "%s was not counted", cause))
		}
		Must(t, Expect(agent.Metric(`istio_cni_repairs_total{cause="host"}`) > 0, "the host's repair was not counted"))

		flush(t, sidecar.NS)
		Eventually(t, afterSweep, is(sidecar, Sidecar))
		Must(t, Expect(len(sidecar.Events()) == 1, "events are not rate-limited: %q", sidecar.Events()))
	})
}

func TestANATRuleAheadOfTheProbeRule(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		_, _, pod := meshNode(n, backend)
		if flavour := backend["FORCE_IPTABLES_BINARY"]; flavour == "" {
			const table = "table ip other { chain post { type nat hook postrouting priority -150; tcp dport 80 masquerade; }; }"
			Run(t, n.NS, table, "nft", "-f", "-")
		} else {
			const rule = " --wait -t nat -I POSTROUTING -p tcp --dport 80 -j MASQUERADE"
			Run(t, n.NS, "", strings.Fields("iptables-"+flavour+rule)...)
		}
		Eventually(t, afterSweep, is(pod, Ambient))
		Must(t, contains(netState(t, n.NS), "dport 80"))
	})
}

func TestAHealthyNodeCostsNoWritesAndNoPrograms(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, _, pod := meshNode(n, backend)
		sidecar := sidecarPod(n, nil).Add().Run()
		// The first sweep may read back what was written.
		time.Sleep(9 * time.Second)
		observe := func() string {
			// The children's page faults show a program, however brief.
			stat := strings.Fields(Read(agent.Proc("stat")))
			withHandles := strings.Fields("nft -a -s list ruleset")
			return stat[10] + n.Log() + Run(t, pod.NS, "", withHandles...) + Run(t, sidecar.NS, "", withHandles...)
		}
		before, requests := observe(), n.Requests()
		time.Sleep(9 * time.Second)
		after := observe()
		Must(t, Expect(after == before, "a sweep did some work. Before:\n%s\nafter:\n%s", before, after))
		Must(t, Expect(n.Requests() == requests, "a sweep asked the API server"))
	})
}

func TestAnIPv6PodThatGainsAnIPv4AddressStaysCaptured(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly)
	pod := n.NewPod(n.Namespace(false), Spec{Sidecar: true, Families: []int{6}}).Add().Run()
	ip(t, pod.NS, "link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0")
	flush(t, pod.NS)
	Eventually(t, afterSweep, is(pod, Sidecar))
}

func TestOtherProgramsOnTheNodeHoldNoPodUp(t *testing.T) {
	n := newNode(t)
	Run(t, n.NS, "", "iptables-legacy", "--wait", "-t", "nat", "-N", "ISTIO_OUTPUT")
	meshNode(n, Backends["iptables-legacy"], Env{"HEALTH_PORT": "tcp://10.97.0.9:80"})

	// The next sweep has to read the node's rules, and waits for the lock.
	lock, err := os.Create(n.HostRoot() + "/run/xtables.lock")
	Must(t, err)
	defer func() { _ = lock.Close() }()
	Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	Run(t, n.NS, "", "iptables-legacy", "--wait", "-t", "nat", "-N", "KUBE-SERVICES")
	time.Sleep(9 * time.Second)
	sidecar, plain := sidecarPod(n, nil), plainPod(n)
	cached(t, sidecar, plain)
	n.CutAPI() // so that only the agent can answer
	Must(t, errors.Join(sidecar.Add().Is(Sidecar), plain.Add().Is(Free)))
}
