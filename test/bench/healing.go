package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"

	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
)

const (
	// The flushes are spread over pods, since the agent slows down a pod that never stops.
	flushedPods   = 20
	flushesPerPod = 10
	hostFlushes   = 15
	crowd         = 12000
)

// timeHealing returns the time from the start of a flush until a connection lands as wanted again.
func timeHealing(pod *Pod, flushed *netns.NS, flow, want string) time.Duration {
	t := pod.Node.T
	probe := pod.Probe(4, Ztunnel)
	defer probe.Close()
	// A connection that is under way when the rules come back may be lost.
	probe.Patience = 2 * time.Millisecond
	connection := probe.Flow(flow)

	began := time.Now()
	Must(t, flushed.Do(func() error {
		var conn nftables.Conn
		conn.FlushRuleset()
		return conn.Flush()
	}))
	for probe.Send(connection) != want {
		Must(t, Expect(time.Since(began) < time.Minute, "%s is never healed", pod))
		time.Sleep(200 * time.Microsecond)
	}
	return time.Since(began)
}

func measureHealing(n *Node, sidecars, ambient []*Pod) {
	pods := slices.Concat(sidecars[:flushedPods/2], ambient[:flushedPods/2])
	var inPods, onHost []time.Duration
	for range flushesPerPod {
		for _, pod := range pods {
			inPods = append(inPods, timeHealing(pod, pod.NS, "app tcp service:80", "15001"))
			time.Sleep(20 * time.Millisecond)
		}
	}
	for range hostFlushes {
		onHost = append(onHost, timeHealing(ambient[0], n.NS, "kubelet tcp pod:80", Ambient[2]))
		time.Sleep(200 * time.Millisecond)
	}
	slices.Sort(inPods)
	row("Healing a flushed pod", "%8.1f ms median, %.1f ms 99th percentile of %d",
		milliseconds(median(inPods)), milliseconds(inPods[len(inPods)*99/100]), len(inPods))
	row("Healing the node's probe rule", "%8.1f ms median", milliseconds(median(onHost)))
}

// measureCrowd times the capture of pods that missed the plugin, from when the agent can hear of them.
func measureCrowd(n *Node, backend Env) {
	agent := n.StartAgent(backend)
	defer agent.Kill()
	namespace := n.Namespace(false)
	busy := n.NewPod(namespace, Spec{}).Add().Run()
	for range crowd {
		busy.Spawn(busy.NS, busy.Cgroup())
	}
	missed := newPods(n, burstPods, namespace, Spec{Sidecar: true})
	thaw := agent.Freeze()
	for _, pod := range missed {
		pod.Run()
	}

	began := time.Now()
	thaw()
	for agent.Metric(`istio_cni_repairs_total{cause="missed"}`) < burstPods {
		Must(n.T, Expect(time.Since(began) < time.Minute, "the pods are never captured"))
		time.Sleep(20 * time.Millisecond)
	}
	row(fmt.Sprintf("%d missed pods, %d processes", burstPods, crowd), "%8.1f ms", milliseconds(time.Since(began)))
	for _, pod := range missed {
		Must(n.T, pod.Is(Sidecar))
	}
}
