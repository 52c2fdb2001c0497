package nodeagent

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

// loseServer ends the watches, and has every read answered with this status.
func (r *rig) loseServer(status int) {
	r.cluster.AnswerReads(status)
	r.cluster.BreakWatches(true)
	kubetest.Eventually(r.t, "the cache is cut off", func() bool { return !r.cache.Connected() })
}

func (r *rig) regainServer() {
	r.cluster.AnswerReads(0)
	r.cluster.BreakWatches(false)
	kubetest.Eventually(r.t, "the cache is fresh", r.cache.Fresh)
}

func TestABusyServerIsNotAway(t *testing.T) {
	r := newRig(t)
	r.putPod("", nil)
	r.loseServer(http.StatusTooManyRequests)
	c := r.newCall(agentapi.Add, "a")
	if reply := r.answer(c); reply.Error == "" {
		t.Error("a stale cache has let the pod start outside the mesh")
	}
	if r.gate.Agent.IsKnownSafe(nri.Sandbox{Sandbox: c.sandbox}) {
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
			r.sync()
			r.putPod("ambient", nil)
			r.sync()
			r.expectState(agentapi.Captured)
			if got := r.ask(agentapi.Report).History.Pods[0].Gaps; len(got) != gaps {
				t.Errorf("the gaps are %+v", got)
			}
		})
	}
}

func TestARuntimeClassThatCannotBeReadShowsUntilItIs(t *testing.T) {
	r := newRig(t)
	r.background.run(r.reconciler.readRuntimeClasses)
	r.cluster.Put("/apis/node.k8s.io/v1/runtimeclasses/secure", object{"handler": "runsc"})
	r.cluster.AnswerReads(http.StatusServiceUnavailable)
	r.cluster.Put(podPath, object{
		"metadata": object{
			"namespace": "shop", "name": "cart", "uid": podUID, "labels": object{"istio.io/dataplane-mode": "ambient"},
		},
		"spec": object{"nodeName": "node", "runtimeClassName": "secure"},
	})
	kubetest.Eventually(t, "the pod is cached", func() bool { return r.cache.Pod(podUID) != nil })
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
			records := r.reconciler.sandboxes.Records
			// A file's time lags the clock by up to a tick.
			time.Sleep(20 * time.Millisecond)
			must(t, records.Save(podUID, record.Record{Sidecar: &rules.Sidecar{}}))
			r.sync()
			if len(records.UIDs()) != 1 {
				t.Fatal("the record of a pod that may be alive is gone")
			}

			r.regainServer()
			r.putPod("", sidecar(""))
			r.sync()
			r.cluster.Put(podPath, nil)
			kubetest.Eventually(t, "the deleted pod's record is gone", func() bool {
				r.sync()
				return len(records.UIDs()) == 0
			})
		})
	}
}
