package survey

import (
	"cmp"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
)

// Finding is something wrong, and where it was found. Node and Namespace may be empty.
type Finding struct {
	agentapi.Finding
	Node, Namespace string
}

// Folded stands for findings that differ only in the node, namespace, pod or address that they name.
type Folded struct {
	Check string `json:"check"`
	// Problem and Fix are those of the first finding.
	Problem    string   `json:"problem"`
	Fix        string   `json:"fix"`
	Count      int      `json:"count"`
	Nodes      []string `json:"nodes,omitempty"`
	Namespaces []string `json:"namespaces,omitempty"`
	Pods       []string `json:"pods,omitempty"`
}

// Fold puts like findings together, in the order of their checks.
func Fold(findings []Finding) []Folded {
	sorted := slices.SortedStableFunc(slices.Values(findings), func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Node, b.Node))
	})
	groups := map[string]Folded{}
	for _, f := range sorted {
		key := f.Check + "\x00" + f.general(f.Problem) + "\x00" + f.general(f.Fix)
		group, seen := groups[key]
		if !seen {
			group = Folded{Check: f.Check, Problem: f.Problem, Fix: f.Fix}
		}
		group.Count++
		group.Nodes = append(group.Nodes, f.Node)
		group.Namespaces = append(group.Namespaces, f.Namespace)
		group.Pods = append(group.Pods, f.Pod)
		groups[key] = group
	}
	folded := []Folded{}
	for _, key := range slices.Sorted(maps.Keys(groups)) {
		group := groups[key]
		group.Nodes = distinct(group.Nodes)
		group.Namespaces = distinct(group.Namespaces)
		group.Pods = distinct(group.Pods)
		folded = append(folded, group)
	}
	return folded
}

func distinct(names []string) []string {
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// word matches a name or an address, without the punctuation that ends a sentence.
var word = regexp.MustCompile(`[\w\[](?:[\w./:\[\]-]*\w)?`)

// general blanks what may differ among like findings.
func (f Finding) general(text string) string {
	return word.ReplaceAllStringFunc(text, func(w string) string {
		if w == f.Node || w == f.Namespace || w == f.Pod || isAddress(w) {
			return "*"
		}
		return w
	})
}

func isAddress(word string) bool {
	if !strings.ContainsAny(word, ".:") {
		return false
	}
	_, notAddr := netip.ParseAddr(word)
	_, notAddrPort := netip.ParseAddrPort(word)
	return notAddr == nil || notAddrPort == nil
}

// Findings returns the agents' own findings, and those that only a view of the whole cluster gives:
// unknown nodes, and mesh pods that their agent overlooks.
func Findings(status Status, doctors []Answer, scope Scope) []Finding {
	var findings []Finding
	add := func(node, pod, check, problem, fix string) {
		finding := agentapi.Finding{Check: check, Problem: problem, Fix: fix, Pod: pod}
		findings = append(findings, Finding{Finding: finding, Node: node})
	}
	unknownNode := func(node, why string) {
		add(node, "", "agent", "The node "+node+" is unknown: "+why+".",
			"See that an istio-cni-node pod of this release runs there, and read its log.")
	}
	unknown := map[string]bool{}
	for _, node := range status.Nodes {
		if node.Health == Unknown {
			unknown[node.Name] = true
			unknownNode(node.Name, node.Problem)
		}
	}

	explained := map[string]bool{}
	for _, answer := range doctors {
		switch {
		case unknown[answer.Node]:
			continue
		case answer.Err != nil:
			unknown[answer.Node] = true
			unknownNode(answer.Node, answer.Err.Error())
		}
		for _, f := range answer.Reply.Findings {
			namespace, _, _ := strings.Cut(f.Pod, "/")
			if f.Pod == "" || scope.Has(namespace) {
				findings = append(findings, Finding{Finding: f, Node: answer.Node})
				explained[f.Pod], explained[answer.Node] = true, true
			}
		}
	}

	for _, pod := range status.Pods {
		name := pod.Namespace + "/" + pod.Name
		// A node's missing ztunnel is one finding, not one for each of its pods.
		hasCause := unknown[pod.Node] || explained[name] || pod.State == agentapi.Unserved && explained[pod.Node]
		if !pod.State.Healthy() && !hasCause {
			explained[pod.Node] = true
			add(pod.Node, name, "pod", name+" is "+string(pod.State)+": "+pod.Problem,
				"Run kubectl istio-cni explain "+name+".")
		}
	}
	for _, node := range status.Nodes {
		if node.Health == Unhealthy && !explained[node.Name] && !unknown[node.Name] {
			add(node.Name, "", "agent", "The node "+node.Name+" is unhealthy: "+node.Problem+".",
				"Read the log of its istio-cni-node pod.")
		}
	}
	return findings
}
