package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

// shows checks that the agent's status of a pod has this state, and these words anywhere in it.
func shows(a *Agent, p *Pod, state agentapi.State, words ...string) func() error {
	return func() error {
		statuses, err := a.Statuses()
		status := statuses[p.String()]
		return errors.Join(err, Expect(status.State == state, "%s is %+v", p, status), contains(JSON(status), words...))
	}
}

func hasMetric(a *Agent, series string, want float64) func() error {
	return func() error {
		got := a.Metric(series)
		return Expect(got == want, "%s is %v, want %v", series, got, want)
	}
}

func TestAStaleCacheLeavesNoPodOut(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	joined, plain := plainPod(n), plainPod(n)
	cached(t, joined, plain)
	n.CutAPI()
	Eventually(t, soon, hasMetric(agent, "istio_cni_api_connected", 0))
	finding(t, n, "api-server", "not watching")
	n.Label(joined.Namespace, true)
	// With the server away, a pod that the agent has heard of still starts, and the agent lives.
	Must(t, errors.Join(plain.Add().Is(Free), agent.Live()))
	// By now the watch waits for seconds between its attempts.
	time.Sleep(3 * time.Second)

	n.RestoreAPI()
	Must(t, errors.Join(joined.Add().Is(Ambient), joined.ServedBy(z)))
}

func TestAnOddAddressSpoilsNoOtherPod(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	z, odd, pod := n.StartZtunnel(), plainPod(n), plainPod(n).Add().Run()
	status := Object{"podIP": "010.244.0.9", "podIPs": []Object{{"ip": "010.244.0.9"}}}
	n.API(t, "PATCH", odd.Path()+"/status", Object{"status": status})
	n.Label(pod.Namespace, true)
	Eventually(t, soon, enrolled(pod, z))
}

func TestARestartedAgentHealsWithoutTheAPIServer(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	sidecar := sidecarPod(n, nil).Add().Run()
	bypass := Object{"ambient.istio.io/bypass-inbound-capture": "true"}
	ambient := n.NewPod(n.Namespace(true), Spec{Annotations: bypass}).Add().Run()
	bypassed := Mode{"15001", "direct", "direct from-probe-address"}
	agent.Kill()
	n.CutAPI()
	flush(t, sidecar.NS)
	flush(t, ambient.NS)

	agent = n.LaunchAgent()
	Eventually(t, soon, is(sidecar, Sidecar))
	Eventually(t, soon, is(ambient, bypassed))
	Eventually(t, soon, shows(agent, ambient, agentapi.Unserved, "API server"))
	flush(t, n.NS)
	Eventually(t, soon, is(ambient, bypassed))

	// The Events were kept for it.
	n.RestoreAPI()
	Eventually(t, 2*afterSweep, hasEvent(sidecar, "Healed", "missing"))
	Eventually(t, 2*afterSweep, shows(agent, ambient, agentapi.Captured))
	Must(t, Expect(z.Dropped() == nil, "ztunnel dropped %v", z.Dropped()))
}

func TestARefusedAnnotationIsToldAndRetried(t *testing.T) {
	n := newNode(t)
	agent, z, leaving := meshNode(n)
	allow := n.RefusePatches(leaving)
	joining := ambientPod(n).Add().Run()
	n.Label(leaving.Namespace, false)
	for pod, what := range map[*Pod]string{joining: "cannot be set", leaving: "cannot be removed"} {
		Eventually(t, soon, shows(agent, pod, agentapi.Unserved, what, "the policy forbids it"))
		Eventually(t, soon, hasEvent(pod, "AnnotationRefused", what))
		finding(t, n, "annotation", pod.String(), what)
	}
	allow()
	Eventually(t, 2*afterSweep, enrolled(joining, z))
	Eventually(t, 2*afterSweep, released(leaving, z))
	silent(t, n)
}

