package nodeagent

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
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
	if r.kernel("a").holds.Ambient == nil || r.peers.serves() != "a" {
		t.Fatalf("ADD has returned with the rules %v and the workloads %v", r.kernel("a").holds, r.peers.workloads)
	}
	r.expectState(agentapi.Captured)
	r.expectWrite("PATCH", `"ambient.istio.io/redirection":"enabled"`)

	r.call(agentapi.Del, "b")
	r.expectState(agentapi.Captured)
	r.call(agentapi.Del, "a")
	r.expectState(agentapi.Waiting)
	if records := r.dispatcher.sandboxes.Records.UIDs(); len(r.peers.workloads) > 0 || len(records) > 0 {
		t.Errorf("DEL has left %v and %v", r.peers.workloads, records)
	}
}

func TestARefusedAddHoldsNothing(t *testing.T) {
	r := newRig(t)
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrTryAgainLater)
	r.putPod("", sidecar("http"))
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrInvalidNetworkConfig)
	r.putPod("ambient", nil)
	r.peers.answer = zds.ErrNoZtunnel
	r.expectCode(r.newCall(agentapi.Add, "a"), types.ErrTryAgainLater)
	r.peers.answer, r.kernel("b").broken = nil, errors.New("no such module")
	r.expectCode(r.newCall(agentapi.Add, "b"), types.ErrInternal)
	if len(r.peers.workloads) > 0 || len(r.peers.probed[podUID]) > 0 || r.cluster.Wrote("redirection") {
		t.Errorf("it has left %v and %v, or an annotation", r.peers.workloads, r.peers.probed)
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
	for _, stale := range []*call{overtaken, abandoned, deleted} {
		r.expectCode(stale, types.ErrTryAgainLater)
		if got := r.peers.serves(); got != "b" {
			t.Fatalf("after the ADD of %s, ztunnel has %q", stale.Sandbox.ContainerID, got)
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
	kubetest.Eventually(t, "the cache is stale", func() bool { return !r.reconciler.cache.Connected() })
	r.setNamespace("ambient")
	r.call(agentapi.Add, "a")
	if r.kernel("a").holds.Ambient == nil {
		t.Error("the pod has started uncaptured")
	}
}

func TestJoiningAndLeavingAreNoGaps(t *testing.T) {
	r := newRig(t)
	r.putPod("", nil)
	r.call(agentapi.Add, "a")
	r.expectState(agentapi.Outside)
	r.putPod("ambient", nil)
	r.expectState(agentapi.Uncaptured)
	r.look()
	r.expectState(agentapi.Captured)
	if gaps := r.ask(agentapi.Report).History.Pods[0].Gaps; len(gaps) > 0 {
		t.Errorf("joining has left the gaps %v", gaps)
	}

	r.putPod("", object{"ambient.istio.io/redirection": "enabled"})
	r.look()
	r.expectWrite("PATCH", `"ambient.istio.io/redirection":null`)
	if r.kernel("a").holds != noRules || r.peers.serves() != "" || r.cluster.Wrote("events") {
		t.Errorf("leaving has left %v, %v or an Event", r.kernel("a").holds, r.peers.workloads)
	}
}

func TestAFlushIsSeenHealedAndTold(t *testing.T) {
	r := newRig(t)
	r.putPod("", sidecar("80"))
	r.call(agentapi.Add, "a")
	kernel := r.kernel("a")
	kernel.holds, kernel.ownNAT, kernel.broken = noRules, true, errors.New("busy")
	r.expectState(agentapi.Uncaptured)
	r.look()
	kernel.broken = nil
	r.look()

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
		r.look()
		explained := r.ask(agentapi.Explain).Pod
		if held := r.kernel("a").holds.Sidecar; held == nil || held.ExcludeOutboundPorts[0].First != 80 || !explained.Edited {
			t.Errorf("after the edit %v it has %+v, explained as %+v", edit, held, explained)
		}
	}
}

func TestCheckFailsOnlyForAPodThatIsNotCaptured(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	kernel := r.kernel("a")
	r.peers.answer, kernel.holds = zds.ErrNoZtunnel, noRules
	r.call(agentapi.Check, "a")
	kernel.broken = errors.New("busy")
	r.call(agentapi.Check, "a")
	kernel.holds = noRules
	r.expectCode(r.newCall(agentapi.Check, "a"), agentapi.CodeDrift)
}

func TestTheGatePassesACapturedPodWithoutZtunnel(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	gate := gateAgent{r.server, r.dispatcher.displaced}
	named := nri.Sandbox{Sandbox: r.newCall(agentapi.Add, "a").Sandbox}
	named.Path = "/nowhere"
	if gate.Capture(t.Context(), named) == nil || gate.KnowsEnough(named) {
		t.Error("a sandbox that the agent cannot open was let through")
	}
	r.call(agentapi.Add, "a")
	if !gate.KnowsEnough(named) {
		t.Error("a slow agent would refuse it")
	}
	r.peers.answer = zds.ErrNoZtunnel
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
	r.look()
	r.expectWrite("events", `"reason":"AnnotationRefused"`)
}

func TestADeletedPodIsForgotten(t *testing.T) {
	r := newRig(t)
	r.putPod("ambient", nil)
	r.call(agentapi.Add, "a")
	r.cluster.Put(podPath, nil)
	kubetest.Eventually(t, "the pod has gone", func() bool { return r.reconciler.cache.Pod(podUID) == nil })
	r.look()
	if len(r.pods.all()) > 0 || len(r.peers.workloads) > 0 || len(r.ask(agentapi.Report).History.Pods) > 0 {
		t.Errorf("the agent still has %v and %v", r.pods.all(), r.peers.workloads)
	}
}

func TestLivenessFailsOnlyWhenTheAgentsOwnWorkStops(t *testing.T) {
	r := newRig(t)
	r.cluster.BreakWatches(true)
	must(t, r.health.dead(time.Now()))
	later := time.Now().Add(2 * stuckAfter)
	if r.health.dead(later) == nil {
		t.Error("it lives with its queues standing still")
	}
	for _, s := range r.health.schedulers {
		s.lastCanary.Store(later.UnixNano())
	}
	must(t, r.health.dead(later))
	_, err := r.pods.lock(t.Context(), podUID)
	must(t, err)
	if r.health.dead(later) == nil {
		t.Error("it lives with a pod stuck")
	}
}

func TestSlowPodsHoldUpNoOther(t *testing.T) {
	s, running := newScheduler(), newGroup(t.Context())
	var served atomic.Bool
	running.running.Go(func() {
		s.run(running.ctx, func(uid string) {
			if uid == "quick" {
				served.Store(true)
			}
			<-running.ctx.Done()
		})
	})
	defer running.stop()
	for i := range workers {
		s.wake(strings.Repeat("slow", i+1))
	}
	s.wake("quick")
	kubetest.Eventually(t, "the quick pod has its turn", served.Load)
}

func TestATurnThatFindsTheLockTakenIsNotLost(t *testing.T) {
	r := newRig(t)
	var woken []string
	r.pods.wake = func(uid string) { woken = append(woken, uid) }
	p, err := r.pods.lock(t.Context(), podUID)
	must(t, err)
	r.look()
	r.pods.unlock(p)
	if len(woken) != 1 {
		t.Errorf("the pods %v were woken", woken)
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
		inspectHandler(r.operator.answer).ServeHTTP(answer, httptest.NewRequest(method, path, nil))
		if !strings.Contains(answer.Body.String(), want) {
			t.Errorf("%s gives %s", target, answer.Body)
		}
	}
}

func TestTheRecentLogKeepsItsLastWholeLines(t *testing.T) {
	var log recentLog
	for range recentLogSize {
		_, _ = log.Write([]byte("a line\n"))
	}
	_, _ = log.Write([]byte("the last\n"))
	text := log.String()
	if len(text) > recentLogSize || !strings.HasPrefix(text, "a line\n") || !strings.HasSuffix(text, "the last\n") {
		t.Errorf("it keeps %d bytes, from %.20q", len(text), text)
	}
}

func TestASlowAgentLetsAKnownPodOutsideTheMeshStart(t *testing.T) {
	r := newRig(t)
	gate := gateAgent{r.server, r.dispatcher.displaced}
	named := nri.Sandbox{Sandbox: r.newCall(agentapi.Add, "a").Sandbox}
	if gate.KnowsEnough(named) {
		t.Error("a pod that the agent has not heard of would start")
	}
	r.putPod("", nil)
	if !gate.KnowsEnough(named) {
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
	cache := r.reconciler.cache
	kubetest.Eventually(t, "its pod is cached", func() bool { return len(cache.Pods()) == 1 })
	r.node.set.PodName = "own"
	watch := successorWatch{api: r.api, cache: cache, set: r.node.set}
	for i, c := range []struct {
		image string
		want  decide.Departure
	}{{"ours:1", decide.Stay}, {"ours:2", decide.Stay}, {"istio:1", decide.HandBack}} {
		setDaemonSet(strconv.Itoa(i+1), c.image)
		must(t, watch.ask(t.Context()))
		if got, why := decide.Exit(watch.facts); got != c.want {
			t.Errorf("with %s next it chooses %d, because %s", c.image, got, why)
		}
	}
}
