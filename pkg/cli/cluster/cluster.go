// Package cluster holds a snapshot of the cluster, and the checks on it. It does no input or output.
//
// The snapshot's types have only the fields that the checks need, so that a large cluster fits in a laptop's memory.
// status.go, explain.go and report*.go join the agents' answers with the snapshot. Their one rule is that whatever
// no agent has confirmed is unknown, and never healthy.
//
// doctor_*.go hold doctor's cluster-wide checks, each of which has a section in docs/troubleshooting.md.
// mistakes.go runs those of labels and annotations, and session.findings in package fleet calls them all.
// precheck*.go say what would change if our agent replaced Istio's, as docs/migration.md does for people.
package cluster

import (
	"time"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// AgentLabel, with the DaemonSet's name as its value, marks the agent's pods.
const AgentLabel = "k8s-app"

// Snapshot is the cluster at one time.
type Snapshot struct {
	Install Install
	Nodes   []string
	// NodeCreated says when each of those joined the cluster.
	NodeCreated map[string]time.Time
	// Agentless has those that cannot run an agent. They are at fault only if they have a mesh pod.
	Agentless  map[string]bool
	Namespaces map[string]Object
	// Pods leaves out those that have finished.
	Pods []*Pod
	// Agents holds each node's agent, by the node's name.
	Agents map[string]*Pod
	// Intent is read only for the checks of labels.
	Intent Intent
	// Archive is read only for a report.
	Archive Archive
}

// Plan is what an agent with the DaemonSet's settings decides for a pod.
func (s *Snapshot) Plan(pod *Pod) (mesh.Plan, error) {
	return s.Install.Settings.Mesh.Decide(&pod.Pod, s.Namespaces[pod.Namespace].Labels)
}

// Mode is how the API has a pod take part in the mesh. A pod that is annotated as served counts as
// ambient whatever its plan, since its peers treat it so.
func (s *Snapshot) Mode(pod *Pod) mesh.Mode {
	// A plan that fails still has its mode.
	plan, _ := s.Plan(pod)
	if plan.Mode == mesh.None && pod.Annotations[annotation.Redirection] == "enabled" {
		return mesh.Ambient
	}
	return plan.Mode
}

// AgentsByNode picks one agent for each node. During a rollout a node can have two.
func AgentsByNode(pods []*Pod) map[string]*Pod {
	agents := map[string]*Pod{}
	for _, pod := range pods {
		other := agents[pod.Spec.NodeName]
		if other == nil || isLikelierAgent(pod, other) {
			agents[pod.Spec.NodeName] = pod
		}
	}
	return agents
}

func isLikelierAgent(pod, other *Pod) bool {
	if pod.Running() != other.Running() {
		return pod.Running()
	}
	return pod.Created.After(other.Created)
}
