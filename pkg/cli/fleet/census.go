package fleet

import (
	"cmp"
	"slices"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/survey"
)

// census asks each node's agent about all of its pods, and meanwhile reads those pods from the API.
//
// In a busy cluster the two always disagree about some pod. disputed names the nodes where they do. Those
// are asked again, for the pods that have come, and then their pods are read again, for those that have gone.
// A pod that is still in dispute was in the API both before and after its agent's answer.
func (s *session) census(op agentapi.Op, disputed func([]survey.Answer) []string) ([]survey.Answer, error) {
	var reading errgroup.Group
	reading.Go(s.readPods)
	answers, err := s.askAll(questionsFor(s.snapshot.Nodes, op))
	if err := cmp.Or(reading.Wait(), err); err != nil {
		return nil, err
	}

	nodes := slices.Compact(slices.Sorted(slices.Values(disputed(answers))))
	again, err := s.askAll(questionsFor(nodes, op))
	if err != nil {
		return nil, err
	}
	for i, answer := range answers {
		if at, found := slices.BinarySearch(nodes, answer.Node); found {
			answers[i] = again[at]
		}
	}
	return answers, s.dropDeparted(nodes)
}

// dropDeparted takes out of the snapshot the pods that have left these nodes since it was read.
// The nodes are sorted.
func (s *session) dropDeparted(nodes []string) error {
	current := make([][]*cluster.Pod, len(nodes))
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i, node := range nodes {
		group.Go(func() (err error) {
			current[i], err = s.podsOn(node)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	s.snapshot.Pods = slices.DeleteFunc(s.snapshot.Pods, func(pod *cluster.Pod) bool {
		at, reread := slices.BinarySearch(nodes, pod.Spec.NodeName)
		return reread && !slices.ContainsFunc(current[at], func(other *cluster.Pod) bool { return other.UID == pod.UID })
	})
	return nil
}
