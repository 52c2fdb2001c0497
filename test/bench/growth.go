package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	. "istio-cni/test/internal/fixture"
)

const (
	traffic     = "traffic.sidecar.istio.io/"
	longestList = 4096
	heavyPods   = 60
)

func measureGrowth(t T, cluster *Cluster) {
	for _, backend := range []string{"nftables", "iptables-nft"} {
		fmt.Printf("\nExcluded ranges in one pod, %s\n", backend)
		growList(cluster.NewNode(t), Backends[backend])
	}
	fmt.Println("\nPods and namespaces, nftables")
	fillLists(cluster.NewNode(t))
	growNode(cluster.NewNode(t))
}

func growNode(n *Node) {
	agent, namespace := n.StartAgent(), n.Namespace(true)
	n.StartZtunnel()
	pods := 0
	for _, size := range []struct{ pods, namespaces int }{{110, 0}, {1100, 0}, {1100, 10000}} {
		addNamespaces(n, size.namespaces)
		for ; pods < size.pods; pods++ {
			n.NewPod(namespace, Spec{Sidecar: pods%2 == 0}).Add().Run()
		}
		extra := newPods(n, timedPods, namespace, Spec{})
		took, baseline := timeAdds(extra)
		verify(extra, Ambient)
		for _, pod := range extra {
			pod.Delete()
		}

		var back time.Duration
		agent, back = restart(n, agent, nil)
		time.Sleep(5 * time.Second)
		mib, percent := idle(agent)
		compared(fmt.Sprintf("%d pods, %d more namespaces", size.pods, size.namespaces), took, baseline,
			fmt.Sprintf("ambient ADD; restart in %.2f s, peak %.0f MiB, then %.0f MiB and %.2f%% idle",
				back.Seconds(), agent.Peak(), mib, percent))
	}
}

func addNamespaces(n *Node, count int) {
	const atOnce = 8
	var adding sync.WaitGroup
	for range atOnce {
		adding.Go(func() {
			for range count / atOnce {
				n.Namespace(false)
			}
		})
	}
	adding.Wait()
}

// list returns so many items, none next to another.
func list(count int, item func(i int) string) string {
	items := make([]string, count)
	for i := range items {
		items[i] = item(2 * i)
	}
	return strings.Join(items, ",")
}

func address(i int) string { return netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)}).String() }
func port(i int) string    { return fmt.Sprint(20000 + i) }

// fillLists adds pods whose lists are all as long as they may be, at once, and restarts the agent.
func fillLists(n *Node) {
	agent := n.StartAgent()
	annotations := Object{
		traffic + "excludeOutboundIPRanges": list(longestList, address),
		traffic + "includeOutboundIPRanges": list(longestList-1, address) + ",10.96.0.0/16",
		traffic + "excludeOutboundPorts":    list(longestList, port),
		traffic + "includeOutboundPorts":    list(longestList, port),
		traffic + "excludeInboundPorts":     list(longestList, port),
	}
	pods := newPods(n, heavyPods, n.Namespace(false), Spec{Sidecar: true, Annotations: annotations})
	ours, _ := calls(n)
	burst(pods, ours)
	verify(pods, Sidecar)
	peak := agent.Peak()
	agent, _ = restart(n, agent, nil)
	defer agent.Kill()
	time.Sleep(10 * time.Second)
	mib, percent := idle(agent)
	title := fmt.Sprint(heavyPods, " pods with full lists")
	row(title, "peak %.0f MiB, %.0f MiB after a restart, then %.0f MiB and %.2f%% idle",
		peak, agent.Peak(), mib, percent)
}

func growList(n *Node, backend Env) {
	defer n.StartAgent(backend).Kill()
	for _, count := range []int{1, 256, longestList} {
		annotations := Object{traffic + "excludeOutboundIPRanges": list(count, address)}
		pods := newPods(n, 9, n.Namespace(false), Spec{Sidecar: true, Annotations: annotations})
		took, baseline := timeAdds(pods)
		compared(fmt.Sprint("ADD with ", count), took, baseline,
			fmt.Sprintf("a new connection takes %d µs", timeConnection(pods[0]).Microseconds()))
	}
}

func timeConnection(pod *Pod) time.Duration {
	p := path{pod: pod, to: netip.AddrPortFrom(pod.Address("service", 4), 80)}
	for range packetRounds {
		Must(pod.Node.T, pod.NS.Do(p.timeRound))
	}
	return slices.Min(p.connections)
}
