package cluster

import (
	"strings"

	"istio-cni/pkg/agentapi"
)

// Diagnose returns the agents' own findings, and those that only a view of the whole cluster gives:
// unknown nodes, and mesh pods that their agent overlooks.
func Diagnose(status Status, doctors []Answer, scope Scope) []Finding {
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
