package nodeagent

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/kube/kubetest"
)

const daemonSetPath = "/apis/apps/v1/namespaces/istio-system/daemonsets/istio-cni-node"

// newCluster returns an API server that has the node, and the agent's DaemonSet and pod.
func newCluster(t *testing.T) *kubetest.Server {
	t.Parallel()
	cluster := kubetest.Start(t)
	cluster.Put("/api/v1/nodes/node", object{"metadata": object{"name": "node"}})
	cluster.Put("/api/v1/namespaces/istio-system/pods/own", object{
		"metadata": object{"namespace": "istio-system", "name": "own", "uid": "own"},
		"spec":     object{"containers": []object{{"image": "ours:1"}}},
	})
	setImage(cluster, "ours:1")
	return cluster
}

func setImage(cluster *kubetest.Server, image string) {
	pod := object{"spec": object{"containers": []object{{"image": image}}}}
	cluster.Put(daemonSetPath, object{"spec": object{"template": pod}})
}

// launch runs the whole agent. stop is the signal, and returns when the agent has left.
func (r *rig) launch() (stop func()) {
	r.set.PodName = "own"
	ctx, signal := context.WithCancel(r.t.Context())
	left := make(chan error, 1)
	go func() { left <- r.run(ctx) }()
	stop = sync.OnceFunc(func() {
		signal()
		must(r.t, <-left)
	})
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) awaitPhase(want phase) {
	r.t.Helper()
	kubetest.Eventually(r.t, "the agent is "+string(want), func() bool { return r.phase.get() == want })
}

func (r *rig) awaitReady() {
	r.t.Helper()
	kubetest.Eventually(r.t, "the agent is ready", func() bool { return r.health.WhyUnready() == nil })
}

// add is an ADD over the agent's socket. The pod's sandbox is the test's own namespace, at a path that a later
// agent can open.
func (r *rig) add() (kernel *fakeKernel, reply agentapi.Reply) {
	r.t.Helper()
	ns, err := netns.Current()
	must(r.t, err)
	defer ns.Close()
	named := agentapi.Sandbox{Namespace: "shop", Name: "cart", UID: podUID, ContainerID: "a", Path: "/var/run/netns/a"}
	request := agentapi.Request{Op: agentapi.Add, Sandbox: named}
	reply, err = agentapi.Call(r.set.RunDir, time.Now().Add(time.Minute), request, ns)
	must(r.t, err)
	return r.kernelOf(ns.ID), reply
}

// successor returns another agent on the same node, and the kernel of the sandbox that add makes.
func (r *rig) successor() (*rig, *fakeKernel) {
	next := makeRig(r.t, r.cluster, r.set.RunDir)
	must(r.t, os.Symlink("/proc/self/ns/net", next.finder.Mounts+"/a"))
	id, err := netns.IDOf("/proc/self/ns/net")
	must(r.t, err)
	return next, next.kernelOf(id)
}

// servingRig returns a running agent with one ambient pod.
func servingRig(t *testing.T) (r *rig, kernel *fakeKernel, stop func()) {
	r = makeRig(t, newCluster(t), t.TempDir())
	must(t, os.Symlink("/proc/self/ns/net", r.finder.Mounts+"/a"))
	stop = r.launch()
	r.awaitReady()
	r.putPod("ambient", nil)
	kernel, reply := r.add()
	if reply.Error != "" || kernel.rules().Ambient == nil {
		t.Fatalf("ADD gives %+v, and the rules %+v", reply, kernel.rules())
	}
	return r, kernel, stop
}

func TestAnAgentThatRestartsKnowsItsPodsBeforeZtunnelCanConnect(t *testing.T) {
	first, _, stop := servingRig(t)
	stop()
	second, kernel := first.successor()
	second.launch()
	kubetest.Eventually(t, "ztunnel can connect", func() bool { return netns.IsListening(second.set.ZtunnelSocket) })
	if second.peer.all()[podUID].NS == nil {
		t.Error("ztunnel's snapshot would lack the pod")
	}
	kubetest.Eventually(t, "the resync heals the pod", func() bool { return kernel.rules().Ambient != nil })
}

