package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// Answer is what one node's agent said, or why it said nothing.
type Answer struct {
	Node  string
	Reply agentapi.Reply
	Err   error
}

var errNoContent = errors.New("its agent gave an empty answer")

// Status returns the node's status, if the answer is one and is about this node.
func (a Answer) Status() (*agentapi.NodeStatus, error) {
	switch {
	case a.Err != nil:
		return nil, a.Err
	case a.Reply.Node == nil:
		return nil, errNoContent
	case a.Reply.Node.Name != a.Node:
		return nil, otherNode(a.Reply.Node.Name)
	}
	return a.Reply.Node, nil
}

// Files returns the node's files for a bundle, if the answer has any.
func (a Answer) Files() (map[string]string, error) {
	if a.Err == nil && len(a.Reply.Files) == 0 {
		return nil, errNoContent
	}
	return a.Reply.Files, a.Err
}

func otherNode(name string) error {
	return fmt.Errorf("its agent answers for another node, %.100q", name)
}

// Health sums up a node.
type Health string

// The kinds of health.
const (
	Healthy   Health = "healthy"
	Unhealthy Health = "unhealthy"
	// Unknown nodes have no agent that gave a usable answer.
	Unknown Health = "unknown"
)

// NodeSummary is one node's line.
type NodeSummary struct {
	Name   string `json:"name"`
	Health Health `json:"health"`
	// Problem says why the node is not healthy.
	Problem    string   `json:"problem,omitempty"`
	Version    string   `json:"version,omitempty"`
	Backend    string   `json:"backend,omitempty"`
	Ambient    bool     `json:"ambient"`
	Ztunnels   int      `json:"ztunnels"`
	Protection string   `json:"protection,omitempty"`
	Caveats    []string `json:"caveats,omitempty"`
	MeshPods   int      `json:"meshPods"`
	Captured   int      `json:"captured"`
	// Guards that are off do not count against Health.
	Guards []agentapi.Guard `json:"guards,omitempty"`
}

// PodSummary is one pod's line.
type PodSummary struct {
	Node string `json:"node"`
	agentapi.PodStatus
}

// NeedsAttention reports whether the pod is unhealthy, or something weakens its state.
func (p PodSummary) NeedsAttention() bool {
	return !p.State.Healthy() || len(p.Caveats) > 0 || len(p.Warnings) > 0
}

// Status is the whole cluster's.
type Status struct {
	Healthy bool          `json:"healthy"`
	Nodes   []NodeSummary `json:"nodes"`
	Pods    []PodSummary  `json:"pods"`
}

// NodeProblem says what is wrong with a node as a whole, or returns "".
func NodeProblem(node *agentapi.NodeStatus) string {
	if node.Problem == "" && node.Ambient && node.Ztunnels == 0 {
		return "no ztunnel is connected"
	}
	return node.Problem
}

// A Scope limits a survey to the pods of one namespace. The empty one has all pods.
type Scope string

// Has reports whether a namespace is in the scope.
func (s Scope) Has(namespace string) bool { return s == "" || string(s) == namespace }

