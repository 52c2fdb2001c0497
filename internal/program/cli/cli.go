// Package cli holds the subcommands of install-cni.
package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"istio-cni/internal/pure/manifest"
	"istio-cni/internal/pure/settings"
	"istio-cni/pkg/agentapi"
)

// ErrUnhealthy means that a command has printed its answer, and that the answer is bad news.
var ErrUnhealthy = errors.New("something is wrong")

// Commands returns the subcommands.
func Commands() []*cobra.Command {
	return []*cobra.Command{statusCommand(), explainCommand(), doctorCommand(), annotateCommand()}
}

// options are what the commands that ask the agent share.
type options struct {
	// variables are the flags that can be set in the environment, as the agent's are.
	variables pflag.FlagSet
	runDir    string
	format    string
}

func (o *options) bind(cmd *cobra.Command, formats ...string) {
	settings.RunDirFlag(&o.variables, &o.runDir)
	cmd.Flags().AddFlagSet(&o.variables)
	cmd.Flags().StringVarP(&o.format, "output", "o", formats[0], "one of "+strings.Join(formats, ", "))
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if !slices.Contains(formats, o.format) {
			return fmt.Errorf("the output format %q is not one of %s", o.format, strings.Join(formats, ", "))
		}
		return settings.FromEnvironment(&o.variables)
	}
}

func (o *options) ask(req agentapi.Request) (agentapi.Reply, error) {
	reply, err := agentapi.Call(o.runDir, time.Now().Add(35*time.Second), req, nil)
	if err != nil {
		return reply, fmt.Errorf("no agent answers (%w). Run this in an istio-cni-node pod; if you did, its log and /readyz say what it waits for", err)
	} else if reply.Error != "" {
		return reply, errors.New(reply.Error)
	}
	return reply, nil
}

// A page collects text whose tab-separated cells are lined up.
type page struct{ bytes.Buffer }

func (p *page) line(format string, args ...any) { fmt.Fprintf(&p.Buffer, format+"\n", args...) }

// print writes the answer as JSON or as the page.
func (o *options) print(cmd *cobra.Command, answer any, p *page, healthy bool) (err error) {
	switch o.format {
	case "json":
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		err = encoder.Encode(answer)
	case "nftables", "iptables":
		_, err = p.WriteTo(cmd.OutOrStdout())
	default:
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		_, err = p.WriteTo(table)
		err = cmp.Or(err, table.Flush())
	}
	if err == nil && !healthy {
		return ErrUnhealthy
	}
	return err
}

func statusCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the node's install state, and whether each pod is captured",
		Example: `  kubectl exec -n istio-system ds/istio-cni-node -- install-cni status
  install-cni status -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.ask(agentapi.Request{Op: agentapi.Status})
			if err != nil {
				return err
			}
			node, p := reply.Node, &page{}
			healthy := node.Problem == "" && (!node.Ambient || node.Ztunnels > 0)
			p.line("Node:\t%s (istio-cni %s)", node.Name, node.Version)
			if node.Problem != "" {
				p.line("Not ready:\t%s", node.Problem)
			} else {
				p.line("Installed:\t%s", node.Config)
			}
			p.line("Back end:\t%s, because %s", node.Backend, node.BackendWhy)
			if node.Ambient {
				p.line("ztunnel:\t%d connected", node.Ztunnels)
			} else {
				p.line("ztunnel:\tambient mode is off")
			}
			p.line("\nPOD\tMODE\tSTATE\tREASON")
			for _, pod := range node.Pods {
				healthy = healthy && pod.State.Healthy()
				p.line("%s/%s\t%s\t%s\t%s", pod.Namespace, pod.Name, pod.Mode, pod.State, strings.Join(append([]string{cmp.Or(pod.Problem, pod.Reason)}, pod.Warnings...), "; "))
			}
			return o.print(cmd, node, p, healthy)
		},
	}
	o.bind(cmd, "table", "json")
	return cmd
}

func doctorCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for what is wrong on the node, and say how to fix it",
		Example: `  kubectl exec -n istio-system ds/istio-cni-node -- install-cni doctor
  install-cni doctor -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.ask(agentapi.Request{Op: agentapi.Doctor})
			if err != nil {
				return err
			}
			p := &page{}
			for _, f := range reply.Findings {
				p.line("%s\t%s\n\tFix: %s", f.Check, f.Problem, f.Fix)
			}
			if len(reply.Findings) == 0 {
				p.line("No problems found.")
			}
			return o.print(cmd, append([]agentapi.Finding{}, reply.Findings...), p, len(reply.Findings) == 0)
		},
	}
	o.bind(cmd, "table", "json")
	return cmd
}

func annotateCommand() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "annotate -f FILE",
		Short: "Add istio-cni to the Multus networks of each pod in a manifest",
		Long: "Print a manifest with default/istio-cni added to k8s.v1.cni.cncf.io/networks in each Pod and pod template.\n" +
			"The networks that are there stay, and so does everything else, comments included.",
		Example: `  istioctl kube-inject -f app.yaml | install-cni annotate -f - | kubectl apply -f -`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			data, err := readManifest(cmd, file)
			if err != nil {
				return err
			}
			if data, err = manifest.Annotate(data); err != nil {
				return fmt.Errorf("%s: %w", file, err)
			}
			if pods, _, _ := manifest.Pods(data); len(pods) == 0 {
				cmd.PrintErrln("install-cni: warning:", file, "holds no Pod and no pod template")
			}
			_, err = cmd.OutOrStdout().Write(data)
			return err
		},
	}
	cmd.Flags().StringVarP(&file, "filename", "f", "", "YAML or JSON manifest, or - for standard input")
	_ = cmd.MarkFlagRequired("filename")
	return cmd
}

func readManifest(cmd *cobra.Command, name string) ([]byte, error) {
	if name == "-" {
		return manifest.Read(cmd.InOrStdin())
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return manifest.Read(file)
}
