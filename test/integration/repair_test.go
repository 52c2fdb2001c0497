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
		validation := Object{"name": "istio-validation", "state": ended}
		return p.Report(Object{"phase": "Failed", "initContainerStatuses": []Object{validation}})
	}
	waiting := Object{"waiting": Object{"reason": "CrashLoopBackOff"}}
	validation := Object{"name": "istio-validation", "lastState": ended, "state": waiting}
	return p.Report(Object{"phase": "Pending", "initContainerStatuses": []Object{validation}})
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
	Must(t, hasMetric(agent, `istio_cni_repair_pods_repaired_total{result="success",type="repair"}`, 2)())

	// Once it runs, its sandbox is known for its own, and keeps its rules to the end.
	noProcess.Run()
	Eventually(t, afterSweep, func() error {
		record := Read(n.RunDir + "/sandboxes/" + noProcess.UID + ".json")
		isConfirmed := strings.Contains(record, "sidecar") && !strings.Contains(record, "guessed")
		return Expect(isConfirmed, "the record is %s", record)
	})
	noProcess.Must(Call{Verb: "DEL"})
	Must(t, noProcess.Is(Sidecar))

	Eventually(t, soon, hasEvent(failValidation(neverRestarts(n), false, 126), "NotCaptured", "Create it again"))
	outOfScope := n.NewPod(early.Namespace, Spec{Sidecar: true, Labels: Object{"repair": "no"}}).Run()
	Eventually(t, soon, hasEvent(outOfScope, "NotCaptured", "restart the pod"))
	Must(t, outOfScope.Is(Free))
	Must(t, hasMetric(agent, `istio_cni_pods{mode="sidecar",state="uncaptured"}`, 1)())
}

func TestRepairByLabelOrDeletion(t *testing.T) {
	modes := map[string]string{"label": "REPAIR_LABEL_PODS", "delete": "REPAIR_DELETE_PODS"}
	subtests(t, modes, func(t *testing.T, n *Node, mode string) {
		n.Grant(Rule("", "pods", "delete"))
		n.StartAgent(sidecarOnly, Env{"REPAIR_REPAIR_PODS": "false", mode: "true"})
		acted := func(p *Pod) bool {
			var pod struct {
				Metadata struct {
					Labels            Env
					DeletionTimestamp string
				}
			}
			err := n.Try("GET", p.Path(), nil, &pod)
			if mode == "REPAIR_DELETE_PODS" {
				return err != nil || pod.Metadata.DeletionTimestamp != ""
			}
			return pod.Metadata.Labels["cni.istio.io/uninitialized"] == "true"
		}
		otherFailure := failValidation(sidecarPod(n, nil), true, 1)
		restarting := failValidation(sidecarPod(n, nil), true, 126)
		failedForGood := failValidation(neverRestarts(n), false, 126)
		for _, pod := range []*Pod{restarting, failedForGood} {
			Eventually(t, soon, func() error { return Expect(acted(pod), "nothing was done about %s", pod) })
			Must(t, pod.Is(Free))
		}
		Must(t, Expect(!acted(otherFailure), "a pod that failed for another reason was acted on"))
	})
}

// After a reboot a pod's status has its old address, which may be another pod's by now.
func TestAStaleAddressDoesNoLastingHarm(t *testing.T) {
	n := newNode(t)
	heirOf := func(old *Pod) *Pod {
		heir := n.NewPod("kube-system", Spec{})
		old.DestroySandbox()
		heir.IPs, old.IPs = old.IPs, heir.IPs
		return heir.NewSandbox()
	}
	running := sidecarPod(n, nil).Run()
	failed := failValidation(sidecarPod(n, nil), true, 126)
	failedToo := failValidation(sidecarPod(n, nil), true, 126)
	ambient := ambientPod(n).Run()

	untouched := heirOf(running)
	mistaken := heirOf(failed)
	ownRules := heirOf(failedToo)
	probed := heirOf(ambient).Run()
	asIstio(t, ownRules.NS, "iptables-nft", "sidecar-pod", ownRules)
	before := netState(t, ownRules.NS)
	agent := n.StartAgent()

	// This one cannot be told from the pod's own sandbox, until that appears.
	Eventually(t, soon, hasEvent(failed, "Repaired"))
	Must(t, mistaken.Is(Sidecar))
	agent.Stop()
	n.StartAgent()
	failed.NewSandbox().Add()
	Must(t, errors.Join(mistaken.Is(Free), untouched.Is(Free), probed.Is(Free)))
	Must(t, Expect(netState(t, ownRules.NS) == before, "istio-init's rules were changed"))
}
