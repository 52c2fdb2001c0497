package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// ZtunnelLabel selects ztunnel's pods, as Istio's chart labels them.
const ZtunnelLabel = "app=ztunnel"

// ZtunnelPod is the part of a pod that says why it does not run.
type ZtunnelPod struct {
	Metadata struct {
		Name, Namespace   string
		CreationTimestamp time.Time
		DeletionTimestamp time.Time
	}
	Spec   struct{ NodeName string }
	Status struct {
		Phase      string
		Conditions []struct {
			Type, Status       string
			LastTransitionTime time.Time
		}
		InitContainerStatuses, ContainerStatuses []struct {
			State struct{ Waiting, Terminated struct{ Reason string } }
		}
	}
}

// state returns what kubectl get would show, and when the pod's readiness last changed.
func (p *ZtunnelPod) state() (state string, since time.Time) {
	if !p.Metadata.DeletionTimestamp.IsZero() {
		state = "Terminating"
	}
	for _, container := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses) {
		if reason := cmp.Or(container.State.Waiting.Reason, container.State.Terminated.Reason); reason != "Completed" {
			state = cmp.Or(state, reason)
		}
	}
	readiness, since := "not ready", p.Metadata.CreationTimestamp
	for _, condition := range p.Status.Conditions {
		if condition.Type == "Ready" {
			since = cmp.Or(condition.LastTransitionTime, since)
			if condition.Status == "True" {
				readiness = "ready"
			}
		}
	}
	return cmp.Or(state, p.Status.Phase, "Pending") + ", and has been " + readiness, since
}

// LacksZtunnel reports whether this is an agent's finding that no ztunnel is connected.
func (f Finding) LacksZtunnel() bool { return f.Check == "ztunnel" && f.Pod == "" }

// NameZtunnels adds to each finding of a missing ztunnel what the API says of ztunnel's pod on that node.
func NameZtunnels(findings []Finding, pods []*ZtunnelPod) {
	newest := map[string]*ZtunnelPod{}
	for _, pod := range pods {
		other := newest[pod.Spec.NodeName]
		if other == nil || pod.Metadata.CreationTimestamp.After(other.Metadata.CreationTimestamp) {
			newest[pod.Spec.NodeName] = pod
		}
	}
	for i, f := range findings {
		if !f.LacksZtunnel() {
			continue
		}
		if pod := newest[f.Node]; pod == nil {
			f.Problem += " The node has no pod with the label " + ZtunnelLabel + "."
		} else {
			state, since := pod.state()
			f.Pod = pod.Metadata.Namespace + "/" + pod.Metadata.Name
			f.Problem += fmt.Sprintf(" ztunnel's pod %s is %s since %s.", f.Pod, state, since.UTC().Format(time.RFC3339))
			f.Fix = "Read that pod's Events and its log, with kubectl logs --previous if it has crashed. " + f.Fix
		}
		findings[i] = f
	}
}
