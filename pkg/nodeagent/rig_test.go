package nodeagent

import (
	"context"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

type object = kubetest.Object

// A rig is the agent's own parts, between stand-ins for the kernel, ztunnel and the API server. Nothing
// runs by itself but the cache and the outboxes: a test gives each pod its turn.
type rig struct {
	*agent
	t       *testing.T
	cluster *kubetest.Server
	peers   *fakePeers
	kernels map[netns.ID]*fakeKernel
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	var set settings.Settings
	var flags pflag.FlagSet
	set.Flags(&flags)
	must(t, flags.Parse([]string{"--node-name=node", "--ambient-enabled", "--cni-agent-run-dir=" + t.TempDir()}))
	r := &rig{t: t, cluster: kubetest.Start(t), kernels: map[netns.ID]*fakeKernel{}}
	api, err := kube.New(&rest.Config{Host: r.cluster.URL}, set.Node)
	must(t, err)
	own, err := netns.Current()
	must(t, err)
	t.Cleanup(own.Close)

	r.agent = newAgent(slog.New(slog.DiscardHandler), &node{set: &set, own: own, backend: rules.Nftables}, api)
	r.peers = &fakePeers{workloads: map[string]zds.Workload{}, probed: map[string][]netip.Addr{}}
	r.reconciler.ztunnel, r.reconciler.probes = r.peers, fakeProbes{r.peers}
	r.dispatcher.sandboxes.NewKernel = func(ns *netns.NS, _ func()) sandbox.Kernel { return r.kernels[ns.ID] }

	r.setNamespace("")
	life := newGroup(t.Context())
	t.Cleanup(life.stop)
	life.run(r.reconciler.cache.Run)
	life.run(r.reconciler.reporter.patches.Run)
	life.run(r.reconciler.reporter.events.Run)
	kubetest.Eventually(t, "the cache is fresh", r.reconciler.cache.Fresh)
	r.reconciler.listed.Store(true)
	close(r.server.ready)
	return r
}

func (r *rig) setNamespace(mode string) {
	labels := object{"istio.io/dataplane-mode": mode}
	r.cluster.Put("/api/v1/namespaces/shop", object{"metadata": object{"name": "shop", "labels": labels}})
}

const (
	podUID  = "uid"
	podPath = "/api/v1/namespaces/shop/pods/cart"
)

var podAddr = netip.MustParseAddr("10.0.0.2")

// putPod makes or edits the pod shop/cart, and waits until the agent has heard of it.
func (r *rig) putPod(mode string, annotations object) {
	cache := r.reconciler.cache
	before := cache.Pod(podUID)
	r.cluster.Put(podPath, object{
		"metadata": object{
			"namespace": "shop", "name": "cart", "uid": podUID,
			"labels": object{"istio.io/dataplane-mode": mode}, "annotations": annotations,
		},
		"spec":   object{"nodeName": "node", "containers": []object{{"name": "istio-proxy"}}},
		"status": object{"phase": "Running", "podIPs": []object{{"ip": podAddr}}},
	})
	kubetest.Eventually(r.t, "the pod is cached", func() bool { return cache.Pod(podUID) != before })
}

func sidecar(excludedPorts string) object {
	return object{"sidecar.istio.io/status": "{}", "traffic.sidecar.istio.io/excludeOutboundPorts": excludedPorts}
}

// kernel returns that of the sandbox whose container id is this one letter.
func (r *rig) kernel(containerID string) *fakeKernel {
	id := netns.ID{Ino: uint64(containerID[0])}
	if r.kernels[id] == nil {
		r.kernels[id] = &fakeKernel{}
	}
	return r.kernels[id]
}

// newCall returns a request about that sandbox. It carries our own namespace, under the sandbox's id.
func (r *rig) newCall(op agentapi.Op, containerID string) *call {
	r.kernel(containerID)
	ns, err := netns.Current()
	must(r.t, err)
	r.t.Cleanup(ns.Close)
	ns.ID = netns.ID{Ino: uint64(containerID[0])}
	named := agentapi.Sandbox{Namespace: "shop", Name: "cart", UID: podUID, ContainerID: containerID, Network: "pods"}
	return &call{
		Request:    agentapi.Request{Op: op, Sandbox: named},
		ns:         ns,
		asked:      time.Now(),
		callerGone: func() bool { return false },
		reply:      func(agentapi.Reply) {},
	}
}

// expectCode makes a call, which must end with this CNI code.
func (r *rig) expectCode(c *call, code uint) {
	r.t.Helper()
	if reply := r.server.answer(r.t.Context(), c); reply.Code != code || (reply.Error == "") != (code == 0) {
		r.t.Fatalf("%s gives %+v, want code %d", c.Op, reply, code)
	}
}

func (r *rig) call(op agentapi.Op, containerID string) {
	r.t.Helper()
	r.expectCode(r.newCall(op, containerID), 0)
}

func (r *rig) look() { r.dispatcher.look(r.t.Context(), podUID) }

func (r *rig) ask(op agentapi.Op) agentapi.Reply {
	return r.operator.answer(r.t.Context(), r.newCall(op, "?").Request)
}

func (r *rig) expectState(want agentapi.State) agentapi.PodStatus {
	r.t.Helper()
	status := r.ask(agentapi.Status).Node.Pods[0]
	if status.State != want {
		r.t.Fatalf("the pod is %+v, want %s", status, want)
	}
	return status
}

func (r *rig) expectWrite(words ...string) {
	r.t.Helper()
	kubetest.Eventually(r.t, "a write has "+words[len(words)-1], func() bool { return r.cluster.Wrote(words...) })
}

// A fakeKernel holds a capture, and compares it as the real one compares rules.
type fakeKernel struct {
	sandbox.Kernel
	holds  rules.Capture
	broken error
	ownNAT bool
}

func (k *fakeKernel) Check(_ context.Context, c rules.Capture) (rules.Drift, error) {
	switch {
	case reflect.DeepEqual(k.holds, c):
		return rules.InPlace, nil
	case k.holds == rules.Capture{}:
		return rules.Missing, nil
	}
	return rules.Changed, nil
}

func (k *fakeKernel) Apply(ctx context.Context, c rules.Capture) (rules.Drift, error) {
	drift, _ := k.Check(ctx, c)
	if k.broken == nil {
		k.holds = c
	}
	return drift, k.broken
}

func (k *fakeKernel) Remove(ctx context.Context) error {
	_, err := k.Apply(ctx, rules.Capture{})
	return err
}

func (k *fakeKernel) Captures(context.Context, rules.Capture) (bool, error) {
	return k.holds != rules.Capture{}, nil
}

func (k *fakeKernel) Addresses() ([]netip.Addr, error) { return []netip.Addr{podAddr}, nil }
func (k *fakeKernel) HasAmbientRouting() (bool, error) { return k.holds.Ambient != nil, nil }
func (k *fakeKernel) State() redirect.State            { return redirect.State{OwnNAT: k.ownNAT, Watched: true} }
func (k *fakeKernel) Close()                           {}

// fakePeers are a ztunnel that gives one answer to everything, and the probe rule's addresses.
type fakePeers struct {
	mu        sync.Mutex
	answer    error
	workloads map[string]zds.Workload
	probed    map[string][]netip.Addr
}

func (f *fakePeers) Set(w zds.Workload) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.workloads[w.UID] = w
}

func (f *fakePeers) Remove(uid string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.workloads, uid)
}

func (f *fakePeers) Served(string) error                { return f.answer }
func (f *fakePeers) Wait(context.Context, string) error { return f.answer }

// serves returns the container id of the sandbox that both have, or "".
func (f *fakePeers) serves() string {
	ns := f.workloads[podUID].NS
	if ns == nil || len(f.probed[podUID]) == 0 {
		return ""
	}
	return string(rune(ns.ID.Ino))
}

type fakeProbes struct{ *fakePeers }

func (f fakeProbes) Set(_ context.Context, uid string, addrs []netip.Addr) error {
	f.probed[uid] = addrs
	return nil
}
