// Command install-cni is the node agent and, with a subcommand, the operator's tool.
package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

// heapShare of the cgroup's limit leaves room for the binary, for iptables, and for the kernel's part of our sockets.
const heapShare = 0.6

// gcPercent is half of Go's default. The heap is small, so a collection is cheap, and this saves a tenth of the memory.
const gcPercent = 50

func main() {
	root := agentCommand()
	root.AddCommand(cli.NodeCommands(askAgent)...)
	root.AddCommand(uninstallCommand(), pruneCommand())
	os.Exit(cli.Execute(root))
}

func agentCommand() *cobra.Command {
	var set settings.Settings
	command := &cobra.Command{
		Use:   "install-cni",
		Short: "Run the istio-cni node agent",
		Long: "Run the istio-cni node agent. Each flag is also a variable: --ambient-enabled is AMBIENT_ENABLED.\n\n" +
			"The subcommands exit with 1 when they find something wrong, and with 2 when they cannot do their work.",
		Version:           agentapi.Version,
		Args:              cobra.NoArgs,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(command *cobra.Command, _ []string) error {
			if err := errors.Join(settings.FromEnvironment(command.Flags()), set.Validate()); err != nil {
				return err
			}
			// Without a limit there is nothing to heed.
			_, _ = memlimit.Set(memlimit.WithRatio(heapShare))
			if os.Getenv("GOGC") == "" {
				debug.SetGCPercent(gcPercent)
			}
			ctx, stop := untilSignal()
			defer stop()
			return nodeagent.Run(ctx, &set)
		},
	}
	set.Flags(command.Flags())
	return command
}

func uninstallCommand() *cobra.Command {
	var set settings.Settings
	var wait bool
	command := &cobra.Command{
		Use:   "uninstall",
		Short: "Clean a node whose agent is dead",
		Long:  "Clean a node whose agent is dead. It needs the agent's mounts and settings, and no API server.",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			err := settings.FromEnvironment(command.Flags())
			// Only the API server would need the real name.
			set.Node = cmp.Or(set.Node, "this node")
			if err := errors.Join(err, set.Validate()); err != nil {
				return err
			}
			ctx, stop := untilSignal()
			defer stop()
			if wait {
				return nodeagent.RunUninstaller(ctx, &set, set.Log.Logger())
			}
			return install.CleanNode(ctx, &set, set.Log.Logger())
		},
	}
	set.Flags(command.Flags())
	command.Flags().BoolVar(&wait, "wait", false, "keep trying, then stay up and serve /readyz, as a DaemonSet must")
	return command
}

func pruneCommand() *cobra.Command {
	var days, mib uint16
	command := &cobra.Command{
		Use:   "prune-history",
		Short: "Delete old node histories from the API server",
		Long:  "Delete old node histories from the API server. The chart's CronJob runs this, with a role of its own.",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if days == 0 || mib == 0 {
				return errors.New("--history-retention-days and --history-max-total-mib must be 1 or more")
			}
			api, err := kube.InCluster("")
			if err != nil {
				return err
			}
			ctx, stop := untilSignal()
			defer stop()
			limits := history.ClusterLimits{Retention: time.Duration(days) * 24 * time.Hour, TotalBytes: int64(mib) << 20}
			return history.Prune(ctx, api, limits, settings.Log{}.Logger())
		},
	}
	command.Flags().Uint16Var(&days, "history-retention-days", 30, "days after its end for which a history is kept")
	command.Flags().Uint16Var(&mib, "history-max-total-mib", 256,
		"MiB that all histories may take; beyond it, those of nodes that have gone are dropped")
	return command
}

func untilSignal() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
}

func askAgent(runDir string, deadline time.Time, request agentapi.Request) (agentapi.Reply, error) {
	return agentapi.Call(runDir, deadline, request, nil)
}
