package fleet

import (
	"slices"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
)

func explainCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain (POD | NAMESPACE/POD | TYPE/NAME | -f FILE)",
		Short: "Say which mode a pod gets and why, and where a connection lands at both ends",
		Long: "Say which mode a pod gets and why, and list its rules. With --to, say where that connection lands in\n" +
			"the pod and in each kind of pod that can get it, and what decides that. A file needs no cluster, and\n" +
			"is judged by the flags; its --to must be an address.",
		Example: "  " + program + " explain shop/cart-7d9f-x2x4z\n" +
			"  " + program + " explain shop/cart-7d9f-x2x4z --to db.data:5432\n" +
			"  " + program + " explain -f deployment.yaml -f namespace.yaml --inbound 8080",
		ValidArgsFunction: g.completing(podArguments),
	}
	explainer := cli.NewExplainer(cmd, "SERVICE.NAMESPACE:PORT, NAMESPACE/POD:PORT, TYPE/NAME:PORT or IP:PORT")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return explainer.Manifests(g.usualNamespace())
		}
		s, pod, err := g.connectTo(cmd, args[0])
		if err != nil {
			return err
		}
		if explainer.To != "" {
			return explainJourney(s, explainer, pod)
		}
		known, err := s.explainWithMistakes([]*cluster.Pod{pod})
		if err != nil {
			return err
		}
		return explainer.Pod(known[0])
	}
	return cmd
}

// connectTo connects, and reads the pod that an argument names. Of a workload's pods it takes one that needs
// attention, so that a healthy replica cannot hide it, and otherwise one that runs.
func (g *globals) connectTo(cmd *cobra.Command, argument string) (*session, *cluster.Pod, error) {
	s, err := g.connectAsAnyone(cmd.Context(), cmd)
	if err != nil {
		return nil, nil, err
	}
	pods, err := s.resolve(argument)
	if err != nil {
		return nil, nil, err
	}
	pod := pods[0]
	if len(pods) > 1 {
		known, err := s.explainWithMistakes(pods)
		if err != nil {
			return nil, nil, err
		}
		at := slices.IndexFunc(known, func(k cluster.Explained) bool { return !explain.NewEnd(k, nil).Healthy() })
		if at < 0 {
			at = max(slices.IndexFunc(pods, (*cluster.Pod).Running), 0)
		}
		pod = pods[at]
		cmd.PrintErrf("Found %d pods, using pod/%s\n", len(pods), cli.EscapeLine(pod.Name))
	}
	// A target that names no namespace is in the client's.
	s.usual = pod.Namespace
	return s, pod, nil
}

// explain returns what is known of each pod, in their order.
func (s *session) explain(pods []*cluster.Pod) ([]cluster.Explained, error) {
	if s.tenant {
		return s.explainToTenant(pods)
	}
	questions := make([]question, len(pods))
	for i, pod := range pods {
		questions[i] = question{node: pod.Spec.NodeName, op: agentapi.Explain, about: pod}
	}
	known := make([]cluster.Explained, len(pods))
	err := s.askEach(questions, func(i int, answer cluster.Answer) error {
		known[i] = cluster.Explain(&s.snapshot, pods[i], answer)
		return nil
	})
	return known, err
}
