package nodeagent

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/nodeagent/zds"
)

func (r *rig) expectGaps(want ...agentapi.GapCause) {
	r.t.Helper()
	var got []agentapi.GapCause
	for _, pod := range r.ask(agentapi.Report).History.Pods {
		for _, gap := range pod.Gaps {
			got = append(got, gap.Cause)
		}
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("the gaps are %q, want %q", got, want)
	}
}

// putJob makes or edits shop/cart as a pod in that phase, which has an address unless it is pending.
func (r *rig) putJob(phase string) {
	status := object{"phase": phase, "podIPs": []object{{"ip": podAddr}}}
	if phase == "Pending" {
		status = object{"phase": phase}
	}
	r.cluster.Put(podPath, object{
		"metadata": object{"namespace": "shop", "name": "cart", "uid": podUID},
		"spec":     object{"nodeName": "node"},
		"status":   status,
	})
}

func (r *rig) syncJob(phase string) {
	kubetest.Eventually(r.t, "the pod is "+phase, func() bool {
		obj := r.cache.Pod(podUID)
		return obj != nil && obj.Status.Phase == phase
	})
	r.sync()
}

func TestAShortJobHasAGapOnlyIfItBelongedInTheMeshAndWasNotCaptured(t *testing.T) {
	for name, c := range map[string]struct {
		namespace string
		run       func(*rig)
		want      []agentapi.GapCause
	}{
		"captured":         {"ambient", func(r *rig) { r.call(agentapi.Add, "a"); r.call(agentapi.Del, "a") }, nil},
		"outside the mesh": {"", func(*rig) {}, nil},
		"missed":           {"ambient", func(*rig) {}, []agentapi.GapCause{agentapi.GapMissed}},
		"on stale labels": {"", func(r *rig) {
			r.loseServer(http.StatusServiceUnavailable)
			r.setNamespace("ambient")
			r.call(agentapi.Add, "a")
			r.call(agentapi.Del, "a")
			r.regainServer()
		}, []agentapi.GapCause{agentapi.GapMissed}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.setNamespace(c.namespace)
			kubetest.Eventually(t, "the namespace is labelled", func() bool {
				namespace := r.cache.Namespace("shop")
				return namespace != nil && namespace.Labels["istio.io/dataplane-mode"] == c.namespace
			})
			r.putJob("Pending")
			r.syncJob("Pending")
			c.run(r)
			r.putJob("Succeeded")
			r.syncJob("Succeeded")
			r.sync()
			r.expectGaps(c.want...)
		})
	}
}

// In an outage of the API server, a Job's DEL comes long before the status that shows that it has run.
func TestACapturedJobThatIsReportedOnlyToTheNextAgentHasNoGap(t *testing.T) {
	r := newRig(t)
	r.setNamespace("ambient")
	r.putJob("Pending")
	r.syncJob("Pending")
	r.call(agentapi.Add, "a")
	r.call(agentapi.Del, "a")
	r.reconciler.dropPods(t.Context())

	must(t, r.reconciler.findSandboxes(t.Context()))
	r.expectState(agentapi.Waiting)
	r.putJob("Succeeded")
	r.syncJob("Succeeded")
	r.expectGaps()
	if left := r.reconciler.sandboxes.Records.UIDs(); len(left) > 0 {
		t.Errorf("the records of %q are left", left)
	}
}

func TestATimeWithoutZtunnelIsAnOutageAndNoGap(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	r.peer.refusal = zds.ErrNoZtunnel
	r.sync()
	r.reporter.about(podUID).changedAt = time.Now().Add(-2 * transientLimit)
	r.sync()
	r.expectWrite("events", `"reason":"NoZtunnel"`)
	r.peer.refusal = nil
	r.sync()
	r.expectGaps()
	if outages := r.ask(agentapi.Report).History.Outages; len(outages) != 1 || outages[0].Until.IsZero() {
		t.Errorf("the outages are %v", outages)
	}
}

func TestAnOutageGoesOnAfterARestartUntilZtunnelIsBack(t *testing.T) {
	for name, want := range map[string]int{"ztunnel went first": 1, "ztunnel has yet to reconnect": 0} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.putPod("ambient", nil)
			r.call(agentapi.Add, "a")
			r.peer.refusal = zds.ErrNoZtunnel
			if want > 0 {
				r.sync()
			}
			// The next agent knows nothing of what ztunnel has served.
			r.reconciler.pods.peek(podUID).capture.wasServed = false
			r.sync()
			back := time.Now()
			r.peer.refusal = nil
			r.sync()
			outages := r.ask(agentapi.Report).History.Outages
			if len(outages) != want || want > 0 && outages[0].Until.Before(back) {
				t.Errorf("ztunnel was back at %v, and the outages are %v", back, outages)
			}
		})
	}
}

func TestAPodThatLeavesHasAGapEvenIfItsStartWasNeverSaved(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	// This is what the next agent finds after a kill: the record, and no history.
	r.reporter.loadHistory()
	r.putPod("none", nil)
	r.sync()
	r.sync()
	r.expectGaps(agentapi.GapLeft)
}

func TestASidecarThatCapturesNothingIsBypassed(t *testing.T) {
	r := newRig(t)
	const traffic = "traffic.sidecar.istio.io/"
	r.putPod("", object{
		"sidecar.istio.io/status": "{}", traffic + "includeInboundPorts": "", traffic + "includeOutboundIPRanges": "",
	})
	r.call(agentapi.Add, "a")
	r.expectState(agentapi.Bypassed)
	r.expectGaps(agentapi.GapBypassed)
	r.expectWrite("events", "PartlyCaptured", "capture no traffic")
}

func TestAPodThatIsHeldBackWaitsAndSaysWhy(t *testing.T) {
	r := newRig(t)
	r.setNamespace("ambient")
	r.putJob("Pending")
	r.syncJob("Pending")
	r.peer.refusal = zds.ErrNoZtunnel
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrTryAgainLater)
	if status := r.expectState(agentapi.Waiting); !strings.Contains(status.Problem, "no ztunnel") {
		t.Errorf("the pod is %+v", status)
	}
	if history := r.ask(agentapi.Report).History; len(history.Outages)+len(history.Counts) > 0 {
		t.Errorf("a pod that never ran has left %+v", history)
	}
}

func TestAPodThatWasUnknownForLongHasAGapAfterItHasGone(t *testing.T) {
	for length, want := range map[time.Duration][]agentapi.GapCause{time.Minute: nil, time.Hour: {"unknown"}} {
		t.Run(length.String(), func(t *testing.T) {
			r := newRig(t)
			r.putPod("ambient", nil)
			must(t, r.reconciler.findSandboxes(t.Context()))
			r.expectState(agentapi.Unknown)
			r.reporter.about(podUID).changedAt = time.Now().Add(-length)
			r.sync()
			r.cluster.Put(podPath, nil)
			kubetest.Eventually(t, "the pod has gone", func() bool { return r.cache.Pod(podUID) == nil })
			r.sync()
			r.expectGaps(want...)
		})
	}
}

func TestARunningPodThatJoinsWhileTheAgentIsCutOffHasAGap(t *testing.T) {
	for name, want := range map[string][]agentapi.GapCause{"in the outage": {agentapi.GapMissed}, "after it": nil} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.putPod("", nil)
			r.call(agentapi.Add, "a")
			r.loseServer(http.StatusServiceUnavailable)
			if want != nil {
				r.setNamespace("ambient")
			}
			r.sync()
			r.regainServer()
			r.sync()
			r.putPod("ambient", nil)
			r.sync()
			r.expectState(agentapi.Captured)
			r.expectGaps(want...)
		})
	}
}
