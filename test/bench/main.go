// Command bench times the plugin as a whole process, beside a chained plugin that does nothing
// (Debian's portmap with no ports), and measures the agent. Run it with make bench.
package main

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	. "istio-cni/test/internal/fixture"
)

const (
	timedPods = 30
	burstPods = 110
)

func main() {
	growth := flag.Bool("growth", false, "measure a very large node instead")
	overhead := flag.Bool("overhead", false, "measure only the cost to packets, new containers and kube-proxy")
	only := flag.String("backend", "", "measure this back end alone, as for a profile")
	flag.Parse()
	Main(func(t T) int {
		fmt.Println("The multiples are of a plugin that does nothing, and for packets of a pod with no rules.")
		cluster := StartCluster(t, WithoutControllers)
		if *growth {
			measureGrowth(t, cluster)
			return 0
		}
		for _, backend := range []string{"nftables", "iptables-nft"} {
			if *only != "" && *only != backend {
				continue
			}
			fmt.Printf("\n%s\n", backend)
			measureOverhead(cluster.NewNode(t), Backends[backend])
			if !*overhead {
				measure(cluster.NewNode(t), Backends[backend])
				measureCrowd(cluster.NewNode(t), Backends[backend])
			}
		}
		return 0
	})
}

func row(name, format string, args ...any) {
	fmt.Printf("  %-34s "+format+"\n", append([]any{name}, args...)...)
}

func compared(name string, took, baseline time.Duration, more string) {
	row(name, "%8.1f ms %7.2fx  %s", milliseconds(took), float64(took)/float64(baseline), more)
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

// calls returns the plugin's ADD, and the same for the plugin that does nothing.
func calls(n *Node) (ours, baseline Call) {
	config := maps.Clone(n.Config())
	config["type"] = "portmap"
	return Call{Config: n.Config()}, Call{Config: config, Binary: "/usr/lib/cni/portmap"}
}

func newPods(n *Node, count int, namespace string, spec Spec) (pods []*Pod) {
	for range count {
		pods = append(pods, n.NewPod(namespace, spec))
	}
	time.Sleep(500 * time.Millisecond)
	return pods
}

func verify(pods []*Pod, mode Mode) {
	for _, pod := range pods {
		Must(pod.Node.T, pod.Run().Is(mode))
	}
}

// timeAdds returns the median times of ADD and of its baseline, taken in turns.
func timeAdds(pods []*Pod) (took, baseline time.Duration) {
	ours, nothing := calls(pods[0].Node)
	var times, baselines []time.Duration
	for _, pod := range pods {
		baselines = append(baselines, pod.Must(nothing).Took)
		times = append(times, pod.Must(ours).Took)
		time.Sleep(50 * time.Millisecond)
	}
	return median(times), median(baselines)
}

func burst(pods []*Pod, call Call) time.Duration {
	var running sync.WaitGroup
	slots, began := make(chan struct{}, 16), time.Now()
	for _, pod := range pods {
		slots <- struct{}{}
		running.Go(func() {
			pod.Must(call)
			<-slots
		})
	}
	running.Wait()
	return time.Since(began)
}

// idle returns the agent's memory in MiB, and its percentage of a core over five of its sweeps.
func idle(agent *Agent) (mib, percent float64) {
	const window = 40 * time.Second
	time.Sleep(2 * time.Second)
	_, before := agent.Usage()
	time.Sleep(window)
	mib, after := agent.Usage()
	return mib, float64(after-before) / float64(window) * 100
}

// restart kills the agent, and times the next one until a ztunnel has its snapshot.
func restart(n *Node, agent *Agent, backend Env) (*Agent, time.Duration) {
	agent.Kill()
	began, z := time.Now(), n.ConnectZtunnel(nil)
	agent = n.LaunchAgent(backend)
	for z.Snapshots() == 0 {
		Must(n.T, Expect(time.Since(began) < time.Minute, "no snapshot after a restart"))
		time.Sleep(2 * time.Millisecond)
	}
	return agent, time.Since(began)
}

type kind struct {
	name, namespace string
	mode            Mode
}

func measure(n *Node, backend Env) {
	// The fixture turns protection off, and these figures are for the defaults.
	defaults := maps.Clone(backend)
	defaults["PROTECT_RULES"] = ""
	agent, z := n.StartAgent(defaults), n.StartZtunnel()
	sidecar, ambient := kind{"sidecar", n.Namespace(false), Sidecar}, kind{"ambient", n.Namespace(true), Ambient}
	measureAdd(n, kind{"excluded namespace", "kube-system", Free})
	measureAdd(n, kind{"outside the mesh", n.Namespace(false), Free})
	measureAdd(n, sidecar)
	baseline := measureAdd(n, ambient)
	sidecars, ambients := measureBurst(n, sidecar), measureBurst(n, ambient)

	mib, percent := idle(agent)
	row(fmt.Sprintf("Agent, idle with %d pods", 4*timedPods+2*burstPods), "%8.1f MiB %5.2f%% of a core", mib, percent)
	Must(n.T, z.Stop())
	agent, took := restart(n, agent, defaults)
	compared("Restart until the snapshot", took, baseline, "")

	// Only rules that are not protected can be flushed.
	agent.Kill()
	agent = n.StartAgent(backend)
	time.Sleep(2 * time.Second)
	measureHealing(n, sidecars, ambients)
	agent.Kill()
}

func measureAdd(n *Node, k kind) (baseline time.Duration) {
	pods := newPods(n, timedPods, k.namespace, Spec{Sidecar: k.mode == Sidecar})
	before := n.Requests()
	took, baseline := timeAdds(pods)
	compared("ADD, "+k.name, took, baseline, fmt.Sprintf("%.1f API requests", float64(n.Requests()-before)/timedPods))
	verify(pods, k.mode)
	return baseline
}

func measureBurst(n *Node, k kind) []*Pod {
	ours, nothing := calls(n)
	pods := newPods(n, burstPods, k.namespace, Spec{Sidecar: k.mode == Sidecar})
	baseline := burst(pods, nothing)
	compared(fmt.Sprintf("%d %s pods, 16 at a time", burstPods, k.name), burst(pods, ours), baseline, "")
	verify(pods, k.mode)
	return pods
}
