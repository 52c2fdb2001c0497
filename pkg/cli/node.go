package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/settings"
)

// Ask sends a request to the agent whose socket is in runDir. An error means that no agent answered.
type Ask func(runDir string, deadline time.Time, request agentapi.Request) (agentapi.Reply, error)

// NodeCommands returns the subcommands of install-cni that show what the node's agent knows.
func NodeCommands(ask Ask) []*cobra.Command {
	return []*cobra.Command{
		nodeStatus(ask), nodeExplain(ask), nodeDoctor(ask), nodeReport(ask), AnnotateCommand("install-cni"),
	}
}

// answerTimeout is longer than the agent's own limit for a request, so that its reason gets through.
const answerTimeout = 35 * time.Second

var errEmptyReply = errors.New("the agent gave an empty answer")

// localAgent is the agent on this node.
type localAgent struct {
	call   Ask
	runDir string
}

// bindAgent defines the flag that says where the agent is. It is also a variable, as in the agent.
func bindAgent(cmd *cobra.Command, ask Ask) *localAgent {
	agent := &localAgent{call: ask}
	variables := pflag.NewFlagSet("", pflag.ContinueOnError)
	settings.RunDirFlag(variables, &agent.runDir)
	cmd.Flags().AddFlagSet(variables)
	cmd.PreRunE = func(*cobra.Command, []string) error { return settings.FromEnvironment(variables) }
	return agent
}

func (a *localAgent) ask(request agentapi.Request) (agentapi.Reply, error) {
	reply, err := a.call(a.runDir, time.Now().Add(answerTimeout), request)
	if err != nil {
		return reply, fmt.Errorf("no agent answers (%w). Run this in an istio-cni-node pod; "+
			"if you did, its log and /readyz say what it waits for", err)
	}
	if reply.Error != "" {
		return reply, errors.New(reply.Error)
	}
	return reply, nil
}

// askingAgent completes a command that sends the agent one request, and prints what present makes of the reply.
func askingAgent(
	cmd *cobra.Command, ask Ask, op agentapi.Op, present func(agentapi.Reply) (Result, error), documents ...string,
) *cobra.Command {
	agent := bindAgent(cmd, ask)
	return Printing(cmd, "table", func() (Result, error) {
		reply, err := agent.ask(agentapi.Request{Op: op})
		if err != nil {
			return Result{}, err
		}
		return present(reply)
	}, documents...)
}

func nodeStatus(ask Ask) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the node's install state, and whether each pod is captured",
		Example: `  kubectl exec -n istio-system ds/istio-cni-node -- install-cni status
  install-cni status -o json`,
	}
	return askingAgent(cmd, ask, agentapi.Status, func(reply agentapi.Reply) (Result, error) {
		node := reply.Node
		if node == nil {
			return Result{}, errEmptyReply
		}
		healthy := cluster.NodeProblem(node) == ""
		for _, pod := range node.Pods {
			healthy = healthy && pod.State.Healthy()
		}
		write := func(p *Page) { writeNode(p, node) }
		return Result{Value: node, Write: write, Healthy: healthy}, nil
	})
}

func writeNode(p *Page, node *agentapi.NodeStatus) {
	p.Field("Node", fmt.Sprintf("%s (istio-cni %s)", node.Name, node.Version))
	if node.Problem != "" {
		p.Field("Not ready", node.Problem)
	} else {
		p.Field("Installed", node.Config)
	}
	p.Field("Back end", fmt.Sprintf("%s, because %s", node.Backend, node.BackendWhy))
	if node.Ambient {
		p.Field("ztunnel", fmt.Sprintf("%d connected", node.Ztunnels))
	} else {
		p.Field("ztunnel", "ambient mode is off")
	}
	p.Field("Problem", node.ProbeProblem)
	p.Field("Protection", node.Protection)
	for _, guard := range node.Guards {
		if guard.On {
			p.Field("Guard", string(guard.Name)+" is on")
		} else {
			p.Field("Guard", fmt.Sprintf("%s is off: %s", guard.Name, guard.Detail))
		}
	}
	p.Field("Caveat", node.Caveats...)
	p.Gap()
	p.Row("POD", "MODE", "STATE", "REASON")
	for _, pod := range node.Pods {
		p.Row(pod.Namespace+"/"+pod.Name, pod.Mode, pod.State, Remarks(pod))
	}
}

