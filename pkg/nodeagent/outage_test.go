package nodeagent

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

// loseServer ends the watches, and has every read answered with this status.
func (r *rig) loseServer(status int) {
	r.cluster.AnswerReads(status)
	r.cluster.BreakWatches(true)
	kubetest.Eventually(r.t, "the cache is cut off", func() bool { return !r.reconciler.cache.Connected() })
}

func (r *rig) regainServer() {
	r.cluster.AnswerReads(0)
	r.cluster.BreakWatches(false)
	kubetest.Eventually(r.t, "the cache is fresh", r.reconciler.cache.Fresh)
}

func TestABusyServerIsNotAway(t *testing.T) {
	r := newRig(t)
	r.putPod("", nil)
	r.loseServer(http.StatusTooManyRequests)
	c := r.newCall(agentapi.Add, "a")
	if reply := r.server.answer(t.Context(), c); reply.Error == "" {
		t.Error("a stale cache has let the pod start outside the mesh")
	}
	if (gateAgent{server: r.server}).KnowsEnough(nri.Sandbox{Sandbox: c.Sandbox}) {
		t.Error("the gate would let it start")
	}
}

func TestAPodThatAStaleCacheLeftOutHasAGap(t *testing.T) {
	for name, gaps := range map[string]int{"labelled in the outage": 1, "labelled after it": 0} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.putPod("", nil)
			r.loseServer(http.StatusServiceUnavailable)
			if gaps > 0 {
				r.setNamespace("ambient")
			}
			r.call(agentapi.Add, "a")
			r.regainServer()
			r.look()
			r.putPod("ambient", nil)
			r.look()
			r.expectState(agentapi.Captured)
			if got := r.ask(agentapi.Report).History.Pods[0].Gaps; len(got) != gaps {
				t.Errorf("the gaps are %+v", got)
			}
		})
	}
}

func TestAWatchThatEndsAfterTheTokenHasDiedHidesNoUninstall(t *testing.T) {
	for name, c := range map[string]struct {
		podDeleted bool
		want       decide.Departure
	}{"the account was deleted": {false, decide.Uninstall}, "the pod was force-deleted": {true, decide.Stay}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.putPod("", nil)
			set := *r.node.set
			set.Namespace, set.PodName = "shop", "cart"
			r.cluster.Put("/apis/apps/v1/namespaces/shop/daemonsets/istio-cni-node", object{})
			successor := &successorWatch{api: r.api, cache: r.reconciler.cache, set: &set}
			must(t, successor.ask(t.Context()))

			cache := r.reconciler.cache
			if c.podDeleted {
				r.cluster.Put(podPath, nil)
				kubetest.Eventually(t, "the pod has gone", func() bool { return cache.Pod(podUID) == nil })
			}
			r.loseServer(http.StatusUnauthorized)
			kubetest.Eventually(t, "the refusal is known", cache.HeardAllPods)
			kubetest.Eventually(t, "the departure is right", func() bool {
				must(t, successor.ask(t.Context()))
				got, _ := decide.Exit(successor.facts)
				return got == c.want
			})
		})
	}
}

func TestARuntimeClassThatCannotBeReadShowsUntilItIs(t *testing.T) {
	r := newRig(t)
	life := newGroup(t.Context())
	t.Cleanup(life.stop)
	life.run(r.reconciler.runtimes.run)
	r.cluster.Put("/apis/node.k8s.io/v1/runtimeclasses/secure", object{"handler": "runsc"})
	r.cluster.AnswerReads(http.StatusServiceUnavailable)
	r.cluster.Put(podPath, object{
		"metadata": object{
			"namespace": "shop", "name": "cart", "uid": podUID, "labels": object{"istio.io/dataplane-mode": "ambient"},
		},
		"spec": object{"nodeName": "node", "runtimeClassName": "secure"},
	})
	kubetest.Eventually(t, "the pod is cached", func() bool { return r.reconciler.cache.Pod(podUID) != nil })
	r.call(agentapi.Add, "a")
	if caveats := r.expectState(agentapi.Captured).Caveats; !strings.Contains(strings.Join(caveats, ""), "secure") {
		t.Errorf("the caveats are %q", caveats)
	}
	r.cluster.AnswerReads(0)
	kubetest.Eventually(t, "the pod is uncaptured", func() bool {
		return r.ask(agentapi.Status).Node.Pods[0].State == agentapi.Uncaptured
	})
}

func TestARecordOutlivesACacheThatHasNotHeardOfItsPod(t *testing.T) {
	for name, isCutOff := range map[string]bool{"the watch is closed": true, "the watch is silent": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			if isCutOff {
				r.loseServer(http.StatusServiceUnavailable)
			}
			records := r.dispatcher.sandboxes.Records
			// A file's time lags the clock by up to a tick.
			time.Sleep(20 * time.Millisecond)
			must(t, records.Save(podUID, record.Record{Sidecar: &rules.Sidecar{}}))
			r.look()
			if len(records.UIDs()) != 1 {
				t.Fatal("the record of a pod that may be alive is gone")
			}

			r.regainServer()
			r.putPod("", sidecar(""))
			r.look()
			r.cluster.Put(podPath, nil)
			kubetest.Eventually(t, "the deleted pod's record is gone", func() bool {
				r.look()
				return len(records.UIDs()) == 0
			})
		})
	}
}