func TestAnAddThatWasGivenUpChangesNothing(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	var pods []*Pod
	for range 10 {
		pods = append(pods, ambientPod(n))
	}
	deleted := ambientPod(n)
	cached(t, deleted)

	thaw := agent.Freeze()
	giveUp := Call{Timeout: 300 * time.Millisecond}
	deleted.Call(giveUp)
	deleted.Call(Call{Verb: "DEL", Timeout: giveUp.Timeout})
	for _, pod := range pods {
		pod.Call(giveUp)
		pod.NewSandbox()
	}
	var adding sync.WaitGroup
	answers := make([]Answer, len(pods))
	for i, pod := range pods {
		adding.Go(func() { answers[i] = pod.Call(Call{}) })
	}
	time.Sleep(500 * time.Millisecond)
	thaw()
	adding.Wait()

	Eventually(t, soon, func() error {
		count := strings.Count(n.Log(), "has given this sandbox up")
		return Expect(count > 0, "no stale request reached the agent")
	})
	for i, pod := range pods {
		Must(t, errors.Join(Expect(answers[i].Status == 0, "ADD failed: %s", answers[i].Msg), pod.ServedBy(z)))
	}
	Must(t, errors.Join(deleted.Is(Free), Expect(len(agent.Holds()) == len(pods), "the agent holds %v", agent.Holds())))
}

func TestASandboxThatIsReplacedUnannouncedIsFound(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	// The old namespace keeps the address for as long as the agent holds it.
	ip(t, n.NS, "link set "+pod.Link+" down")
	pod.Link = "none"
	pod.NewSandbox().Spawn(pod.NS, pod.Cgroup())
	Must(t, Expect(shows(agent, pod, agentapi.Captured)() != nil || pod.Is(Ambient) == nil, "the status says captured"))
	Eventually(t, afterSweep, enrolled(pod, z))
	Eventually(t, soon, hasEvent(pod, "Repaired"))
}

func TestAMissingAddressIsNoDel(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	ip(t, pod.NS, "addr flush dev eth0")
	// The agent has looked by the time that it answers, and again after a sweep.
	for range 2 {
		time.Sleep(5 * time.Second)
		Must(t, errors.Join(shows(agent, pod, agentapi.Captured)(), pod.ServedBy(z)))
	}
	ip(t, pod.NS, "addr add "+pod.IPs[0].String()+" dev eth0", "route add default dev eth0")
	Eventually(t, soon, enrolled(pod, z))
	Must(t, Expect(z.Dropped() == nil, "ztunnel dropped %v", z.Dropped()))
}

func TestASilentZtunnelHoldsUpNoHealing(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	connected(t, n, func(r ztunnel.Request) error {
		if r.Kind == ztunnel.Add {
			<-t.Context().Done()
		}
		return nil
	})
	namespace, sidecar := n.Namespace(false), sidecarPod(n, nil).Add().Run()
	var joining []*Pod
	for range 20 {
		joining = append(joining, n.NewPod(namespace, Spec{}).Add().Run())
	}
	n.Label(namespace, true)
	flush(t, sidecar.NS)
	Eventually(t, soon, is(sidecar, Sidecar))
	for _, pod := range joining {
		Eventually(t, soon, is(pod, Ambient))
		Must(t, shows(agent, pod, agentapi.Unserved, "ztunnel")())
	}
	Must(t, agent.Live())
}

func TestTheFirstAgentServesAgainAfterASecond(t *testing.T) {
	n := newNode(t)
	_, z, running := meshNode(n)
	otherPorts := Env{"HEALTH_PORT": "8001", "MONITORING_PORT": "0", "INSPECT_PORT": "0"}
	second := n.LaunchAgent(otherPorts, Env{"NATIVE_NFTABLES": "false"})
	Eventually(t, afterSweep, func() error { return contains(n.Operator("status").Stdout, "iptables") })
	// The first does nothing now, or the two would move the pod back and forth.
	Eventually(t, soon, func() error { return contains(netState(t, running.NS), "ISTIO_OUTPUT") })
	// ztunnel follows the second agent, so ambient pods still start.
	Eventually(t, afterSweep, func() error { return Expect(z.Snapshots() == 2, "ztunnel stays with the first agent") })
	Must(t, ambientPod(n).Add().Run().ServedBy(z))
	Must(t, Expect(strings.Count(n.Log(), "took over the pod's rules") == 1, "the agents fought:\n%s", n.Log()))
	second.Stop()

	pod := ambientPod(n)
	Eventually(t, afterSweep, func() error { return Expect(pod.NewSandbox().Call(Call{}).Status == 0, "ADD fails") })
	Must(t, errors.Join(pod.ServedBy(z), pod.Is(Ambient)))
}

