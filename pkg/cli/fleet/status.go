package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

func statusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each node, and the pods that need attention",
		Long: "Show each node, and the pods that need attention. A node whose agent is absent, silent or too old\n" +
			"is unknown, and so are its mesh pods. Without -n, it covers all namespaces.",
		Example: "  " + program + " status\n  " + program + " status --all -n shop --node worker-1",
	}
	all := cmd.Flags().Bool("all", false, "list each pod; JSON always does")
	return g.acrossNodes(cmd, func(s *session) (cli.Result, error) {
		status, err := s.status()
		if err != nil {
			return cli.Result{}, err
		}
		write := func(p *cli.Page) {
			writeNodes(p, status.Nodes)
			writeMissingGuards(p, status.Nodes)
			writePods(p, status.Pods, *all)
			p.Gap()
			p.Line("%s", summary(status))
		}
		return cli.Result{Value: status, Write: write, Healthy: status.Healthy}, nil
	})
}

func (s *session) status() (cluster.Status, error) {
	answers, err := s.askAndCompare(agentapi.Status, func(answers []cluster.Answer) (nodes []string) {
		for _, pod := range cluster.NewStatus(&s.snapshot, answers, s.scope).Pods {
			if pod.Mismatch {
				nodes = append(nodes, pod.Node)
			}
		}
		return nodes
	})
	return cluster.NewStatus(&s.snapshot, answers, s.scope), err
}

// answering returns the nodes that are worth another question.
func answering(status cluster.Status) (nodes []string) {
	for _, node := range status.Nodes {
		if node.Health != cluster.Unknown {
			nodes = append(nodes, node.Name)
		}
	}
	return nodes
}

func writeNodes(p *cli.Page, nodes []cluster.NodeSummary) {
	p.Row("NODE", "HEALTH", "VERSION", "BACK END", "CAPTURED", "GUARDS", "NOTES")
	for _, node := range nodes {
		captured := fmt.Sprintf("%d/%d", node.Captured, node.MeshPods)
		if node.Health == cluster.Unknown {
			captured = fmt.Sprintf("?/%d", node.MeshPods)
		}
		notes := slices.Concat([]string{node.Problem, node.Protection}, node.Caveats)
		notes = slices.DeleteFunc(notes, func(note string) bool { return note == "" })
		p.Row(node.Name, node.Health, cmp.Or(node.Version, "-"), cmp.Or(node.Backend, "-"), captured,
			cmp.Or(guardsOn(node), "-"), strings.Join(notes, "; "))
	}
}

func guardsOn(node cluster.NodeSummary) string {
	var names []string
	for _, guard := range node.Guards {
		if guard.On {
			names = append(names, string(guard.Name))
		}
	}
	return strings.Join(names, ",")
}

// writeMissingGuards says what it would take to get the guards that are off, once for each distinct text.
func writeMissingGuards(p *cli.Page, nodes []cluster.NodeSummary) {
	lacking := map[agentapi.Guard][]string{}
	for _, node := range nodes {
		for _, guard := range node.Guards {
			if !guard.On && guard.Detail != "" {
				lacking[guard] = append(lacking[guard], node.Name)
			}
		}
	}
	if len(lacking) == 0 {
		return
	}
	p.Gap()
	byText := func(a, b agentapi.Guard) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Detail, b.Detail))
	}
	for _, guard := range slices.SortedFunc(maps.Keys(lacking), byText) {
		p.Line("No %s guard on %s: %s", guard.Name, firstFew(lacking[guard]), guard.Detail)
	}
}

func writePods(p *cli.Page, pods []cluster.PodSummary, all bool) {
	shown := func(pod cluster.PodSummary) bool { return all || pod.NeedsAttention() }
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
func summary(status cluster.Status) string {
	var meshPods, captured, waiting, held, bypassed, exempt int
	for _, node := range status.Nodes {
		meshPods += node.MeshPods
		captured += node.Captured
	}
	for _, pod := range status.Pods {
		switch {
		case pod.State == agentapi.Waiting && pod.Problem != "":
			held++
		case pod.State == agentapi.Waiting:
			waiting++
		case pod.State == agentapi.Bypassed:
			bypassed++
		case pod.State == agentapi.Captured && len(pod.Exemptions) > 0:
			exempt++
		}
	}
	text := fmt.Sprintf("Captured: %d of %s, on %s.",
		captured, cluster.Count(meshPods, "mesh pod"), cluster.Count(len(status.Nodes), "node"))
	if waiting > 0 {
		text += fmt.Sprintf(" Yet to start: %d.", waiting)
	}
	if held > 0 {
		text += fmt.Sprintf(" Held back: %d.", held)
	}
	if bypassed > 0 {
		text += fmt.Sprintf(" Passing their proxy by: %d.", bypassed)
	}
	if exempt > 0 {
		text += fmt.Sprintf(" With exempt traffic, which --all shows: %d.", exempt)
	}
	if unknown := len(status.Nodes) - len(answering(status)); unknown > 0 {
		text += fmt.Sprintf(" Unknown: %s.", cluster.Count(unknown, "node"))
	}
	if !status.Healthy {
		text += " Run " + program + " doctor."
	}
	return text
}
