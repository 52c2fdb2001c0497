package fleet

import (
	"cmp"
	"errors"
	"io"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/htmlreport"
)

func reportCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Show whether each mesh pod was captured throughout a period",
		Long: "Give the evidence for an audit: each gap with its cause and length, what was exempt, when ztunnel was\n" +
			"away, and what the report does not cover. It includes the nodes that have left the cluster.",
		Example: "  " + program + " report --since 7d\n" +
			"  " + program + " report --since 2026-03-01 --until 2026-03-31 -o html >march.html\n" +
			"  " + program + " report -n shop -o csv",
	}
	periodOf := cli.BindPeriod(cmd)
	g.bindSelection(cmd)
	return cli.Printing(cmd, "table", func() (cli.Result, error) {
		period, err := periodOf()
		if err != nil {
			return cli.Result{}, err
		}
		// A node or a namespace that is gone is no mistake if some history speaks of it.
		s, missing := g.connectToNodes(cmd)
		if missing != nil && !errors.Is(missing, errMissing) {
			return cli.Result{}, missing
		}
		report, err := s.report(period)
		if err != nil {
			return cli.Result{}, err
		}
		if missing != nil && (len(report.Nodes) == 0 || !s.hasScope() && len(report.Namespaces) == 0) {
			return cli.Result{}, errors.Join(missing, s.whyNoHistory())
		}
		result := cli.ReportResult(report)
		result.Documents[htmlreport.Format] = func(w io.Writer) error { return htmlreport.Write(w, report) }
		return result, nil
	}, cli.CSV, htmlreport.Format)
}

func (s *session) whyNoHistory() error {
	archive := s.snapshot.Archive
	return cmp.Or(archive.Err, errors.New(cmp.Or(archive.Unavailable, "no history of that period has it")))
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
	if err != nil {
		return cluster.Report{}, err
	}
	s.snapshot.Archive = s.readArchive(answers)
	report := cluster.NewReport(&s.snapshot, answers, s.scope, period)
	if s.selects() {
		report = report.Select(s.selector, keysOf(s.snapshot.Pods))
	}
	return report, s.ctx.Err()
}

// readArchive reads the stored histories that can add something to the agents' answers.
func (s *session) readArchive(answers []cluster.Answer) cluster.Archive {
	byNode := map[string]cluster.Answer{}
	for _, answer := range answers {
		byNode[answer.Node] = answer
	}
	chosen := query{
		group: "/apis/" + nodehistory.Group + "/" + nodehistory.Version, resource: nodehistory.Resource,
		fields: fieldIs("metadata.name", s.node),
	}
	objects, err := list(s.ctx, s.api, chosen, func(object *nodehistory.Object) bool {
		answer, asked := byNode[object.Metadata.Name]
		return !asked || answer.Needs(object)
	})
	archive := cluster.Archive{Objects: map[string]*nodehistory.Object{}}
	for _, object := range objects {
		archive.Objects[object.Metadata.Name] = object
	}
	switch {
	case apierrors.IsNotFound(err):
		archive.Unavailable = "the cluster has no resource " + nodehistory.Resource + "." + nodehistory.Group
	case apierrors.IsForbidden(err):
		archive.Unavailable = err.Error()
	default:
		archive.Err = err
	}
	if s.node != "" && len(answers) > 0 {
		// The question is about no node that has gone.
		archive.Unavailable = ""
	}
	return archive
}
