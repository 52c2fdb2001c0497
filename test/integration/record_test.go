package integration

import (
	"errors"
	"slices"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

// hasGaps wants the agent's history to hold exactly these gaps of a pod, each of them ended.
func hasGaps(agent *Agent, pod *Pod, want ...agentapi.GapCause) func() error {
	return func() error {
		reply, err := agent.Ask(agentapi.Report)
		if err != nil || reply.History == nil {
			return errors.Join(err, errors.New("no history: "+reply.Error))
		}
		var got []agentapi.GapCause
		for _, recorded := range reply.History.Pods {
			for _, gap := range recorded.Gaps {
				if recorded.UID == pod.UID && !gap.Ended.IsZero() {
					got = append(got, gap.Cause)
				}
			}
		}
		return Expect(slices.Equal(got, want), "%s has the gaps %q, want %q", pod, got, want)
	}
}

func TestAStartOnStaleLabelsIsAGapOnlyIfThePodBelongedInTheMesh(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	belonged, plain := plainPod(n), plainPod(n)
	cached(t, belonged, plain)
	n.CutAPI()
	Eventually(t, soon, hasMetric(agent, "istio_cni_api_connected", 0))
	n.Label(belonged.Namespace, true)
	Must(t, errors.Join(belonged.Add().Run().Is(Free), plain.Add().Run().Is(Free)))

	n.RestoreAPI()
	Eventually(t, afterSweep, enrolled(belonged, z))
	Eventually(t, soon, hasGaps(agent, belonged, agentapi.GapMissed))
	Eventually(t, soon, hasEvent(belonged, "Repaired"))

	// Once the server has confirmed that a pod was outside by right, a label is no repair.
	Eventually(t, afterSweep, hasMetric(agent, "istio_cni_api_connected", 1))
	time.Sleep(watchLag)
	n.Label(plain.Namespace, true)
	Eventually(t, soon, enrolled(plain, z))
	Must(t, errors.Join(hasGaps(agent, plain)(), Expect(len(plain.Events()) == 0, "%q", plain.Events())))
}

func TestAPodThatLeftTheMeshAndCameBackHasAGap(t *testing.T) {
	ways := map[string]func(n *Node, pod *Pod, ambient bool){
		"by its namespace's label": func(n *Node, pod *Pod, ambient bool) { n.Label(pod.Namespace, ambient) },
		"by its own label": func(_ *Node, pod *Pod, ambient bool) {
			pod.Patch("labels", Object{AmbientLabel: map[bool]string{true: "ambient", false: "none"}[ambient]})
		},
	}
	subtests(t, ways, func(t *testing.T, n *Node, label func(*Node, *Pod, bool)) {
		agent, z, pod := meshNode(n)
		Must(t, hasGaps(agent, pod)())
		label(n, pod, false)
		Eventually(t, soon, released(pod, z))
		label(n, pod, true)
		Eventually(t, soon, enrolled(pod, z))
		Eventually(t, soon, hasGaps(agent, pod, agentapi.GapLeft))
	})
}

func TestAStartOnStaleLabelsOutlivesTheAgent(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	belonged, plain := plainPod(n), plainPod(n)
	cached(t, belonged, plain)
	n.CutAPI()
	Eventually(t, soon, hasMetric(agent, "istio_cni_api_connected", 0))
	n.Label(belonged.Namespace, true)
	Must(t, errors.Join(plain.Add().Run().Is(Free), belonged.Add().Run().Is(Free)))
	Eventually(t, soon, func() error { return contains(Read(agentapi.HistoryPath(n.RunDir)), belonged.UID) })
	agent.Kill()

	n.RestoreAPI()
	agent = n.StartAgent()
	Eventually(t, afterSweep, enrolled(belonged, z))
	Eventually(t, soon, hasGaps(agent, belonged, agentapi.GapMissed))
	time.Sleep(watchLag)
	n.Label(plain.Namespace, true)
	Eventually(t, soon, enrolled(plain, z))
	Must(t, hasGaps(agent, plain)())
}

func TestAPodThatJoinsDuringARestartHasNoGapFromBeforeIt(t *testing.T) {
	n := newNode(t)
	pod := plainPod(n).Run()
	began := time.Now()
	agent, z := n.StartAgent(), n.StartZtunnel()
	Eventually(t, soon, func() error { return contains(Read(agentapi.HistoryPath(n.RunDir)), pod.UID) })
	agent.Stop()
	labelled := time.Now()
	n.Label(pod.Namespace, true)

	agent = n.StartAgent()
	Eventually(t, afterSweep, enrolled(pod, z))
	Eventually(t, soon, hasGaps(agent, pod, agentapi.GapMissed))
	reply, err := agent.Ask(agentapi.Report)
	Must(t, err)
	lastGood := reply.History.Pods[0].Gaps[0].LastGood
	Must(t, Expect(lastGood.After(began) && lastGood.Before(labelled),
		"it was outside from %v to %v, and its gap may have begun at %v", began, labelled, lastGood))
}

func TestARunningPodThatJoinsInAnOutageHasAGap(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	joins, joinsLater := plainPod(n), plainPod(n)
	cached(t, joins, joinsLater)
	Must(t, errors.Join(joins.Add().Run().Is(Free), joinsLater.Add().Run().Is(Free)))
	time.Sleep(watchLag)
	n.CutAPI()
	Eventually(t, soon, hasMetric(agent, "istio_cni_api_connected", 0))
	n.Label(joins.Namespace, true)
	// Only the sweep, which comes every 8 s, syncs a pod that gives no event.
	time.Sleep(9 * time.Second)

	n.RestoreAPI()
	Eventually(t, afterSweep, enrolled(joins, z))
	Eventually(t, soon, hasGaps(agent, joins, agentapi.GapMissed))
	// Each of the two watches comes back after a pause of its own.
	Eventually(t, afterSweep, hasMetric(agent, "istio_cni_api_connected", 1))
	time.Sleep(2 * watchLag)
	n.Label(joinsLater.Namespace, true)
	Eventually(t, soon, enrolled(joinsLater, z))
	Must(t, hasGaps(agent, joinsLater)())
}
