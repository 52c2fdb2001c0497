package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// bindSelection defines --node, -A and -l.
func (g *globals) bindSelection(cmd *cobra.Command) {
	g.bindNode(cmd)
	g.bindSelector(cmd)
}

// bindSelector defines -A and -l.
func (g *globals) bindSelector(cmd *cobra.Command) {
	flags := genericclioptions.ResourceBuilderFlags{LabelSelector: &g.selector, AllNamespaces: &g.allNamespaces}
	flags.AddFlags(cmd.Flags())
}

// checkSelection refuses flags and arguments that are malformed or contradict each other.
func (g *globals) checkSelection() error {
	if len(g.arguments) > 0 && (g.selector != "" || g.allNamespaces) {
		return errors.New("give either names, or -l and -A")
	}
	if _, err := labels.Parse(g.selector); err != nil {
		return fmt.Errorf("-l %q: %w", g.selector, err)
	}
	return nil
}

// selects reports whether the command is about certain pods, and not about whole namespaces.
func (g *globals) selects() bool { return g.selector != "" || len(g.arguments) > 0 }

// errEmptySelection keeps a misspelt selector from passing for an all-clear.
var errEmptySelection = fmt.Errorf("the selection %w", errNoPods)

// chosenPods returns the pods of each name, or else those of the selector. No group is empty. It passes over pods
// that have finished, since kubectl get pod -o name lists them too.
func (s *session) chosenPods() (groups [][]*cluster.Pod, err error) {
	if s.selector != "" {
		pods, err := s.podsOn(s.node)
		if err != nil || len(pods) == 0 {
			return nil, cmp.Or(err, errEmptySelection)
		}
		return append(groups, pods), nil
	}
	names := s.qualifiedArguments()
	for _, name := range names {
		switch pods, err := s.resolve(name); {
		case errors.Is(err, errFinished) && len(names) > 1:
			s.cmd.PrintErrf("%s: %s\n", program, cli.EscapeLine(err.Error()))
		case err != nil:
			return nil, err
		default:
			groups = append(groups, pods)
		}
	}
	if len(groups) == 0 {
		return nil, errEmptySelection
	}
	return groups, nil
}

// qualifiedArguments turns kubectl's TYPE NAME... into TYPE/NAME...
func (s *session) qualifiedArguments() (names []string) {
	if len(s.arguments) < 2 || strings.Contains(strings.Join(s.arguments, ""), "/") {
		return s.arguments
	}
	if _, isType := s.resourceFor(s.arguments[0]); !isType {
		return s.arguments
	}
	for _, name := range s.arguments[1:] {
		names = append(names, s.usual+"/"+s.arguments[0]+"/"+name)
	}
	return names
}

// namedPods returns each pod that the arguments name, once.
func (s *session) namedPods() (pods []*cluster.Pod, err error) {
	groups, err := s.chosenPods()
	seen := map[string]bool{}
	for _, pod := range slices.Concat(groups...) {
		if !seen[pod.Key()] && (s.node == "" || s.node == pod.Spec.NodeName) {
			pods = append(pods, pod)
		}
		seen[pod.Key()] = true
	}
	return pods, err
}

// narrow reads the pods that -n, -l or the arguments choose, and keeps the session to their nodes. A report must not
// do that, since any node's history can hold such pods that have ended.
func (s *session) narrow() error {
	if s.scope == "" && !s.selects() {
		return nil
	}
	if err := s.readPods(); err != nil {
		return err
	}
	nodes, namespaces := map[string]bool{s.node: true}, map[string]bool{}
	for _, pod := range s.snapshot.Pods {
		nodes[pod.Spec.NodeName], namespaces[pod.Namespace] = true, true
	}
	s.snapshot.Nodes = slices.DeleteFunc(s.snapshot.Nodes, func(node string) bool { return !nodes[node] })
	if !s.selects() {
		return nil
	}
	if len(s.snapshot.Pods) == 0 {
		return errEmptySelection
	}
	maps.DeleteFunc(s.snapshot.Namespaces, func(name string, _ cluster.Object) bool { return !namespaces[name] })
	s.selected = keysOf(s.snapshot.Pods)
	return nil
}

// commonNamespace returns "" unless the pods are all in one.
func commonNamespace(pods []*cluster.Pod) string {
	elsewhere := func(pod *cluster.Pod) bool { return pod.Namespace != pods[0].Namespace }
	if len(pods) == 0 || slices.ContainsFunc(pods, elsewhere) {
		return ""
	}
	return pods[0].Namespace
}

func keysOf(pods []*cluster.Pod) map[string]bool {
	keys := map[string]bool{}
	for _, pod := range pods {
		keys[pod.Key()] = true
	}
	return keys
}

// keepSelected takes out of an agent's reply what it says of pods that are not selected.
func (s *session) keepSelected(reply *agentapi.Reply) {
	if s.selected == nil {
		return
	}
	if node := reply.Node; node != nil {
		node.Pods = slices.DeleteFunc(node.Pods, func(pod agentapi.PodStatus) bool {
			return !s.selected[pod.Namespace+"/"+pod.Name]
		})
	}
	reply.Findings = slices.DeleteFunc(reply.Findings, func(f agentapi.Finding) bool {
		return f.Pod != "" && !s.selected[f.Pod]
	})
}

// addNodeless adds the selected pods that are on none of the cluster's nodes, which would otherwise go unmentioned.
func (s *session) addNodeless(status *cluster.Status) {
	for _, pod := range s.snapshot.Pods {
		if node := pod.Spec.NodeName; !slices.Contains(s.snapshot.Nodes, node) {
			known := cluster.Explain(&s.snapshot, pod, cluster.Answer{Err: errors.New("the cluster has no such node")})
			status.Pods = append(status.Pods, cluster.PodSummary{Node: node, PodStatus: known.Pod.PodStatus})
			status.Healthy = status.Healthy && known.Pod.State.Healthy()
		}
	}
}
