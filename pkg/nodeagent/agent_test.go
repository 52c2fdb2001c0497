package nodeagent

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/rules"
)

var noRules rules.Capture

func TestAnAmbientPodFromAddToDel(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	if r.sandbox("a").holds.Ambient == nil || r.serves() != "a" {
		t.Fatalf("ADD has returned with the rules %v and the workloads %v", r.sandbox("a").holds, r.peer.all())
	}
	r.expectState(agentapi.Captured)
	r.expectWrite("PATCH", `"ambient.istio.io/redirection":"enabled"`)

	r.call(agentapi.Del, "b")
	r.expectState(agentapi.Captured)
	r.call(agentapi.Del, "a")
	r.expectState(agentapi.Waiting)
	if records := r.reconciler.sandboxes.Records.UIDs(); len(r.peer.all()) > 0 || len(records) > 0 {
		t.Errorf("DEL has left %v and %v", r.peer.all(), records)
	}
}

func TestARefusedAddHoldsNothing(t *testing.T) {
	r := newRig(t)
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrTryAgainLater)
	r.putPod("", sidecar("http"))
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrInvalidNetworkConfig)
	r.putPod("ambient", nil)
	r.peer.refusal = zds.ErrNoZtunnel
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrTryAgainLater)
	r.peer.refusal, r.sandbox("b").broken = nil, errors.New("no such module")
	r.expectCode(r.newCall(agentapi.Add, "b"), types.ErrInternal)
	if len(r.peer.all()) > 0 || !r.rule.Empty() || r.cluster.Wrote("redirection") {
		t.Errorf("it has left %v and %v, or an annotation", r.peer.all(), r.rule.byPod)
	}
}

func TestTheNewestSandboxWins(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	overtaken := r.newCall(agentapi.Add, "a")
	r.call(agentapi.Add, "b")
	abandoned := r.newCall(agentapi.Add, "c")
	abandoned.callerGone = func() bool { return true }
	deleted := r.newCall(agentapi.Add, "d")
	r.call(agentapi.Del, "d")
	for _, stale := range []call{overtaken, abandoned, deleted} {
		r.expectCode(stale, types.ErrTryAgainLater)
		if got := r.serves(); got != "b" {
			t.Fatalf("after the ADD of %s, ztunnel has %q", stale.sandbox.ContainerID, got)
		}
	}
}

func TestGCSparesWhatCameAfterItsList(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	early := r.newCall(agentapi.GC, "x")
	r.call(agentapi.Add, "a")
	r.expectCode(early, 0)
	r.expectState(agentapi.Captured)
	r.call(agentapi.GC, "x")
	r.expectState(agentapi.Waiting)
}

func TestAStaleCacheNeverSaysOutside(t *testing.T) {
	r := newRig(t)
	r.putPod("", nil)
	r.cluster.BreakWatches(true)
	kubetest.Eventually(t, "the cache is stale", func() bool { return !r.cache.Connected() })
	r.setNamespace("ambient")
	r.call(agentapi.Add, "a")
	if r.sandbox("a").holds.Ambient == nil {
		t.Error("the pod has started uncaptured")
	}
}

func TestJoiningIsNoGapAndLeavingIsOne(t *testing.T) {
	r := newRig(t)
	r.putPod("", nil)
	r.call(agentapi.Add, "a")
	r.expectState(agentapi.Outside)
	r.putPod("ambient", nil)
	r.expectState(agentapi.Uncaptured)
	r.sync()
	r.expectState(agentapi.Captured)
	if gaps := r.ask(agentapi.Report).History.Pods[0].Gaps; len(gaps) > 0 {
		t.Errorf("joining has left the gaps %v", gaps)
	}

	r.putPod("", object{"ambient.istio.io/redirection": "enabled"})
	r.sync()
	r.expectWrite("PATCH", `"ambient.istio.io/redirection":null`)
	if r.sandbox("a").holds != noRules || r.serves() != "" || r.cluster.Wrote("events") {
		t.Errorf("leaving has left %v, %v or an Event", r.sandbox("a").holds, r.peer.all())
	}
	r.expectGaps(agentapi.GapLeft)
}

