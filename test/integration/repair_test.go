package integration

import (
	"errors"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

// failValidation reports the pod as the kubelet does after istio-validation has exited with this code.
func failValidation(p *Pod, restarts bool, code int) *Pod {
	ended := Object{"terminated": Object{"exitCode": code}}
	if !restarts {
		return p.Report(Object{"phase": "Failed", "initContainerStatuses": []Object{{"name": "istio-validation", "state": ended}}})
	}
	return p.Report(Object{"phase": "Pending", "initContainerStatuses": []Object{{"name": "istio-validation", "lastState": ended,
		"state": Object{"waiting": Object{"reason": "CrashLoopBackOff"}}}}})
}

func neverRestarts(n *Node) *Pod {
	return n.NewPod(n.Namespace(false), Spec{Sidecar: true, Fields: Object{"restartPolicy": "Never"}})
}

func TestRepairInPlace(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent(sidecarOnly, Env{"REPAIR_LABEL_SELECTORS": "repair!=no"})
	early, noProcess := sidecarPod(n, nil).Run(), failValidation(sidecarPod(n, nil), true, 126)
	for _, pod := range []*Pod{early, noProcess} {
		Eventually(t, soon, is(pod, Sidecar))
		Eventually(t, soon, hasEvent(pod, "Repaired"))
	}
	Must(t, Expect(agent.Metric(`istio_cni_repair_pods_repaired_total{result="success",type="repair"}`) == 2, "two repairs were not counted"))

	// Once it runs, its sandbox is known for its own, and keeps its rules to the end.
	noProcess.Run()
	Eventually(t, afterSweep, func() error {
		record := Read(n.RunDir + "/sandboxes/" + noProcess.UID + ".json")
		return Expect(strings.Contains(record, "sidecar") && !strings.Contains(record, "guessed"), "the record is %s", record)
	})
	noProcess.Must(Call{Verb: "DEL"})
	Must(t, noProcess.Is(Sidecar))

	Eventually(t, soon, hasEvent(failValidation(neverRestarts(n), false, 126), "NotCaptured", "Create it again"))
	outOfScope := n.NewPod(early.Namespace, Spec{Sidecar: true, Labels: Object{"repair": "no"}}).Run()
	Eventually(t, soon, hasEvent(outOfScope, "NotCaptured", "restart the pod"))
	Must(t, errors.Join(outOfScope.Is(Free), Expect(agent.Metric(`istio_cni_pods{mode="sidecar",state="uncaptured"}`) == 1, "the gauge misses the pod")))
}

func TestRepairByLabelOrDeletion(t *testing.T) {
	subtests(t, map[string]string{"label": "REPAIR_LABEL_PODS", "delete": "REPAIR_DELETE_PODS"}, func(t *testing.T, n *Node, mode string) {
		n.Grant(Rule("", "pods", "delete"))
		n.StartAgent(sidecarOnly, Env{"REPAIR_REPAIR_PODS": "false", mode: "true"})
		acted := func(p *Pod) bool {
			var pod struct {
				Metadata struct {
					Labels            Env
					DeletionTimestamp string
				}
			}
			gone := n.Try("GET", p.Path(), nil, &pod) != nil || pod.Metadata.DeletionTimestamp != ""
			return mode == "REPAIR_DELETE_PODS" && gone || mode == "REPAIR_LABEL_PODS" && pod.Metadata.Labels["cni.istio.io/uninitialized"] == "true"
		}
		otherFailure := failValidation(sidecarPod(n, nil), true, 1)
		for _, pod := range []*Pod{failValidation(sidecarPod(n, nil), true, 126), failValidation(neverRestarts(n), false, 126)} {
			Eventually(t, soon, func() error { return Expect(acted(pod), "nothing was done about %s", pod) })
			Must(t, pod.Is(Free))
		}
		Must(t, Expect(!acted(otherFailure), "a pod that failed for another reason was acted on"))
	})
}

// After a reboot a pod's status has its old address, which may be another pod's by now.
func TestAStaleAddressDoesNoLastingHarm(t *testing.T) {
	n := newNode(t)
	heirOf := func(old *Pod, spec Spec) *Pod {
		heir := n.NewPod("kube-system", spec)
		old.DestroySandbox()
		heir.IPs, old.IPs = old.IPs, heir.IPs
		return heir.NewSandbox()
	}
	running, failed, failedToo := sidecarPod(n, nil).Run(), failValidation(sidecarPod(n, nil), true, 126), failValidation(sidecarPod(n, nil), true, 126)
	ambient := ambientPod(n).Run()
	untouched, mistaken, ownRules, probed := heirOf(running, Spec{}), heirOf(failed, Spec{}), heirOf(failedToo, Spec{}), heirOf(ambient, Spec{}).Run()
	asIstio(t, ownRules.NS, "iptables-nft", "sidecar-pod", ownRules)
	before := netState(t, ownRules.NS)
	agent := n.StartAgent()

	// This one cannot be told from the pod's own sandbox, until that appears.
	Eventually(t, soon, hasEvent(failed, "Repaired"))
	Must(t, mistaken.Is(Sidecar))
	agent.Stop()
	n.StartAgent()
	failed.NewSandbox().Add()
	Must(t, errors.Join(mistaken.Is(Free), untouched.Is(Free), probed.Is(Free), Expect(netState(t, ownRules.NS) == before, "istio-init's rules were changed")))
}
