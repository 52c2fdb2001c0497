package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"

	. "istio-cni/test/internal/fixture"
)

const (
	gatedContainers = 200
	commits         = 5
	committedRules  = 8000
)

// measureOverhead measures what others pay for us: applications, the container runtime and kube-proxy.
func measureOverhead(n *Node, backend Env) {
	alone := measureCommit(n)
	defer n.StartAgent(backend).Kill()
	z := n.StartZtunnel()
	outside := n.NewPod(n.Namespace(false), Spec{}).Add()
	sidecar := n.NewPod(n.Namespace(false), Spec{Sidecar: true}).Add()
	ambient := n.NewPod(n.Namespace(true), Spec{}).Add()
	verify([]*Pod{outside}, Free)
	verify([]*Pod{sidecar}, Sidecar)
	verify([]*Pod{ambient}, Ambient)

	measurePackets(n, sidecar, ambient)
	runtime := startRuntime(n)
	defer runtime.Stop()
	// The gate answers for an excluded namespace at once, so that figure is the cost of NRI itself.
	measureGate(runtime, "excluded namespace", n.NewPod("kube-system", Spec{}))
	measureGate(runtime, "outside the mesh", outside)
	measureGate(runtime, "sidecar", sidecar)
	measureGate(runtime, "ambient", ambient)
	row(fmt.Sprintf("Slab for a commit of %d rules", committedRules), "%8.1f MiB, and %.1f MiB with no agent",
		measureCommit(n), alone)
	Must(n.T, z.Stop())
}

// startRuntime starts the library that containerd and CRI-O use for their end of NRI, and waits for the gate.
func startRuntime(n *Node) *adaptation.Adaptation {
	// The library logs each step, and an error because it was built without WASM.
	logrus.SetLevel(logrus.FatalLevel)
	socket, noPlugins := n.Root+"/run/nri/nri.sock", n.Root+"/none"
	Must(n.T, os.MkdirAll(filepath.Dir(socket), 0o755))
	synchronize := func(ctx context.Context, plugin adaptation.SyncCB) error {
		_, err := plugin(ctx, nil, nil)
		return err
	}
	update := func(context.Context, []*api.ContainerUpdate) ([]*api.ContainerUpdate, error) { return nil, nil }
	runtime, err := adaptation.New("containerd", "2.4.0", synchronize, update, adaptation.WithSocketPath(socket),
		adaptation.WithPluginPath(noPlugins), adaptation.WithPluginConfigPath(noPlugins))
	Must(n.T, err)
	Must(n.T, runtime.Start())
	missing := &Pod{Namespace: "default", Name: "missing", Netns: "/var/run/netns/missing"}
	Eventually(n.T, time.Minute, func() error {
		return Expect(createContainer(runtime, missing) != nil, "the gate lets a pod through that does not exist")
	})
	return runtime
}

func createContainer(runtime *adaptation.Adaptation, p *Pod) error {
	_, err := runtime.CreateContainer(context.Background(), &api.CreateContainerRequest{
		Pod: &api.PodSandbox{Id: p.ContainerID, Name: p.Name, Namespace: p.Namespace, Uid: p.UID,
			Linux: &api.LinuxPodSandbox{Namespaces: []*api.LinuxNamespace{{Type: "network", Path: p.Netns}}}},
		Container: &api.Container{Id: "app", PodSandboxId: p.ContainerID},
	})
	return err
}

// measureGate times the runtime's whole call. The gate is its only plugin.
func measureGate(runtime *adaptation.Adaptation, name string, pod *Pod) {
	times := make([]time.Duration, gatedContainers)
	for i := range times {
		// On a node the agent is asleep when a call comes.
		time.Sleep(5 * time.Millisecond)
		began := time.Now()
		Must(pod.Node.T, createContainer(runtime, pod))
		times[i] = time.Since(began)
	}
	row("NRI gate, "+name, "%8.2f ms median, %.2f ms least",
		milliseconds(median(times)), milliseconds(slices.Min(times)))
}

// measureCommit returns the median MiB by which unreclaimable slab rises during a commit like kube-proxy's.
// The figure is the whole machine's, and a subscriber to nftables in any of its namespaces raises it.
func measureCommit(n *Node) float64 {
	var chains, rules, deletions strings.Builder
	for i := range committedRules / 2 {
		fmt.Fprintf(&chains, ":SERVICE-%d - [0:0]\n", i)
		fmt.Fprintf(&rules, "-A SERVICE-%d -s %s -j RETURN\n", i, address(i))
		fmt.Fprintf(&rules, "-A SERVICE-%d -p tcp -j DNAT --to-destination %s:80\n", i, address(i))
		fmt.Fprintf(&deletions, "-X SERVICE-%d\n", i)
	}
	// Declaring a chain empties it.
	commit := func(lines string) {
		Run(n.T, n.NS, "*nat\n"+chains.String()+lines+"COMMIT\n", "iptables-nft-restore", "--noflush")
	}
	rises := make([]float64, commits)
	for i := range rises {
		// The kernel frees the last commit's rules in the background.
		time.Sleep(500 * time.Millisecond)
		rises[i] = slabRise(n.T, func() { commit(rules.String()) })
		commit(deletions.String())
	}
	slices.Sort(rises)
	return rises[commits/2]
}

func slabRise(t T, work func()) float64 {
	before, done := unreclaimableSlab(t), make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for peak := before; ; peak = max(peak, unreclaimableSlab(t)) {
		select {
		case <-done:
			return peak - before
		case <-time.After(200 * time.Microsecond):
		}
	}
}

func unreclaimableSlab(t T) (mib float64) {
	_, rest, _ := strings.Cut(Read("/proc/meminfo"), "SUnreclaim:")
	var kib float64
	_, err := fmt.Sscan(rest, &kib)
	Must(t, err)
	return kib / 1024
}
