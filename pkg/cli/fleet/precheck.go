package fleet

import (
	"errors"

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
			"pod, and print the command that switches. It reads the API server alone.",
		Example: "  " + program + " precheck --image registry.example/install-cni:0.2.0",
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
		result := cluster.Precheck(&s.snapshot, kubernetes, target)
		write := func(p *cli.Page) { writePrecheck(p, result) }
		return cli.Result{Value: result, Write: write, Healthy: result.Ready}, nil
	})
}

func writePrecheck(p *cli.Page, result cluster.PrecheckResult) {
	if result.Image != "" {
		p.Field("Runs now", result.Image)
		p.Row("Mesh pods:", result.MeshPods)
	}
	section := func(title string, findings []cluster.Folded) {
		if len(findings) > 0 {
			p.Gap()
			p.Line("%s", title)
			writeFindings(p, findings)
		}
	}
	section("WOULD DIFFER", result.Differences)
	section("STANDS AGAINST SWITCHING", result.Blockers)
	if result.Command == "" {
		return
	}
	p.Gap()
	if result.Ready {
		p.Line("Nothing stands against switching. To switch:")
	} else {
		p.Line("Fix what stands against it first. Then, to switch:")
	}
	p.Line("  %s", result.Command)
}
