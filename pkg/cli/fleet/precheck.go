package fleet

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

func precheckCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "precheck",
		Short: "Say what would differ after switching from Istio's CNI, and how to switch",
		Long: "On a cluster that runs Istio's CNI, say what would differ after switching, for each setting and each\n" +
			"pod, and print the command for the next step. It asks the agents only whether they are ours.",
		Example: "  " + program + " precheck --image registry.example/install-cni:0.1.0",
	}
	var target cluster.SwitchTarget
	cmd.Flags().StringVar(&target.Image, "image", "REGISTRY/install-cni:"+agentapi.Version, "image to name in the command")
	cmd.Flags().StringVar(&target.Chart, "chart", "deploy/charts/istio-cni", "chart to name in the command")
	return cli.Printing(cmd, "table", func() (cli.Result, error) {
		if *g.kubectl.Namespace != "" {
			return cli.Result{}, errors.New("a switch affects every namespace, so precheck takes no -n; " +
				"to say where Istio's CNI runs, give --istio-namespace")
		}
		s, err := g.connectToNodes(cmd)
		if err != nil {
			return cli.Result{}, err
		}
		if err := s.readPods(); err != nil {
			return cli.Result{}, err
		}
		kubernetes, err := s.api.version(s.ctx)
		if err != nil {
			return cli.Result{}, err
		}
		// Without the right to port-forward, the DaemonSet alone says whether the cluster has switched.
		answers, err := s.askAll(questionsFor(s.snapshot.Nodes, agentapi.Status))
		if err != nil && !errors.Is(err, errForbidden) {
			return cli.Result{}, err
		}
		result := cluster.Precheck(&s.snapshot, answers, kubernetes, target)
		write := func(p *cli.Page) { writePrecheck(p, result) }
		return cli.Result{Value: result, Write: write, Healthy: result.Ready}, nil
	})
}

func writePrecheck(p *cli.Page, result cluster.PrecheckResult) {
	if result.Image != "" {
		p.Field("Image", result.Image)
		p.Field("Switched", describeProgress(p, result))
		p.Row("Mesh pods:", result.MeshPods)
		p.Field("Back end", result.Backend+", with the command below")
	}
	section := func(title string, findings []cluster.Folded) {
		if len(findings) > 0 {
			p.Gap()
			p.Line("%s", title)
			writeFindings(p, findings)
		}
	}
	section("STANDS AGAINST SWITCHING", result.Blockers)
	section("WOULD DIFFER", slices.DeleteFunc(slices.Clone(result.Differences), cluster.Folded.NeedsNoFix))
	section("WOULD DIFFER, WITH NOTHING TO DO", slices.DeleteFunc(slices.Clone(result.Differences),
		func(f cluster.Folded) bool { return !f.NeedsNoFix() }))
	if result.Command == "" {
		return
	}
	p.Gap()
	switch {
	case !result.Ready:
		p.Line("Fix what stands against it first.")
	case result.Switched == cluster.Switched:
		p.Line("This cluster has already switched. To check it, run %s doctor.", program)
	default:
		p.Line("Nothing stands against switching.")
	}
	p.Line("%s", describeCommand(result))
	p.Line("  %s", result.Command)
}

func describeProgress(p *cli.Page, result cluster.PrecheckResult) string {
	switch {
	case result.Switched != cluster.PartlySwitched:
		return string(result.Switched)
	case len(result.SwitchedNodes) == 0:
		return "partly: the DaemonSet already has our agent, but no node runs it yet"
	}
	return "partly: our agent already runs on " + p.List(result.SwitchedNodes)
}

func describeCommand(result cluster.PrecheckResult) string {
	switch {
	case result.Trial:
		return "To start a trial, in which a node switches only when you delete its agent's pod:"
	case result.InTrial:
		return "A trial is on, so a node switches when you delete its agent's pod. To end it, and switch any other nodes:"
	case result.Switched == cluster.Switched:
		return "To change its image:"
	case result.Switched == cluster.PartlySwitched:
		return "To switch the remaining nodes:"
	}
	return "To switch every node, in a rolling update:"
}
