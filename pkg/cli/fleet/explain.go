package fleet

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
)

func explainCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain (POD | NAMESPACE/POD | TYPE/NAME)... | -l SELECTOR | -f FILE",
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
	g.bindSelector(cmd)
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if g.arguments = args; g.selects() {
			return explainer.CheckSources(1)
		}
		return explainer.CheckSources(0)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !g.selects() {
			return explainer.Manifests(g.usualNamespace())
		}
		s, err := g.connectAsAnyone(cmd.Context(), cmd)
		if err != nil {
			return err
		}
		pods, err := s.subjects()
		switch {
		case err != nil:
			return err
		case explainer.To != "" && len(pods) > 1:
			return errors.New("--to follows a connection from one client, so name only one")
		case explainer.To != "":
			return explainJourney(s, explainer, pods[0])
		}
		known, err := s.explainWithMistakes(pods)
		if err != nil {
			return err
		}
		return explainer.Pods(known...)
	}
	return offerNames(cmd, func(ends []explain.End) (names []string) {
		for _, end := range ends {
			names = append(names, end.Namespace+"/"+end.Name)
		}
		return names
	})
}

// subjects returns one pod for each name, or one for the selector.
func (s *session) subjects() (pods []*cluster.Pod, err error) {
	groups, err := s.chosenPods()
	if err != nil {
		return nil, err
	}
	for _, group := range groups {
		pod, err := s.pickOne(group)
		if err != nil {
			return nil, err
		}
		pods = append(pods, pod)
	}
	return pods, nil
}

// pickOne takes a pod that needs attention, so that a healthy replica cannot hide it, and otherwise one that runs.
func (s *session) pickOne(pods []*cluster.Pod) (*cluster.Pod, error) {
	if len(pods) == 1 {
		return pods[0], nil
	}
	known, err := s.explainWithMistakes(pods)
	if err != nil {
		return nil, err
	}
	at := slices.IndexFunc(known, func(k cluster.Explained) bool { return !explain.NewEnd(k, nil).Healthy() })
	if at < 0 {
		at = max(slices.IndexFunc(pods, (*cluster.Pod).Running), 0)
	}
	s.cmd.PrintErrf("Found %d pods, using pod/%s\n", len(pods), cli.EscapeLine(pods[at].Name))
	return pods[at], nil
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
	if errors.Is(err, errForbidden) {
		// Each pod has what the API tells of it, as for a tenant, and names the refusal.
		return known, nil
	}
	return known, err
}
