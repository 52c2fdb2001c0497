package nodeagent

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

type object = kubetest.Object

// A rig is the whole agent, between stand-ins for the kernel, ztunnel, the installer and the API server.
type rig struct {
	*lifecycle
	*fakeNode
	t       *testing.T
	cluster *kubetest.Server
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// makeRig returns an agent that has not started. Two that share a run directory are on one node.
func makeRig(t *testing.T, cluster *kubetest.Server, runDir string) *rig {
	var set settings.Settings
	var flags pflag.FlagSet
	set.Flags(&flags)
	must(t, flags.Parse([]string{
		"--node-name=node", "--history-enabled=false", "--ambient-enabled", "--cni-agent-run-dir=" + runDir,
		"--ztunnel-uds-address=" + runDir + "/ztunnel.sock", "--health-port=0", "--monitoring-port=0", "--inspect-port=0",
	}))
	api, err := kube.New(&rest.Config{Host: cluster.URL}, set.Node)
	must(t, err)
	finder := sandbox.NewFinder(&netns.NS{}, nil)
	finder.Proc, finder.Mounts = t.TempDir(), t.TempDir()
	node := newFakeNode()
	r := &rig{t: t, cluster: cluster, fakeNode: node}
	r.lifecycle = newAgent(environment{
		log:       slog.New(slog.DiscardHandler),
		recentLog: &inspect.RecentLog{},
		set:       &set,
		api:       api,
		machine:   inspect.Machine{Backend: rules.Nftables},
		kernel:    node,
		finder:    finder,
		ztunnel:   node.peer,
		installer: node.files,
		hostRule:  node.rule,
	}, newQueue())
	r.setNamespace("")
	return r
}

// newRig returns a serving agent in which nothing runs by itself but the cache and the outboxes, so that a
// test decides when each pod is synced.
func newRig(t *testing.T) *rig {
	t.Parallel()
	r := makeRig(t, kubetest.Start(t), t.TempDir())
	r.background = newGroup(t.Context())
	t.Cleanup(r.background.stop)
	r.background.run(r.cache.Run)
	r.background.run(r.reconciler.sendPatches)
	r.background.run(r.reporter.sendEvents)
	kubetest.Eventually(t, "the cache is fresh", r.cache.Fresh)
	r.phase.set(phaseServing)
	return r
}

// setNamespace labels the namespace shop. If the agent is watching, it waits until the agent has heard of that.
func (r *rig) setNamespace(mode string) {
	labels := object{"istio.io/dataplane-mode": mode}
	r.cluster.Put("/api/v1/namespaces/shop", object{"metadata": object{"name": "shop", "labels": labels}})
	kubetest.Eventually(r.t, "the namespace is cached", func() bool {
		cached := r.cache.Namespace("shop")
		return !r.cache.Connected() || cached != nil && cached.Labels["istio.io/dataplane-mode"] == mode
	})
}

const (
	podUID  = "uid"
	podPath = "/api/v1/namespaces/shop/pods/cart"
)

var podAddr = netip.MustParseAddr("10.0.0.2")

// putPod makes or edits the pod shop/cart, and waits until the agent has heard of it.
func (r *rig) putPod(mode string, annotations object) {
	cache := r.cache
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

// sandbox returns the kernel of the sandbox whose container id is this one letter.
func (r *rig) sandbox(containerID string) *fakeKernel {
	return r.kernelOf(netns.ID{Ino: uint64(containerID[0])})
}

// A call is a request of the plugin's.
type call struct {
	*request
	op agentapi.Op
}

// newCall returns a request about that sandbox. It carries our own namespace, under the sandbox's id.
func (r *rig) newCall(op agentapi.Op, containerID string) call {
	ns, err := netns.Current()
	must(r.t, err)
	ns.ID = netns.ID{Ino: uint64(containerID[0])}
	named := agentapi.Sandbox{Namespace: "shop", Name: "cart", UID: podUID, ContainerID: containerID, Network: "pods"}
	req := &request{sandbox: named, ns: ns, asked: time.Now(), callerGone: func() bool { return false }}
	r.t.Cleanup(req.close)
	return call{req, op}
}

func (r *rig) answer(c call) agentapi.Reply {
	reply, finish := r.server.answerPlugin(r.t.Context(), agentapi.Request{Op: c.op}, c.request)
	finish()
	return reply
}

// expectCode makes a call, which must end with this CNI code.
func (r *rig) expectCode(c call, code uint) {
	r.t.Helper()
	if reply := r.answer(c); reply.Code != code || (reply.Error == "") != (code == 0) {
		r.t.Fatalf("%s gives %+v, want code %d", c.op, reply, code)
	}
}

func (r *rig) call(op agentapi.Op, containerID string) {
	r.t.Helper()
	r.expectCode(r.newCall(op, containerID), 0)
}

func (r *rig) sync() { r.reconciler.sync(r.t.Context(), podUID) }

func (r *rig) ask(op agentapi.Op) agentapi.Reply {
	question := agentapi.Request{Op: op, Sandbox: agentapi.Sandbox{Namespace: "shop", Name: "cart"}}
	return r.server.answerOperator(r.t.Context(), question)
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
