package fleet

import (
	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

func reportCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Show since when each mesh pod is captured, each gap, and what is exempt",
		Long: "Give the evidence for an audit: since when each mesh pod is captured, each gap with its cause and\n" +
			"length, what is exempt, and from when on each node's agent can vouch for that.",
		Example: "  " + program + " report --since 7d\n  " + program + " report -n shop -o json",
		Args:    cobra.NoArgs,
	}
	reporter := cli.NewReporter(cmd)
	return g.surveying(cmd, func(s *session) error {
		report, err := s.report(reporter.Period())
		if err != nil {
			return err
		}
		return reporter.Print(report)
	})
}

func (s *session) report(period cluster.Period) (cluster.Report, error) {
	answers, err := s.census(agentapi.Report, func(answers []cluster.Answer) (nodes []string) {
		for _, pod := range cluster.NewReport(&s.snapshot, answers, s.scope, period).Pods {
			if cluster.InDispute(pod.PodStatus) {
				nodes = append(nodes, pod.Node)
			}
		}
		return nodes
	})
	return cluster.NewReport(&s.snapshot, answers, s.scope, period), err
}
