package main

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	. "istio-cni/test/internal/fixture"
)

func measureGrowth(t T, cluster *Cluster) {
	for _, backend := range []string{"nftables", "iptables-nft"} {
		fmt.Printf("\nExcluded ranges in one pod, %s\n", backend)
		growList(cluster.NewNode(t), Backends[backend])
	}

	fmt.Println("\nPods and namespaces, nftables")
	n := cluster.NewNode(t)
	agent, namespace := n.StartAgent(), n.Namespace(true)
	n.StartZtunnel()
	pods := 0
	for _, size := range []struct{ pods, namespaces int }{{110, 0}, {1100, 0}, {1100, 10000}} {
		var adding sync.WaitGroup
		for range 8 {
			adding.Go(func() {
				for range size.namespaces / 8 {
					n.Namespace(false)
				}
			})
		}
		adding.Wait()
		for ; pods < size.pods; pods++ {
			n.NewPod(namespace, Spec{Sidecar: pods%2 == 0}).Add().Run()
		}
		extra := newPods(n, timedPods, namespace, Spec{})
		took, baseline := timeAdds(extra)
		verify(extra, Ambient)
		for _, pod := range extra {
			pod.Delete()
		}
		mib, percent := idle(agent)
		var back time.Duration
		agent, back = restart(n, agent, nil)
		compared(fmt.Sprintf("%d pods, %d more namespaces", size.pods, size.namespaces), took, baseline,
			fmt.Sprintf("ambient ADD; %.0f MiB, %.2f%% idle, restart in %.2f s", mib, percent, back.Seconds()))
	}
}

func growList(n *Node, backend Env) {
	defer n.StartAgent(backend).Kill()
	for _, count := range []int{1, 256, 4096} {
		var ranges []string
		for i := range count {
			ranges = append(ranges, netip.AddrFrom4([4]byte{100, 64, byte(i >> 7), byte(i << 1)}).String())
		}
		pods := newPods(n, 9, n.Namespace(false), Spec{Sidecar: true,
			Annotations: Object{"traffic.sidecar.istio.io/excludeOutboundIPRanges": strings.Join(ranges, ",")}})
		took, baseline := timeAdds(pods)
		probe := pods[0].Probe(4, Envoy)
		var connections []time.Duration
		for flow := probe.Flow("app tcp service:80"); len(connections) < 2000; {
			began := time.Now()
			Must(n.T, Expect(probe.Send(flow) == "15001", "a connection was not captured"))
			connections = append(connections, time.Since(began))
		}
		probe.Close()
		compared(fmt.Sprint("ADD with ", count), took, baseline, fmt.Sprintf("a new connection takes %d µs", median(connections).Microseconds()))
	}
}
