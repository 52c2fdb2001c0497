package fleet

import (
	"github.com/spf13/cobra"

	"istio-cni/internal/program/cli"
	"istio-cni/internal/pure/message"
	"istio-cni/internal/pure/survey"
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
	g.bindNode(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		s, err := g.survey(cmd)
		if err != nil {
			return err
		}
		report, err := s.report(reporter.Period())
		if err != nil {
			return err
		}
		return reporter.Print(report)
	}
	return cmd
}

func (s *session) report(period survey.Period) (survey.Report, error) {
	answers, err := s.askAll(questionsFor(s.snapshot.Nodes, message.Report))
	if err != nil {
		return survey.Report{}, err
	}
	var doubtful []string
	for _, pod := range survey.NewReport(&s.snapshot, answers, s.scope, period).Pods {
		if survey.IsUnlisted(pod.PodStatus) {
			doubtful = append(doubtful, pod.Node)
		}
	}
	err = s.dropDeparted(doubtful)
	return survey.NewReport(&s.snapshot, answers, s.scope, period), err
}