func TestAFlushIsSeenHealedAndReported(t *testing.T) {
	r := newRig(t)
	r.putPod("", sidecar("80"))
	r.call(agentapi.Add, "a")
	kernel := r.sandbox("a")
	kernel.holds, kernel.ownNAT, kernel.broken = noRules, true, errors.New("busy")
	r.expectState(agentapi.Uncaptured)
	r.sync()
	kernel.broken = nil
	r.sync()

	status := r.expectState(agentapi.Captured)
	r.expectWrite("events", `"reason":"Healed"`)
	gaps := r.ask(agentapi.Report).History.Pods[0].Gaps
	if len(gaps) != 1 || gaps[0].Cause != "missing" || gaps[0].Ended.IsZero() {
		t.Errorf("the gaps are %+v", gaps)
	}
	if len(status.Caveats) != 1 || len(status.Exemptions) != 1 {
		t.Errorf("its own NAT or its excluded port does not show in %+v", status)
	}
}

func TestASandboxKeepsTheSidecarCaptureThatItWasAddedWith(t *testing.T) {
	r := newRig(t)
	r.putPod("", sidecar("80"))
	r.call(agentapi.Add, "a")
	for _, edit := range []object{sidecar("443"), sidecar("bad"), nil} {
		r.putPod("ambient", edit)
		r.sync()
		explained := r.ask(agentapi.Explain).Pod
		held := r.sandbox("a").holds.Sidecar
		if held == nil || held.ExcludeOutboundPorts[0].First != 80 || !explained.Edited {
			t.Errorf("after the edit %v it has %+v, explained as %+v", edit, held, explained)
		}
	}
}

func TestCheckFailsOnlyForAPodThatIsNotCaptured(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	kernel := r.sandbox("a")
	r.peer.refusal, kernel.holds = zds.ErrNoZtunnel, noRules
	r.call(agentapi.Check, "a")
	kernel.broken = errors.New("busy")
	r.call(agentapi.Check, "a")
	kernel.holds = noRules
	r.expectCode(r.newCall(agentapi.Check, "a"), agentapi.CodeDrift)
}

func TestTheGatePassesACapturedPodWithoutZtunnel(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	gate := r.gate.Agent
	named := nri.Sandbox{Sandbox: r.newCall(agentapi.Add, "a").sandbox}
	named.Path = "/nowhere"
	if gate.Capture(t.Context(), named) == nil || gate.IsKnownSafe(named) {
		t.Error("a sandbox that the agent cannot open was let through")
	}
	r.call(agentapi.Add, "a")
	if !gate.IsKnownSafe(named) {
		t.Error("a slow agent would refuse it")
	}
	r.peer.refusal = zds.ErrNoZtunnel
	must(t, gate.Capture(t.Context(), named))
}

func TestARefusedAnnotationShows(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.cluster.AnswerWrites(http.StatusForbidden)
	r.call(agentapi.Add, "a")
	kubetest.Eventually(t, "the pod is unserved", func() bool {
		return r.ask(agentapi.Status).Node.Pods[0].State == agentapi.Unserved
	})
	r.cluster.AnswerWrites(0)
	r.sync()
	r.expectWrite("events", `"reason":"AnnotationRefused"`)
}

func TestADeletedPodIsForgotten(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	r.cluster.Put(podPath, nil)
	kubetest.Eventually(t, "the pod has gone", func() bool { return r.cache.Pod(podUID) == nil })
	r.sync()
	if len(r.reconciler.pods.uids()) > 0 || len(r.peer.all()) > 0 || len(r.ask(agentapi.Report).History.Pods) > 0 {
		t.Errorf("the agent still has %v and %v", r.reconciler.pods.uids(), r.peer.all())
	}
}

func TestAStatusBetweenAPodsDeletionAndItsSyncLosesNothing(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.sync()
	if r.rule.Empty() {
		t.Fatal("the probe rule lacks a pod whose sandbox is not known")
	}
	r.cluster.Put(podPath, nil)
	kubetest.Eventually(t, "the pod has gone", func() bool { return r.cache.Pod(podUID) == nil })
	r.ask(agentapi.Status)
	r.sync()
	if !r.rule.Empty() || len(r.reconciler.pods.uids()) > 0 {
		t.Errorf("the probe rule still has %v, and the table %v", r.rule.byPod, r.reconciler.pods.uids())
	}
	r.expectGaps(agentapi.GapMissed)
}

