package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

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
	// KeptOut says that a mistake in labels keeps the pod from the mode that it was meant to have.
	KeptOut bool `json:"keptOut,omitempty"`
	// Mismatch says that the pod is unknown only because the API and its agent disagree. It may have come, gone or
	// changed between their answers.
	Mismatch bool `json:"-"`
}

// NeedsAttention reports whether the pod is unhealthy or held back, or something weakens its state.
func (p *PodSummary) NeedsAttention() bool {
	return !p.State.Healthy() || p.Problem != "" || len(p.Caveats) > 0 || len(p.Warnings) > 0
}

// Status is the whole cluster's.
type Status struct {
	// Healthy says that each node is, and that no pod is bypassed or kept out.
	Healthy bool `json:"healthy"`
	// Problem is a reason for not being healthy that is no node's and no pod's.
	Problem string        `json:"problem,omitempty"`
	Nodes   []NodeSummary `json:"nodes"`
	Pods    []PodSummary  `json:"pods"`
	// NotChecked is as in Intent.
	NotChecked []string `json:"notChecked,omitempty"`
}

// NodeProblem says what is wrong with a node as a whole, or returns "".
func NodeProblem(node *agentapi.NodeStatus) string {
	if node.Problem == "" && node.Ambient && node.Ztunnels == 0 {
		return "no ztunnel is connected"
	}
	return cmp.Or(node.Problem, node.ProbeProblem)
}

// A Scope limits a command to the pods of one namespace. The empty one has all pods.
type Scope string

// Has reports whether a namespace is in the scope.
func (s Scope) Has(namespace string) bool { return s == "" || string(s) == namespace }

// NewStatus has a line for each answer, and for each pod that an agent or the API puts on those nodes.
// A node that cannot run an agent gets a line only if it has a mesh pod.
func NewStatus(snapshot *Snapshot, answers []Answer, scope Scope) Status {
	status := Status{Healthy: true, Nodes: []NodeSummary{}, Pods: []PodSummary{}}
	status.Pods = slices.Grow(status.Pods, len(snapshot.Pods))
	expected := podsByNode(snapshot, scope)
	for _, answer := range answers {
		node, pods := statusOfNode(snapshot, answer, expected[answer.Node], scope)
		status.Pods = append(status.Pods, pods...)
		if snapshot.Agentless[node.Name] && node.Health == Unknown && node.MeshPods == 0 {
			continue
		}
		bypassed := slices.ContainsFunc(pods, func(pod PodSummary) bool { return pod.State == agentapi.Bypassed })
		status.Healthy = status.Healthy && node.Health == Healthy && !bypassed
		status.Nodes = append(status.Nodes, node)
	}
	slices.SortFunc(status.Nodes, func(a, b NodeSummary) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortStableFunc(status.Pods, func(a, b PodSummary) int { return byName(&a.PodStatus, &b.PodStatus) })
	return status
}

// MismatchedNodes returns those on which the API and the agent disagree about a pod.
func MismatchedNodes(snapshot *Snapshot, answers []Answer, scope Scope) (nodes []string) {
	expected := podsByNode(snapshot, scope)
	for _, answer := range answers {
		_, pods := statusOfNode(snapshot, answer, expected[answer.Node], scope)
		if slices.ContainsFunc(pods, func(pod PodSummary) bool { return pod.Mismatch }) {
			nodes = append(nodes, answer.Node)
		}
	}
	return nodes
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
	reported, err := answer.status()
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

	elsewhere := func(pod PodSummary) bool { return !scope.Has(pod.Namespace) }
	pods := slices.DeleteFunc(crossCheck(snapshot, listed, expected, err), elsewhere)
	unhealthy := 0
	for i, pod := range pods {
		pods[i].Node = answer.Node
		if pod.Mode != mesh.None {
			node.MeshPods++
		}
		if pod.State == agentapi.Captured {
			node.Captured++
		}
		// A bypassed pod's fault is in its own spec, and not in its node.
		if !pod.State.Healthy() && pod.State != agentapi.Bypassed {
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

// crossCheck returns the pods that an agent lists, and those that the API has on its node. agentErr
// is why the agent lists none, if it did not answer.
func crossCheck(snapshot *Snapshot, listed []agentapi.PodStatus, expected []*Pod, agentErr error) (pods []PodSummary) {
	index := make(map[string]int, len(listed))
	pods = slices.Grow(pods, len(listed))
	for i, pod := range listed {
		index[pod.Namespace+"/"+pod.Name] = i
		pods = append(pods, PodSummary{PodStatus: pod})
	}
	for _, pod := range expected {
		if at, found := index[pod.Key()]; found {
			pods[at] = compareWithAPI(snapshot, pod, listed[at])
		} else {
			pods = append(pods, fromAPIAlone(snapshot, pod, agentErr))
		}
	}
	return pods
}

// compareWithAPI returns the status that an agent reports, unless the API contradicts it. One of the two is then
// out of date, and we cannot tell which.
func compareWithAPI(snapshot *Snapshot, pod *Pod, reported agentapi.PodStatus) PodSummary {
	if !pod.Is(reported.UID) {
		return fromAPIAlone(snapshot, pod, nil)
	}
	summary := PodSummary{PodStatus: reported}
	if reported.State == agentapi.Waiting && pod.Running() && len(pod.IPs) > 0 {
		summary.markMismatch("by the API it is running, but its agent knows of no sandbox")
	}
	if reported.Mode != mesh.None || !snapshot.Install.Known() {
		return summary
	}
	if plan, _ := snapshot.Plan(pod); plan.Mode != mesh.None {
		summary.markMismatch("by the API it is in the mesh, but its agent leaves it out: " + reported.Reason)
		summary.Mode, summary.Reason = plan.Mode, plan.Reason
	}
	return summary
}

// fromAPIAlone describes a pod that its agent does not list. agentErr is nil if the agent did answer.
func fromAPIAlone(snapshot *Snapshot, pod *Pod, agentErr error) PodSummary {
	plan, _ := snapshot.Plan(pod)
	summary := PodSummary{PodStatus: agentapi.PodStatus{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Mode: snapshot.Mode(pod), Reason: plan.Reason,
	}}
	switch {
	case summary.Mode == mesh.None:
		summary.State = agentapi.Outside
	case agentErr != nil:
		summary.State, summary.Problem = agentapi.Unknown, "its node is unknown: "+agentErr.Error()
	default:
		summary.markMismatch("the API has it on this node, but the agent does not list it")
	}
	return summary
}

func (p *PodSummary) markMismatch(problem string) {
	p.State, p.Problem, p.Mismatch = agentapi.Unknown, problem, true
}

// Count spells a number with its noun.
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Seconds spells a length with as much precision as its size deserves.
func Seconds(count float64) string {
	length := time.Duration(count * float64(time.Second))
	switch {
	case length >= time.Minute:
		return length.Round(time.Second).String()
	case length >= 10*time.Millisecond:
		return length.Round(time.Millisecond).String()
	}
	return fmt.Sprintf("%.1fms", count*1000)
}