// NewStatus has a line for each answer, and for each pod that an agent or the API puts on those nodes.
func NewStatus(snapshot *Snapshot, answers []Answer, scope Scope) Status {
	status := Status{Healthy: true, Nodes: []NodeSummary{}, Pods: []PodSummary{}}
	status.Pods = slices.Grow(status.Pods, len(snapshot.Pods))
	expected := podsByNode(snapshot, scope)
	for _, answer := range answers {
		node, pods := statusOfNode(snapshot, answer, expected[answer.Node], scope)
		status.Healthy = status.Healthy && node.Health == Healthy
		status.Nodes = append(status.Nodes, node)
		status.Pods = append(status.Pods, pods...)
	}
	slices.SortFunc(status.Nodes, func(a, b NodeSummary) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortStableFunc(status.Pods, func(a, b PodSummary) int { return byName(&a.PodStatus, &b.PodStatus) })
	return status
}

func byName(a, b *agentapi.PodStatus) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func podsByNode(snapshot *Snapshot, scope Scope) map[string][]*Pod {
	byNode := map[string][]*Pod{}
	for _, pod := range snapshot.Pods {
		if scope.Has(pod.Namespace) {
			byNode[pod.Spec.NodeName] = append(byNode[pod.Spec.NodeName], pod)
		}
	}
	return byNode
}

func statusOfNode(snapshot *Snapshot, answer Answer, expected []*Pod, scope Scope) (NodeSummary, []PodSummary) {
	node := NodeSummary{Name: answer.Node, Health: Unknown}
	var listed []agentapi.PodStatus
	reported, err := answer.Status()
	if err != nil {
		node.Problem = err.Error()
	} else {
		listed = reported.Pods
		node = NodeSummary{
			Name: answer.Node, Health: Healthy, Problem: NodeProblem(reported), Version: reported.Version,
			Backend: string(reported.Backend), Ambient: reported.Ambient, Ztunnels: reported.Ztunnels,
			Protection: reported.Protection, Caveats: reported.Caveats, Guards: guards(&snapshot.Install, reported),
		}
	}

	var pods []PodSummary
	unhealthy := 0
	for _, pod := range crossCheck(snapshot, listed, expected, err) {
		if !scope.Has(pod.Namespace) {
			continue
		}
		pods = append(pods, PodSummary{answer.Node, pod})
		if pod.Mode != mesh.None {
			node.MeshPods++
		}
		if pod.State == agentapi.Captured {
			node.Captured++
		}
		if !pod.State.Healthy() {
			unhealthy++
		}
	}
	if node.Problem == "" && unhealthy > 0 {
		node.Problem = Count(unhealthy, "pod") + " not captured"
	}
	if node.Health == Healthy && node.Problem != "" {
		node.Health = Unhealthy
	}
	return node, pods
}

// crossCheck returns the pods that an agent lists, and those that the API has on its node. silence
// is why the agent lists none, if it did not answer.
func crossCheck(
	snapshot *Snapshot, listed []agentapi.PodStatus, expected []*Pod, silence error,
) []agentapi.PodStatus {
	pods := slices.Clone(listed)
	index := map[string]int{}
	for i, pod := range listed {
		index[pod.Namespace+"/"+pod.Name] = i
	}
	for _, pod := range expected {
		if at, found := index[pod.Key()]; found {
			pods[at] = Reconcile(snapshot, pod, pods[at])
		} else {
			pods = append(pods, Unlisted(snapshot, pod, silence))
		}
	}
	return pods
}

// Reconcile returns an agent's word on a pod, unless the API contradicts it. One of the two is then
// out of date, and we cannot tell which.
func Reconcile(snapshot *Snapshot, pod *Pod, reported agentapi.PodStatus) agentapi.PodStatus {
	if !pod.Is(reported.UID) {
		return Unlisted(snapshot, pod, nil)
	}
	if reported.State == agentapi.Waiting && pod.Running() && len(pod.IPs) > 0 {
		reported.State, reported.Problem = agentapi.Unknown, noSandbox
	}
	if reported.Mode != mesh.None || !snapshot.Install.Known() {
		return reported
	}
	plan, _ := snapshot.Plan(pod)
	if plan.Mode == mesh.None {
		return reported
	}
	reported.Problem = leftOut + reported.Reason
	reported.Mode, reported.State, reported.Reason = plan.Mode, agentapi.Unknown, plan.Reason
	return reported
}

// The problems of a mesh pod about which the API and the agent disagree.
const (
	notListed = "the API has it on this node, but the agent does not list it"
	leftOut   = "by the API it is in the mesh, but its agent leaves it out: "
	noSandbox = "by the API it is running, but its agent knows of no sandbox"
)

// Unlisted returns what the API alone says of a pod. silence is nil if its agent did answer.
func Unlisted(snapshot *Snapshot, pod *Pod, silence error) agentapi.PodStatus {
	plan, _ := snapshot.Plan(pod)
	status := agentapi.PodStatus{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Mode: snapshot.Mode(pod), Reason: plan.Reason,
	}
	switch {
	case status.Mode == mesh.None:
		status.State = agentapi.Outside
	case silence != nil:
		status.State, status.Problem = agentapi.Unknown, "its node is unknown: "+silence.Error()
	default:
		status.State, status.Problem = agentapi.Unknown, notListed
	}
	return status
}

// InDispute reports whether a pod is unknown only because the API and its agent disagree. It may have
// come, gone or changed between their answers.
func InDispute(pod agentapi.PodStatus) bool {
	return pod.Problem == notListed || pod.Problem == noSandbox || strings.HasPrefix(pod.Problem, leftOut)
}

// Count spells a number with its noun.
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