func TestAnAgentOutOfDescriptorsHoldsUpNoPlainPod(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	// At -8, even a descriptor that the agent closes is not its to use again.
	for _, spare := range []int{-8, 0, 1, 2, 3} {
		plain, sidecar := plainPod(n), sidecarPod(n, nil)
		cached(t, plain, sidecar)
		open, err := os.ReadDir(agent.Proc("fd"))
		Must(t, err)
		restore := agent.LimitFiles(uint64(len(open) + spare))
		// The plugin's own wait for the agent is longer than this.
		plain.Must(Call{Timeout: 6 * time.Second})
		sidecar.Must(Call{Timeout: 6 * time.Second})
		restore()
		Must(t, errors.Join(plain.Is(Free), sidecar.Is(Sidecar)))
		Eventually(t, soon, func() error { return contains(n.Operator("status").Stdout, "Back end") })
		Must(t, contains(Read(n.RunDir+"/sandboxes/"+sidecar.UID+".json"), sidecar.ContainerID))
	}
	Must(t, contains(n.Log(), "out of descriptors"))
}

func TestTemporaryRecordsAreSwept(t *testing.T) {
	n := newNode(t)
	leftover := n.RunDir + "/sandboxes/gone.json.tmp"
	Write(t, leftover, "{")
	n.StartAgent()
	Eventually(t, 2*afterSweep, func() error { return Expect(Read(leftover) == "", "%s is still there", leftover) })
}

func TestASandboxedRuntimeIsNotCalledCaptured(t *testing.T) {
	n := newNode(t)
	n.Grant(Rule("node.k8s.io", "runtimeclasses", "get"))
	agent := n.StartAgent(sidecarOnly)
	for handler, state := range map[string]agentapi.State{"runsc": agentapi.Uncaptured, "nvidia": agentapi.Captured} {
		class := fmt.Sprint("class", len(handler), n.Name)
		runtimeClass := Object{"metadata": Object{"name": class}, "handler": handler}
		n.API(t, "POST", "/apis/node.k8s.io/v1/runtimeclasses", runtimeClass)
		pod := n.NewPod(n.Namespace(false), Spec{Sidecar: true, Fields: Object{"runtimeClassName": class}}).Add().Run()
		Eventually(t, soon, shows(agent, pod, state))
	}
}

func TestAPodThatKeepsFlushingIsNamed(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent(sidecarOnly)
	pod := sidecarPod(n, nil).Add().Run()
	for range 10 {
		Run(t, pod.NS, "", "nft", "flush", "ruleset")
		Eventually(t, soon, is(pod, Sidecar))
	}
	Eventually(t, soon, hasMetric(agent, "istio_cni_contested_pods", 1))
	Eventually(t, soon, hasEvent(pod, "Contested", "protect the rules"))
	Must(t, shows(agent, pod, agentapi.Captured, "keeps undoing")())
	Must(t, hasMetric(agent, `istio_cni_gap_seconds_count{cause="missing"}`, 10)())
	finding(t, n, "contested", pod.String())
}

func TestProtectedRulesAreTakenAgainAfterARestart(t *testing.T) {
	n := newNode(t)
	protect := Env{"PROTECT_RULES": "true"}
	agent, _, pod := meshNode(n, protect)
	for range 2 {
		Eventually(t, soon, shows(agent, pod, agentapi.Captured))
		Eventually(t, soon, func() error { return contains(netState(t, pod.NS), "owner") })
		thaw := agent.Freeze()
		flush(t, pod.NS)
		Must(t, pod.Is(Ambient))
		thaw()
		agent.Kill()
		Must(t, pod.Is(Ambient))
		agent = n.StartAgent(protect)
	}
	Must(t, Expect(!strings.Contains(netState(t, n.NS), "owner"), "the node's own table is protected"))
	Must(t, Expect(pod.Events() == nil, "the pod has the events %q", pod.Events()))

	agent.Stop()
	n.StartAgent(protect, Backends["iptables-nft"])
	finding(t, n, "protection", "has no effect")
	Must(t, contains(n.Operator("status").Stdout, "off: "))
}