func TestWithASlowFirstListTheAgentHealsAndAdmitsNothing(t *testing.T) {
	first, _, stop := servingRig(t)
	stop()
	first.cluster.AnswerReads(http.StatusServiceUnavailable)
	second, kernel := first.successor()
	second.launch()
	kubetest.Eventually(t, "the pod is healed from its record", func() bool { return kernel.rules().Ambient != nil })
	_, reply := second.add()
	if !reply.Declined || second.files.syncs.Load() > 0 || !errors.Is(second.health.WhyUnready(), errNotListed) {
		t.Errorf("ADD gives %+v, with %d installs and the readiness %v",
			reply, second.files.syncs.Load(), second.health.WhyUnready())
	}

	first.cluster.AnswerReads(0)
	second.awaitReady()
	if _, reply := second.add(); reply.Error != "" {
		t.Errorf("ADD gives %+v", reply)
	}
}

func TestADisplacedAgentChangesNothingUntilTheOtherHasGone(t *testing.T) {
	first, kernel, _ := servingRig(t)
	second, _ := first.successor()
	stopSecond := second.launch()
	second.awaitReady()
	first.awaitPhase(phaseDisplaced)
	kubetest.Eventually(t, "its installer has stopped", func() bool {
		before := first.files.syncs.Load()
		time.Sleep(50 * time.Millisecond)
		return first.files.syncs.Load() == before
	})
	kernel.flush()
	first.putPod("ambient", object{"istio.io/edited": "true"})
	time.Sleep(100 * time.Millisecond)
	if kernel.rules().Ambient != nil {
		t.Error("the displaced agent has written rules")
	}

	stopSecond()
	kubetest.Eventually(t, "the first agent heals again", func() bool { return kernel.rules().Ambient != nil })
	if _, reply := first.add(); reply.Error != "" {
		t.Errorf("ADD gives %+v", reply)
	}
}

func TestTheAgentLeavesAsItsDaemonSetSays(t *testing.T) {
	type traces struct{ handedBack, uninstalled, keepsRules bool }
	for name, c := range map[string]struct {
		change func(*rig)
		want   traces
	}{
		"an upgrade":   {func(r *rig) { setImage(r.cluster, "ours:2") }, traces{keepsRules: true}},
		"a rollback":   {func(r *rig) { setImage(r.cluster, "istio:1") }, traces{handedBack: true, keepsRules: true}},
		"an uninstall": {func(r *rig) { r.cluster.Put(daemonSetPath, nil) }, traces{uninstalled: true, keepsRules: true}},
		"an uninstall that releases pods": {func(r *rig) {
			r.set.ReleaseOnUninstall = true
			r.cluster.Put(daemonSetPath, nil)
		}, traces{uninstalled: true}},
	} {
		t.Run(name, func(t *testing.T) {
			r, kernel, stop := servingRig(t)
			c.change(r)
			stop()
			got := traces{r.files.handedBack.Load(), r.files.uninstalled.Load(), kernel.rules().Ambient != nil}
			movedToIptables := kernel.handedBackTo != "" && r.rule.handedBack.Load()
			if got != c.want || movedToIptables != c.want.handedBack || r.rule.removed.Load() == c.want.keepsRules {
				t.Errorf("got %+v, with rules moved: %t, and the probe rule removed: %t",
					got, movedToIptables, r.rule.removed.Load())
			}
		})
	}
}

