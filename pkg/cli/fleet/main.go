// Package fleet holds the commands of the kubectl plugin. They read the API server, and ask each
// node's agent through a port-forward to its loopback. They change nothing.
//
// They are apart from package cli so that the agent's binary links neither cli-runtime nor the port-forward code.
//
// A result takes some seconds to gather, so it can be behind a cluster that changes.
package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/klog/v2"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

const program = "kubectl istio-cni"

// Main runs the plugin, and returns its exit status.
func Main() int {
	// client-go would log what servers send it, unescaped. Its errors are returned to us as well.
	klog.SetLogger(klog.Logger{})
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends the program, even while it waits for standard input.
	context.AfterFunc(ctx, stop)
	root := rootCommand()
	root.SetContext(ctx)
	if strings.TrimSuffix(filepath.Base(os.Args[0]), ".exe") == completerName {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}
	return cli.Execute(root)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kubectl-istio_cni",
		Short: "Show whether each mesh pod in a cluster is captured",
		Long: "Show whether each mesh pod in a cluster is captured. It only reads.\n\n" +
			"The commands exit with 1 when they find something wrong, and with 2 when they cannot do their work.",
		Version:     agentapi.Version,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: program},
	}
	g := &globals{kubectl: genericclioptions.NewConfigFlags(true)}
	flags := root.PersistentFlags()
	g.kubectl.AddFlags(flags)
	// kubectl's own text says that 0 waits for ever.
	flags.Lookup("request-timeout").Usage = "how long to wait for each answer of the API server; 0 means 1m"
	flags.StringVar(&g.istioNamespace, "istio-namespace", "",
		"namespace of the agents; unset, that of the DaemonSet istio-cni-node")
	flags.DurationVar(&g.agentTimeout, "agent-timeout", 5*time.Second,
		"how long to wait for each agent; four times that for its findings and its files")
	root.AddCommand(
		statusCommand(g), explainCommand(g), offerNames(doctorCommand(g), podsWithFindings), precheckCommand(g),
		offerNames(reportCommand(g), podsWithFaults), bundleCommand(g), versionCommand(g),
	)
	for _, cmd := range root.Commands() {
		offerFormats(cmd)
	}
	// This one prints the user's own manifest, which must not be converted.
	root.AddCommand(cli.AnnotateCommand(program))
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		g.addCompletions(cmd)
	}
	return root
}

// globals are the flags of all commands, and what chooses nodes and pods in those that take it.
type globals struct {
	kubectl        *genericclioptions.ConfigFlags
	istioNamespace string
	agentTimeout   time.Duration
	node           string
	selector       string
	allNamespaces  bool
	// arguments name pods and workloads.
	arguments []string
}

func (g *globals) bindNode(cmd *cobra.Command) {
	cmd.Flags().StringVar(&g.node, "node", "", "look at this node alone")
}

// usualNamespace is that of a pod which names none. As in kubectl, the context's is the default.
func (g *globals) usualNamespace() string {
	if *g.kubectl.Namespace != "" {
		return *g.kubectl.Namespace
	}
	namespace, _, err := g.kubectl.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		// Manifests need no kubeconfig, and whatever does need one reports its fault.
		return "default"
	}
	return namespace
}

// A session is one command's view of the cluster.
type session struct {
	*globals
	cmd *cobra.Command
	ctx context.Context
	api *apiServer
	// scope is the value of -n. The context's namespace does not narrow it, lest it hide a pod.
	scope    cluster.Scope
	snapshot cluster.Snapshot
	hasPods  bool
	// usual is the namespace of an argument that names none.
	usual string
	// selected holds NAMESPACE/POD of the pods to which answers are kept. It is nil if they are kept to none.
	selected map[string]bool
	// tenant says that the user may not look for the agents, so that none is asked.
	tenant bool
}

// newSession checks the flags, and reads nothing yet.
func (g *globals) newSession(ctx context.Context, cmd *cobra.Command) (*session, error) {
	if err := g.checkSelection(); err != nil {
		return nil, err
	}
	if g.agentTimeout <= 0 {
		return nil, errors.New("--agent-timeout must be more than 0")
	}
	config, err := g.kubectl.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	api, err := newAPIServer(config)
	if err != nil {
		return nil, err
	}
	s := &session{globals: g, cmd: cmd, ctx: ctx, api: api, usual: g.usualNamespace()}
	if !g.allNamespaces && len(g.arguments) == 0 {
		s.scope = cluster.Scope(*g.kubectl.Namespace)
	}
	return s, nil
}

// connect reads how the agent is installed, where its pods are, and the namespaces.
func (g *globals) connect(cmd *cobra.Command) (*session, error) {
	s, err := g.newSession(cmd.Context(), cmd)
	if err != nil {
		return nil, err
	}
	if err := s.readInstall(); err != nil {
		return nil, err
	}
	return s, s.readAgentsAndNamespaces()
}

func (s *session) readAgentsAndNamespaces() error {
	if err := s.readAgents(); err != nil {
		return err
	}
	return s.readNamespaces()
}

// errMissing begins the message for a node or a namespace that a flag names, and that the cluster lacks.
var errMissing = errors.New("the cluster has no")

// connectToNodes is connect, and also reads the nodes that the flags choose. After errMissing the session is usable.
func (g *globals) connectToNodes(cmd *cobra.Command) (*session, error) {
	s, err := g.connect(cmd)
	if err != nil {
		return nil, err
	}
	return s, s.readNodesInScope()
}

func (s *session) readNodesInScope() error {
	if err := s.readNodes(); err != nil || s.hasScope() {
		return err
	}
	return fmt.Errorf("%w namespace %q", errMissing, s.scope)
}

// hasScope reports whether the namespace that -n names, if any, exists.
func (s *session) hasScope() bool {
	_, exists := s.snapshot.Namespaces[string(s.scope)]
	return exists || s.scope == ""
}
