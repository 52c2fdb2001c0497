package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"istio-cni/internal/program/cli"
	"istio-cni/internal/pure/message"
	"istio-cni/internal/pure/survey"
)

func statusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each node, and the pods that need attention",
		Long: "Show each node, and the pods that need attention. A node whose agent is absent, silent or too old\n" +
			"is unknown, and so are its mesh pods. Without -n, it covers all namespaces.",
		Example: "  " + program + " status\n  " + program + " status --all -n shop --node worker-1",
		Args:    cobra.NoArgs,
	}
	var output cli.Output
	output.Bind(cmd, "table", cli.JSON)
	all := cmd.Flags().Bool("all", false, "list each pod; JSON always does")
	return g.surveying(cmd, func(s *session) error {
		status, err := s.status()
		if err != nil {
			return err
		}
		write := func(p *cli.Page) {
			writeNodes(p, status.Nodes)
			writePods(p, status.Pods, *all)
			p.Gap()
			p.Line("%s", summary(status))
		}
		return output.Print(cmd, cli.Answer{Value: status, Write: write, Healthy: status.Healthy})
	})
}

func (s *session) status() (survey.Status, error) {
	answers, err := s.census(message.Status, func(answers []survey.Answer) (nodes []string) {
		for _, pod := range survey.NewStatus(&s.snapshot, answers, s.scope).Pods {
			if survey.InDispute(pod.PodStatus) {
				nodes = append(nodes, pod.Node)
			}
		}
		return nodes
	})
	return survey.NewStatus(&s.snapshot, answers, s.scope), err
}

// answering returns the nodes that are worth another question.
func answering(status survey.Status) (nodes []string) {
	for _, node := range status.Nodes {
		if node.Health != survey.Unknown {
			nodes = append(nodes, node.Name)
		}
	}
	return nodes
}

func writeNodes(p *cli.Page, nodes []survey.Node) {
	p.Row("NODE", "HEALTH", "VERSION", "BACK END", "CAPTURED", "NOTES")
	for _, node := range nodes {
		captured := fmt.Sprintf("%d/%d", node.Captured, node.MeshPods)
		if node.Health == survey.Unknown {
			captured = fmt.Sprintf("?/%d", node.MeshPods)
		}
		notes := slices.Concat([]string{node.Problem, node.Protection}, node.Caveats)
		notes = slices.DeleteFunc(notes, func(note string) bool { return note == "" })
		p.Row(node.Name, node.Health, cmp.Or(node.Version, "-"), cmp.Or(node.Backend, "-"), captured,
			strings.Join(notes, "; "))
	}
}

func writePods(p *cli.Page, pods []survey.Pod, all bool) {
	shown := func(pod survey.Pod) bool { return all || pod.NeedsAttention() }
	if !slices.ContainsFunc(pods, shown) {
		return
	}
	p.Gap()
	p.Row("POD", "NODE", "MODE", "STATE", "REASON")
	for _, pod := range pods {
		if shown(pod) {
			p.Row(pod.Namespace+"/"+pod.Name, pod.Node, pod.Mode, pod.State, cli.Remarks(pod.PodStatus))
		}
	}
}

// summary is the last line, which says what to do.
func summary(status survey.Status) string {
	var meshPods, captured, waiting, exempt int
	for _, node := range status.Nodes {
		meshPods += node.MeshPods
		captured += node.Captured
	}
	for _, pod := range status.Pods {
		if pod.State == message.Waiting {
			waiting++
		}
		if pod.State == message.Captured && len(pod.Exemptions) > 0 {
			exempt++
		}
	}
	text := fmt.Sprintf("Captured: %d of %s, on %s.",
		captured, survey.Count(meshPods, "mesh pod"), survey.Count(len(status.Nodes), "node"))
	if waiting > 0 {
		text += fmt.Sprintf(" Yet to start: %d.", waiting)
	}
	if exempt > 0 {
		text += fmt.Sprintf(" With exempt traffic, which --all shows: %d.", exempt)
	}
	if unknown := len(status.Nodes) - len(answering(status)); unknown > 0 {
		text += fmt.Sprintf(" Unknown: %s.", survey.Count(unknown, "node"))
	}
	if !status.Healthy {
		text += " Run " + program + " doctor."
	}
	return text
}