// An agent that waits for its list has put the probe rule into its own form, which Istio would never remove.
func TestAnAgentThatHasListedNoPodsLeavesNoProbeRuleOfOurs(t *testing.T) {
	type traces struct{ handedBack, removed bool }
	one := []netip.Addr{podAddr}
	for name, c := range map[string]struct {
		change func(*rig)
		probed []netip.Addr
		want   traces
	}{
		"an upgrade":            {func(r *rig) { setImage(r.cluster, "ours:2") }, one, traces{}},
		"a rollback":            {func(r *rig) { setImage(r.cluster, "istio:1") }, one, traces{true, false}},
		"an uninstall":          {func(r *rig) { r.cluster.Put(daemonSetPath, nil) }, one, traces{}},
		"an uninstall, no pods": {func(r *rig) { r.cluster.Put(daemonSetPath, nil) }, nil, traces{false, true}},
	} {
		t.Run(name, func(t *testing.T) {
			r := makeRig(t, newCluster(t), t.TempDir())
			r.rule.inKernel = c.probed
			r.cluster.BreakWatches(true)
			stop := r.launch()
			r.awaitPhase(phaseWaiting)
			c.change(r)
			stop()
			got := traces{r.rule.handedBack.Load(), r.rule.removed.Load()}
			if got != c.want || r.rule.Empty() != (c.probed == nil) {
				t.Errorf("got %+v, and the rule covers %v", got, r.rule.byPod)
			}
		})
	}
}

func TestTheOperatorsQuestionsAndTheMetricsAreAnswered(t *testing.T) {
	r, _, _ := servingRig(t)
	kubetest.Eventually(t, "the pod is counted", func() bool {
		scrape := httptest.NewRecorder()
		r.metrics.handler().ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		return strings.Contains(scrape.Body.String(), `istio_cni_pods{mode="ambient",state="captured"} 1`)
	})
	reply, err := agentapi.Call(r.set.RunDir, time.Now().Add(time.Minute), agentapi.Request{Op: agentapi.Explain,
		Sandbox: agentapi.Sandbox{Namespace: "shop", Name: "cart"}}, nil)
	if err != nil || reply.Pod == nil || reply.Pod.State != agentapi.Captured {
		t.Errorf("explain gives %+v, %v", reply, err)
	}
}

func TestAnAgentWithNoListLeavesTheNodeToTheAgentThatHasIt(t *testing.T) {
	first, _, stopFirst := servingRig(t)
	first.cluster.AnswerReads(http.StatusServiceUnavailable)
	second, kernel := first.successor()
	second.launch()
	time.Sleep(2 * listWait)
	if second.rule.applies.Load() > 0 || kernel.rules().Ambient != nil || second.health.WhyUnready() == nil {
		t.Fatal("the second agent has changed the kernel, or is ready")
	}
	stopFirst()
	kubetest.Eventually(t, "the second agent heals the pod", func() bool { return kernel.rules().Ambient != nil })
}

func TestADisplacedAgentHandsZtunnelAndItsSandboxesOver(t *testing.T) {
	first, _, _ := servingRig(t)
	conn, err := net.Dial("unixpacket", first.set.ZtunnelSocket)
	must(t, err)
	defer func() { _ = conn.Close() }()
	kubetest.Eventually(t, "ztunnel is connected", func() bool { return first.peer.Connections() == 1 })
	second, _ := first.successor()
	second.launch()
	kubetest.Eventually(t, "the first agent has let go", func() bool {
		return first.peer.Connections() == 0 && len(first.reconciler.pods.uids()) == 0
	})
	if reply := first.ask(agentapi.Status); reply.Error == "" {
		t.Errorf("an agent that holds no pod answers for the node: %+v", reply.Node)
	}
}

func TestAnExitWaitsForAQuestionThatHoldsAPod(t *testing.T) {
	r, _, stop := servingRig(t)
	p, err := r.reconciler.pods.lock(t.Context(), podUID)
	must(t, err)
	var question sync.WaitGroup
	question.Go(func() {
		defer r.reconciler.pods.unlock(p)
		time.Sleep(time.Second)
		if p.slot.Current() == nil {
			t.Error("the sandbox was closed under its lock")
		}
	})
	stop()
	question.Wait()
}
