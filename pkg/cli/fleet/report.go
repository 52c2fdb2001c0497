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
			"length, what is exempt, and when each node's history starts.",
		Example: "  " + program + " report --since 7d\n  " + program + " report -n shop -o json",
	}
	period := cli.BindSince(cmd)
	return g.acrossNodes(cmd, func(s *session) (cli.Result, error) {
		report, err := s.report(period())
		return cli.ReportResult(report), err
	})
}

func (s *session) report(period cluster.Period) (cluster.Report, error) {
	answers, err := s.askAndCompare(agentapi.Report, func(answers []cluster.Answer) (nodes []string) {
		for _, pod := range cluster.NewReport(&s.snapshot, answers, s.scope, period).Pods {
			if pod.Mismatch {
				nodes = append(nodes, pod.Node)
			}
		}
		return nodes
	})
	return cluster.NewReport(&s.snapshot, answers, s.scope, period), err
}