func TestLivenessFailsOnlyWhenTheAgentsOwnWorkStops(t *testing.T) {
	r := newRig(t)
	r.cluster.BreakWatches(true)
	must(t, r.health.whyDead(time.Now()))
	later := time.Now().Add(2 * stuckAfter)
	if r.health.whyDead(later) == nil {
		t.Error("it lives with its queues standing still")
	}
	for _, lane := range []*lane{r.queue.urgent, r.queue.routine} {
		lane.moved.Store(&later)
	}
	must(t, r.health.whyDead(later))
	_, err := r.reconciler.pods.lock(t.Context(), podUID)
	must(t, err)
	if r.health.whyDead(later) == nil {
		t.Error("it lives with a pod stuck")
	}
}

func TestTheReadOnlyPortTakesNoRequestOfThePlugins(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	for target, want := range map[string]string{
		"GET /v1/explain?namespace=shop&name=cart": `"mode":"ambient"`,
		"GET /v1/del":     "not found",
		"POST /v1/status": "Not Allowed",
	} {
		method, path, _ := strings.Cut(target, " ")
		answer := httptest.NewRecorder()
		r.server.inspectHandler().ServeHTTP(answer, httptest.NewRequest(method, path, nil))
		if !strings.Contains(answer.Body.String(), want) {
			t.Errorf("%s gives %s", target, answer.Body)
		}
	}
}

func TestASlowAgentLetsAKnownPodOutsideTheMeshStart(t *testing.T) {
	r := newRig(t)
	gate := r.gate.Agent
	named := nri.Sandbox{Sandbox: r.newCall(agentapi.Add, "a").sandbox}
	if gate.IsKnownSafe(named) {
		t.Error("a pod that the agent has not heard of would start")
	}
	r.putPod("", nil)
	if !gate.IsKnownSafe(named) {
		t.Error("a hanging API server would keep the pod from starting")
	}
}

func TestAnImageThatAWebhookRewroteIsNoOtherRepository(t *testing.T) {
	r := newRig(t)
	setDaemonSet := func(generation, image string) {
		r.cluster.Put("/apis/apps/v1/namespaces/istio-system/daemonsets/istio-cni-node", object{
			"metadata": object{"annotations": object{"deprecated.daemonset.template.generation": generation}},
			"spec":     object{"template": object{"spec": object{"containers": []object{{"image": image}}}}},
		})
	}
	r.cluster.Put("/api/v1/namespaces/istio-system/pods/own", object{
		"metadata": object{"namespace": "istio-system", "name": "own", "labels": object{"pod-template-generation": "1"}},
		"spec":     object{"containers": []object{{"image": "mirror/ours:1"}}},
	})
	cache := r.cache
	kubetest.Eventually(t, "its pod is cached", func() bool { return len(cache.Pods()) == 1 })
	r.set.PodName = "own"
	poller := daemonSetPoller{api: r.api, cache: cache, set: r.set}
	for i, c := range []struct {
		image string
		want  decide.Departure
	}{{"ours:1", decide.Stay}, {"ours:2", decide.Stay}, {"istio:1", decide.HandBack}} {
		setDaemonSet(strconv.Itoa(i+1), c.image)
		must(t, poller.readExitFacts(t.Context(), nil))
		if got, why := decide.Exit(poller.exit); got != c.want {
			t.Errorf("with %s next it chooses %d, because %s", c.image, got, why)
		}
	}
}

func TestAStrayChainOfIstiosIsNoGap(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	r.sandbox("a").drift = rules.Foreign
	r.sync()
	r.expectWrite("events", `"reason":"Healed"`)
	if gaps := r.ask(agentapi.Report).History.Pods[0].Gaps; len(gaps) > 0 {
		t.Errorf("the gaps are %+v", gaps)
	}
}

func TestASecondProblemGetsItsEventOnceTheFirstIsAMinuteOld(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	for _, problem := range []string{"first problem", "second problem"} {
		r.sandbox("a").broken = errors.New(problem)
		r.sync()
	}
	r.expectWrite("events", "first problem")
	r.reporter.about(podUID).lastEvent[reasonNotCaptured] = time.Now().Add(-eventInterval)
	r.sync()
	r.expectWrite("events", "second problem")
}
