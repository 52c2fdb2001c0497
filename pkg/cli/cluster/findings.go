package cluster

import (
	"cmp"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// Finding is something wrong, and where it was found. Node and Namespace may be empty.
type Finding struct {
	agentapi.Finding
	Node, Namespace string
}

// locate says on which node findings were made.
func locate(findings agentapi.Findings, node string) (located []Finding) {
	for _, finding := range findings {
		located = append(located, Finding{Finding: finding, Node: node})
	}
	return located
}

// A subject is the pod that precheck is checking.
type subject struct {
	mesh.Meta
	// title begins a sentence about it.
	title string
	// pod is NAMESPACE/NAME.
	pod      string
	findings *agentapi.Findings
}

func podSubject(pod *Pod, findings *agentapi.Findings) subject {
	return subject{Meta: pod.Meta, title: pod.Key(), pod: pod.Key(), findings: findings}
}

// add records a finding whose problem is a sentence that begins with the subject's title.
func (s subject) add(check, predicate, fix string) {
	s.findings.AddFor(s.pod, check, s.title+" "+predicate, fix)
}

// Folded stands for findings that differ only in the node, namespace, pod, address or time that they name.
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

// nameOrAddress matches a name or an address, without the punctuation that ends a sentence.
var nameOrAddress = regexp.MustCompile(`[\w\[](?:[\w./:\[\]-]*\w)?`)

// general blanks what may differ among like findings.
func (f Finding) general(text string) string {
	namespace, name, _ := strings.Cut(f.Pod, "/")
	names := []string{f.Node, f.Namespace, "namespace/" + f.Namespace, f.Pod, namespace, "pod/" + name}
	return nameOrAddress.ReplaceAllStringFunc(text, func(w string) string {
		if slices.Contains(names, w) || isAddress(w) || isTime(w) {
			return "*"
		}
		return w
	})
}

func isTime(word string) bool {
	_, err := time.Parse(time.RFC3339, word)
	return err == nil
}

func isAddress(word string) bool {
	if !strings.ContainsAny(word, ".:") {
		return false
	}
	_, notAddr := netip.ParseAddr(word)
	_, notAddrPort := netip.ParseAddrPort(word)
	return notAddr == nil || notAddrPort == nil
}