// Remarks says in one line why a pod has its state, and all that qualifies it.
func Remarks(pod agentapi.PodStatus) string {
	remarks := append([]string{cmp.Or(pod.Problem, pod.Reason)}, pod.Warnings...)
	return strings.Join(append(remarks, qualifications(pod)...), "; ")
}

func qualifications(pod agentapi.PodStatus) (phrases []string) {
	for _, exemption := range pod.Exemptions {
		phrases = append(phrases, "exempt: "+exemption)
	}
	for _, caveat := range pod.Caveats {
		phrases = append(phrases, "caveat: "+caveat)
	}
	return phrases
}

func nodeExplain(ask Ask) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain (NAMESPACE/POD | -f FILE)",
		Short: "Say which mode a pod gets and why, and where a connection lands",
		Long: "Say which mode a pod gets and why, and list its rules. With --to or --inbound, say where that\n" +
			"connection lands and what decides it. A pod's name is looked up by the agent. A file needs no\n" +
			"cluster, and is judged by the flags.",
		Example: `  install-cni explain shop/cart-7d9f-x2x4z
  install-cni explain shop/cart-7d9f-x2x4z --to 10.96.0.10:5432
  install-cni explain -f deployment.yaml --namespace-labels istio.io/dataplane-mode=ambient --inbound 8080
  istioctl kube-inject -f app.yaml | install-cni explain -f - -o nftables`,
	}
	explainer := NewExplainer(cmd, "IP:PORT")
	agent := bindAgent(cmd, ask)
	namespace := cmd.Flags().StringP("namespace", "n", "default", "namespace of pods that name none")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return explainer.Manifests(*namespace)
		}
		if _, err := explainer.Connection(); err != nil {
			return err
		}
		var pod agentapi.Sandbox
		pod.Namespace, pod.Name = SplitPod(args[0], *namespace)
		reply, err := agent.ask(agentapi.Request{Op: agentapi.Explain, Sandbox: pod})
		if err != nil {
			return err
		}
		if reply.Pod == nil {
			return errEmptyReply
		}
		return explainer.Pods(cluster.Explained{Pod: *reply.Pod, Node: reply.Node})
	}
	return cmd
}

func nodeDoctor(ask Ask) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for what is wrong on the node, and say how to fix it",
		Example: `  kubectl exec -n istio-system ds/istio-cni-node -- install-cni doctor
  install-cni doctor -o json`,
	}
	return askingAgent(cmd, ask, agentapi.Doctor, func(reply agentapi.Reply) (Result, error) {
		// No findings are [] in JSON, not null.
		findings := append([]agentapi.Finding{}, reply.Findings...)
		write := func(p *Page) {
			for _, f := range findings {
				p.Row(f.Check, f.Problem)
				p.Row("", "Fix: "+f.Fix)
			}
			if len(findings) == 0 {
				p.Line("No problems found.")
			}
		}
		return Result{Value: findings, Write: write, Healthy: len(findings) == 0}, nil
	})
}

func nodeReport(ask Ask) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Show whether each mesh pod on the node was captured throughout a period",
		Example: `  kubectl exec -n istio-system ds/istio-cni-node -- install-cni report
  install-cni report --since 2026-03-01 --until 2026-03-31 -o csv`,
	}
	periodOf := BindPeriod(cmd)
	return askingAgent(cmd, ask, agentapi.Report, func(reply agentapi.Reply) (Result, error) {
		period, err := periodOf()
		if err != nil {
			return Result{}, err
		}
		if reply.History == nil {
			return Result{}, errEmptyReply
		}
		answers := []cluster.Answer{{Node: reply.History.Node, Reply: reply}}
		return ReportResult(cluster.NewReport(&cluster.Snapshot{}, answers, "", period)), nil
	}, CSV)
}