func TestTheHistoryOfGapsSurvivesARestart(t *testing.T) {
	n := newNode(t)
	agent, _, pod := meshNode(n)
	flushed := time.Now()
	flush(t, pod.NS)
	Eventually(t, soon, hasEvent(pod, "Healed"))
	agent.Stop()
	flushedAgain := time.Now()
	flush(t, pod.NS)
	agent = n.StartAgent()
	Eventually(t, soon, shows(agent, pod, agentapi.Captured))

	reply, err := agent.Ask(agentapi.Report)
	Must(t, err)
	history := reply.History
	Must(t, Expect(len(history.Absences) == 1 && len(history.Pods) == 1, "%s", JSON(history)))
	Must(t, Expect(len(history.Pods[0].Gaps) == 2, "%s", JSON(history)))
	for i, began := range []time.Time{flushed, flushedAgain} {
		gap := history.Pods[0].Gaps[i]
		isInOrder := began.Before(gap.Noticed) && gap.Noticed.Before(gap.Ended)
		isBounded := isInOrder && gap.LastGood.Before(began.Add(time.Second))
		Must(t, Expect(isBounded && gap.Cause == "missing", "the flush at %v is in the history as %+v", began, gap))
	}
	Must(t, Expect(history.Since.Before(flushed), "%s", JSON(history)))
	Must(t, Expect(history.Pods[0].CapturedSince.After(flushedAgain), "%s", JSON(history)))
}

func TestANodeWhoseRuntimeNeverCallsThePluginIsNotReady(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	for range 3 {
		pod := plainPod(n)
		Eventually(t, soon, func() error { return contains(n.Operator("explain", pod.String()).Stdout, "Mode:") })
		time.Sleep(200 * time.Millisecond)
		pod.Run()
	}
	unready(t, agent, "never called the plugin")
	finding(t, n, "plugin-not-called", "cniConfDir")
	plainPod(n).Add()
	Eventually(t, soon, agent.Ready)
}

func TestTheChainIsJoinedOnlyOnceItCanBeServed(t *testing.T) {
	n := newNode(t)
	n.CutAPI()
	agent := n.LaunchAgent()
	finding(t, n, "api-server")
	Must(t, unchanged(n.Conflist, Primary))
	n.RestoreAPI()
	Eventually(t, afterSweep, agent.Ready)
	Must(t, n.Installed())
}

func TestTheTaintIsLiftedWithoutZtunnel(t *testing.T) {
	n := newNode(t)
	n.Grant(Rule("", "nodes", "patch"))
	path := "/api/v1/nodes/" + n.Name
	taints := []Object{
		{"key": "other", "effect": "NoSchedule"},
		{"key": "cni.istio.io/not-ready", "effect": "NoSchedule"},
	}
	n.API(t, "PATCH", path, Object{"spec": Object{"taints": taints}})
	has := func(want string) func() error {
		return func() error {
			var node struct {
				Spec struct{ Taints []struct{ Key string } }
			}
			err := n.Try("GET", path, nil, &node)
			return errors.Join(err, Expect(fmt.Sprint(node.Spec.Taints) == want, "the taints are %v", node.Spec.Taints))
		}
	}
	Must(t, os.Remove(n.Conflist))
	unready(t, n.LaunchAgent(Env{"UNTAINT_NODE": "true"}))
	finding(t, n, "ztunnel")
	Must(t, has("[{other} {cni.istio.io/not-ready}]")())

	Write(t, n.Conflist, Primary)
	Eventually(t, afterSweep, has("[{other}]"))
	refused(t, ambientPod(n).Call(Call{}), 11, "no ztunnel")
}
