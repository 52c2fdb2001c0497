package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// statusOptions are the flags that only status has.
type statusOptions struct {
	*globals
	cmd              *cobra.Command
	output           cli.Output
	all, wait, watch bool
	timeout          time.Duration
}

func statusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [POD | NAMESPACE/POD | TYPE/NAME]...",
		Short: "Show each node, and the pods that need attention",
		Long: "Show each node, and the pods that need attention. A node whose agent is absent, silent or too old\n" +
			"is unknown, and so are its mesh pods. Without -n or a name, it covers all namespaces.",
		Example: "  " + program + " status\n  " + program + " status --all -n shop --node worker-1\n" +
			"  " + program + " status deploy/cart -n shop -o wide\n  " + program + " status --wait --timeout 10m",
		ValidArgsFunction: g.completing(podArguments),
	}
	o := &statusOptions{globals: g, cmd: cmd}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		g.arguments = args
		return o.run()
	}
	g.bindSelection(cmd)
	o.output.Bind(cmd, "table", cli.JSON)
	f := cmd.Flags()
	f.BoolVar(&o.all, "all", false, "list each pod; JSON, -l and names always do")
	f.BoolVarP(&o.watch, "watch", "w", false, "print the status again whenever it changes")
	f.BoolVar(&o.wait, "wait", false, "wait until all is healthy, and the DaemonSet's newest agents answer")
	f.DurationVar(&o.timeout, "timeout", 5*time.Minute, "how long to wait; it ends --watch only if it is given")
	return offerNames(cmd, func(status cluster.Status) (names []string) {
		for _, pod := range o.listed(status) {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
		return names
	})
}

func (o *statusOptions) run() error {
	p := poller{cmd: o.cmd, read: o.read, print: o.print, wait: o.wait, watch: o.watch}
	if o.wait || o.cmd.Flags().Changed("timeout") {
		p.timeout = &o.timeout
	}
	switch {
	case o.timeout < 0:
		return errors.New("--timeout must not be negative")
	case o.wait || o.watch:
		return p.run()
	case p.timeout != nil:
		return errors.New("--timeout is for --wait and --watch")
	}
	status, err := o.read(o.cmd.Context())
	if err != nil {
		return err
	}
	// The snapshot is garbage now, and a large cluster's printed form needs its room.
	debug.FreeOSMemory()
	return o.print(status)
}

// read starts afresh each time, since a rollout replaces the agents' pods.
func (o *statusOptions) read(ctx context.Context) (cluster.Status, error) {
	s, err := o.connectAsAnyone(ctx, o.cmd)
	switch {
	case err != nil:
		return cluster.Status{}, err
	case s.tenant && o.wait:
		return cluster.Status{}, fmt.Errorf("waiting would not help: %w", errNotAsked)
	case s.tenant:
		return s.tenantStatus()
	}
	if err := s.readNodesInScope(); err != nil {
		return cluster.Status{}, err
	}
	status, err := s.status()
	if o.wait {
		s.awaitRollout(&status)
	}
	return status, err
}

// listed returns the pods that the table shows.
func (o *statusOptions) listed(status cluster.Status) (pods []cluster.PodSummary) {
	for _, pod := range status.Pods {
		if o.all || o.selects() || pod.NeedsAttention() {
			pods = append(pods, pod)
		}
	}
	return pods
}

func (o *statusOptions) print(status cluster.Status) error {
	write := func(p *cli.Page) {
		writeNodes(p, status.Nodes)
		writeMissingGuards(p, status.Nodes)
		writePods(p, o.listed(status))
		p.Gap()
		writeNotChecked(p, status.NotChecked)
		p.Line("%s", summary(status))
		if o.watch {
			p.Gap()
		}
	}
	return o.output.Print(o.cmd, cli.Result{Value: status, Write: write, Healthy: status.Healthy})
}

func (s *session) status() (cluster.Status, error) {
	if err := s.narrow(); err != nil {
		return cluster.Status{}, err
	}
	answers, err := s.askAndCompare(agentapi.Status, func(answers []cluster.Answer) []string {
		return cluster.MismatchedNodes(&s.snapshot, answers, s.scope)
	})
	if err != nil {
		return cluster.Status{}, err
	}
	status := cluster.NewStatus(&s.snapshot, answers, s.scope)
	if s.selects() {
		s.addNodeless(&status)
	}
	err = s.addMistakes(&status)
	return status, err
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
	row := func(cells []any, ambient, ztunnels any, notes string) {
		if p.Wide {
			cells = append(cells, ambient, ztunnels)
		}
		p.Row(append(cells, notes)...)
	}
	row([]any{"NODE", "HEALTH", "VERSION", "BACK END", "CAPTURED", "GUARDS"}, "AMBIENT", "ZTUNNELS", "NOTES")
	for _, node := range nodes {
		captured := fmt.Sprintf("%d/%d", node.Captured, node.MeshPods)
		ambient, ztunnels := fmt.Sprint(node.Ambient), fmt.Sprint(node.Ztunnels)
		if node.Health == cluster.Unknown {
			captured, ambient, ztunnels = fmt.Sprintf("?/%d", node.MeshPods), "-", "-"
		}
		notes := slices.Concat([]string{node.Problem, node.Protection}, node.Caveats)
		notes = slices.DeleteFunc(notes, func(note string) bool { return note == "" })
		row([]any{node.Name, node.Health, cmp.Or(node.Version, "-"), cmp.Or(node.Backend, "-"), captured,
			cmp.Or(guardsOn(node), "-")}, ambient, ztunnels, strings.Join(notes, "; "))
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
		p.Line("No %s guard on %s: %s", guard.Name, p.List(lacking[guard]), guard.Detail)
	}
}

func writePods(p *cli.Page, pods []cluster.PodSummary) {
	if len(pods) == 0 {
		return
	}
	row := func(cells []any, uid, reason string) {
		if p.Wide {
			cells = append(cells, uid)
		}
		p.Row(append(cells, reason)...)
	}
	p.Gap()
	row([]any{"POD", "NODE", "MODE", "STATE"}, "UID", "REASON")
	for _, pod := range pods {
		row([]any{pod.Namespace + "/" + pod.Name, cmp.Or(pod.Node, "-"), pod.Mode, pod.State},
			cmp.Or(pod.UID, "-"), cli.Remarks(pod.PodStatus))
	}
}

// summary is the last line, which says what to do.
func summary(status cluster.Status) string {
	var meshPods, captured, waiting, held, bypassed, keptOut, exempt int
	for _, node := range status.Nodes {
		meshPods += node.MeshPods
		captured += node.Captured
	}
	for _, pod := range status.Pods {
		switch {
		case pod.KeptOut:
			keptOut++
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
	if keptOut > 0 {
		text += fmt.Sprintf(" Kept out by a mistake: %d.", keptOut)
	}
	if exempt > 0 {
		text += fmt.Sprintf(" With exempt traffic, which --all shows: %d.", exempt)
	}
	if unknown := len(status.Nodes) - len(answering(status)); unknown > 0 {
		text += fmt.Sprintf(" Unknown: %s.", cluster.Count(unknown, "node"))
	}
	if status.Problem != "" {
		text += " No all-clear: " + status.Problem + "."
	} else if !status.Healthy {
		text += " Run " + program + " doctor."
	}
	return text
}
