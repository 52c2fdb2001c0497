package cluster

import (
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// unknownMode is that of a pod whose namespace's labels would decide, and could not be read.
const unknownMode mesh.Mode = "unknown"

// Unasked returns what the API alone tells of a pod, to a user who may read neither the agents nor their settings.
// Its state is unknown whatever its mode, since other settings could give it another.
func Unasked(snapshot *Snapshot, pod *Pod, why error) Explained {
	status := fromAPIAlone(snapshot, pod, why).PodStatus
	status.State, status.Problem = agentapi.Unknown, ""
	status.Caveats = []string{"this is by the API alone, and assumes the agents' default settings"}
	// A plan that fails still has its mode.
	plan, _ := snapshot.Plan(pod)
	_, hasLabels := snapshot.Namespaces[pod.Namespace]
	switch {
	case plan.Mode != status.Mode:
		status.Reason = "it is annotated as served by ztunnel"
	case plan.Mode == mesh.None && !hasLabels:
		status.Mode = unknownMode
		status.Reason = "nothing on the pod puts it in the mesh, and you may not read its namespace's labels"
	}
	explanation := planned(snapshot, pod, status)
	if explanation.Problem != "" {
		explanation.Problem += "; "
	}
	explanation.Problem += why.Error()
	return Explained{Pod: explanation}
}
