package cluster

import (
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// Explained is what is known of one pod.
type Explained struct {
	Pod agentapi.Explanation
	// Node is nil unless the pod's agent said how its node is.
	Node *agentapi.NodeStatus
	// Mistakes are those that bear on the pod, if its labels were checked.
	Mistakes []Mistake
}

// Explain returns the agent's answer about a pod. Without one it returns the plan that the API gives, with
// a state which says that nobody has seen that plan in force.
func Explain(snapshot *Snapshot, pod *Pod, answer Answer) Explained {
	reported, agentErr := answer.explanation(pod)
	if agentErr == nil {
		status := compareWithAPI(snapshot, pod, reported.PodStatus).PodStatus
		if status.Mode == reported.Mode {
			explanation := *reported
			explanation.PodStatus = status
			return Explained{Pod: explanation, Node: answer.Reply.Node}
		}
		return Explained{Pod: planned(snapshot, pod, status), Node: answer.Reply.Node}
	}
	status := fromAPIAlone(snapshot, pod, agentErr).PodStatus
	switch {
	case status.Mode == mesh.None && pod.Spec.NodeName != "":
		status.Caveats = []string{"this is by the API alone, since its node is unknown: " + agentErr.Error()}
	case status.Mode != mesh.None && pod.Spec.NodeName == "":
		status.State, status.Problem = agentapi.Waiting, ""
		status.Caveats = []string{"this is by the API alone, since the pod has no node yet"}
	}
	return Explained{Pod: planned(snapshot, pod, status)}
}

func planned(snapshot *Snapshot, pod *Pod, status agentapi.PodStatus) agentapi.Explanation {
	plan, err := snapshot.Plan(pod)
	if err != nil && status.Problem == "" {
		status.Problem = "the pod would not start: " + err.Error()
	}
	status.Warnings = plan.Warnings
	status.Exemptions = plan.Capture.Exemptions(pod.IPs)
	return agentapi.Explanation{PodStatus: status, Capture: plan.Capture, Addresses: pod.IPs, Annotations: pod.Annotations}
}
