// Command install-cni is the node agent and, with a subcommand, the operator's tool.
package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/internal/program/cli"
	"istio-cni/internal/pure/settings"
	"istio-cni/internal/pure/version"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent"
)

func main() {
	var set settings.Settings
	root := &cobra.Command{
		Use:   "install-cni",
		Short: "Run the istio-cni node agent",
		Long: "Run the istio-cni node agent. Each flag is also a variable: --ambient-enabled is AMBIENT_ENABLED.\n\n" +
			"The subcommands exit with 1 when they find something wrong, and with 2 when they cannot do their work.",
		Version:           version.Version,
		Args:              cobra.NoArgs,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := errors.Join(settings.FromEnvironment(cmd.Flags()), set.Validate()); err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
			defer stop()
			return nodeagent.Run(ctx, &set)
		},
	}
	set.Flags(root.Flags())
	root.AddCommand(cli.NodeCommands(askAgent)...)
	os.Exit(cli.Execute(root))
}

func askAgent(runDir string, deadline time.Time, request agentapi.Request) (agentapi.Reply, error) {
	return agentapi.Call(runDir, deadline, request, nil)
}
