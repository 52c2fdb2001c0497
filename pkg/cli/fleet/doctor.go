package fleet

import (
	"slices"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

func doctorCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [POD | NAMESPACE/POD | TYPE/NAME]...",
		Short: "Look for what is wrong on each node and in the labels, and say how to fix it",
		Long: "Show each node's findings, with like ones folded together, and the labels and annotations that do\n" +
			"not do what their author meant. Without -n, it covers all namespaces.",
		Example:           "  " + program + " doctor\n  " + program + " doctor -n shop -o json",
		ValidArgsFunction: g.completing(podArguments),
		Args: func(_ *cobra.Command, args []string) error {
			g.arguments = args
			return nil
		},
	}
	g.bindSelection(cmd)
	return cli.Printing(cmd, "table", func() (cli.Result, error) {
		s, err := g.connectToNodes(cmd)
		if err != nil {
			return cli.Result{}, err
		}
		status, err := s.status()
		if err != nil {
			return cli.Result{}, err
		}
		findings, err := s.findings(status)
		if err != nil {
			return cli.Result{}, err
		}
		write := func(p *cli.Page) {
			writeFindings(p, findings)
			p.Gap()
			writeNotChecked(p, status.NotChecked)
			nodes := cluster.Count(len(status.Nodes), "node")
			if len(findings) == 0 {
				p.Line("No problems found on %s.", nodes)
			} else {
				p.Line("Looked at %s, and found %s.", nodes, cluster.Count(len(findings), "problem"))
			}
		}
		return cli.Result{Value: findings, Write: write, Healthy: len(findings) == 0}, nil
	})
}

func (s *session) findings(status cluster.Status) ([]cluster.Folded, error) {
	answers, err := s.askAll(questionsFor(answering(status), agentapi.Doctor))
	if err != nil {
		return nil, err
	}
	chosen := query{group: coreGroup, resource: "nodes", fields: fieldIs("metadata.name", s.node)}
	nodes, err := list[cluster.Node](s.ctx, s.api, chosen, nil)
	if err != nil {
		return nil, err
	}
	findings := cluster.Diagnose(status, answers, s.scope)
	if slices.ContainsFunc(findings, cluster.Finding.LacksZtunnel) {
		q := query{group: coreGroup, resource: "pods", labels: cluster.ZtunnelLabel, fields: fieldIs("spec.nodeName", s.node)}
		ztunnels, err := list[cluster.ZtunnelPod](s.ctx, s.api, q, nil)
		if err != nil {
			return nil, err
		}
		cluster.NameZtunnels(findings, ztunnels)
	}
	if s.selects() {
		// Another node's taint is no problem of the chosen pods.
		isOther := func(node *cluster.Node) bool { return !slices.Contains(s.snapshot.Nodes, node.Metadata.Name) }
		nodes = slices.DeleteFunc(nodes, isOther)
	}
	findings = cluster.WithTaints(findings, &s.snapshot.Install, status, nodes, time.Now())
	return cluster.Fold(append(findings, cluster.CheckLabels(&s.snapshot, s.scope)...)), nil
}

func writeFindings(p *cli.Page, findings []cluster.Folded) {
	for _, f := range findings {
		p.Row(f.Check, f.Problem)
		writePlaces(p, "Pods", f.Pods)
		writePlaces(p, "Namespaces", f.Namespaces)
		if len(f.Nodes) == 1 {
			// An agent does not name its own node.
			p.Row("", "Node: "+f.Nodes[0])
		}
		writePlaces(p, "Nodes", f.Nodes)
		if !f.NeedsNoFix() {
			p.Row("", "Fix: "+f.Fix)
		}
	}
}

// writePlaces lists where a finding was made, if that is more than the one place that its text names.
func writePlaces(p *cli.Page, label string, names []string) {
	if len(names) > 1 {
		p.Row("", label+": "+p.List(names))
	}
}
