package cluster

// The API server counts the changes of a DaemonSet's template in this annotation, and the controller copies the
// count to this label of each new pod.
const (
	templateGenerationAnnotation = "deprecated.daemonset.template.generation"
	templateGenerationLabel      = "pod-template-generation"
)

// updateStatus is the part of a DaemonSet's status that says how far its update is.
type updateStatus struct {
	ObservedGeneration                             int64
	DesiredNumberScheduled, UpdatedNumberScheduled int
}

// AwaitsNewAgent reports whether a node's agent is on its way out, or is older than the DaemonSet's template.
func (s *Snapshot) AwaitsNewAgent(node string) bool {
	agent, d := s.Agents[node], s.Install.DaemonSet
	switch {
	case agent == nil || d == nil:
		return false
	case agent.Terminating:
		return true
	case d.Status.ObservedGeneration >= d.Generation && d.Status.UpdatedNumberScheduled >= d.Status.DesiredNumberScheduled:
		// After a rollback, a pod of an earlier generation can have the newest template.
		return false
	}
	generation, labelled := agent.Labels[templateGenerationLabel]
	if !labelled {
		// No controller made this pod, so a rollout is under way only if one has seen the DaemonSet.
		return d.Status.ObservedGeneration > 0
	}
	return generation != d.Annotations[templateGenerationAnnotation]
}
