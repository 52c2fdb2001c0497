package fleet

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

func explainCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain (NAMESPACE/POD | -f FILE)",
		Short: "Say which mode a pod gets and why, and where a connection lands at both ends",
		Long: "Say which mode a pod gets and why, and list its rules. With --to, say where that connection lands in\n" +
			"the pod and in each kind of pod that can get it, and what decides that. A file needs no cluster, and\n" +
			"is judged by the flags; its --to must be an address.",
		Example: "  " + program + " explain shop/cart-7d9f-x2x4z\n" +
			"  " + program + " explain shop/cart-7d9f-x2x4z --to db.data:5432\n" +
			"  " + program + " explain -f deployment.yaml -f namespace.yaml --inbound 8080",
	}
	explainer := cli.NewExplainer(cmd, "SERVICE.NAMESPACE:PORT, NAMESPACE/POD:PORT or IP:PORT")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return explainer.Manifests(g.usualNamespace())
		}
		namespace, name := cli.SplitPod(args[0], g.usualNamespace())
		if explainer.To != "" {
			return explainJourney(g, cmd, explainer, namespace, name)
		}
		s, pod, err := g.connectTo(cmd, namespace, name)
		if err != nil {
			return err
		}
		known, err := s.explain([]*cluster.Pod{pod})
		if err != nil {
			return err
		}
		return explainer.Pod(known[0])
	}
	return cmd
}

// connectTo is connect, and also reads one pod.
func (g *globals) connectTo(cmd *cobra.Command, namespace, name string) (*session, *cluster.Pod, error) {
	if namespace == "" || name == "" || strings.Contains(name, "/") {
		return nil, nil, fmt.Errorf("%q is not NAMESPACE/POD", namespace+"/"+name)
	}
	s, err := g.connect(cmd)
	if err != nil {
		return nil, nil, err
	}
	pod, err := s.getPod(namespace, name)
	return s, pod, err
}

// explain returns what is known of each pod, in their order.
func (s *session) explain(pods []*cluster.Pod) ([]cluster.Explained, error) {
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
