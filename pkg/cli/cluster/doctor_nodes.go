package cluster

import (
	"strings"

	"istio-cni/pkg/agentapi"
)

// Diagnose returns the agents' own findings, and those that only a view of the whole cluster gives:
// unknown nodes, and mesh pods that their agent overlooks.
func Diagnose(status Status, doctors []Answer, scope Scope) (findings []Finding) {
	answers := map[string]Answer{}
	for _, answer := range doctors {
		answers[answer.Node] = answer
	}
	unhealthyPods := map[string][]PodSummary{}
	for _, pod := range status.Pods {
		if !pod.State.Healthy() {
			unhealthyPods[pod.Node] = append(unhealthyPods[pod.Node], pod)
		}
	}
	for _, node := range status.Nodes {
		ofNode := diagnoseNode(node, unhealthyPods[node.Name], answers[node.Name], scope)
		findings = append(findings, locate(ofNode, node.Name)...)
	}
	return findings
}

func diagnoseNode(node NodeSummary, unhealthyPods []PodSummary, answer Answer, scope Scope) agentapi.Findings {
	switch {
	case node.Health == Unknown:
		return unknownNode(node.Name, node.Problem)
	case answer.Err != nil:
		return unknownNode(node.Name, answer.Err.Error())
	}

	var findings agentapi.Findings
	hasFinding := map[string]bool{}
	for _, f := range answer.Reply.Findings {
		namespace, _, _ := strings.Cut(f.Pod, "/")
		if f.Pod == "" || scope.Has(namespace) {
			if f.Check == "pod" {
				// The agent's own fix is a command for its container.
				f.Fix = describePod(f.Pod)
			}
			findings = append(findings, f)
			hasFinding[f.Pod] = true
		}
	}
	for _, pod := range unhealthyPods {
		name := pod.Namespace + "/" + pod.Name
		// A node's missing ztunnel is one finding, not one for each of its pods.
		hasCause := hasFinding[name] || pod.State == agentapi.Unserved && len(findings) > 0
		if !hasCause {
			findings.AddFor(name, "pod", name+" is "+string(pod.State)+": "+pod.Problem, describePod(name))
		}
	}
	if node.Health == Unhealthy && len(findings) == 0 {
		findings.Add("agent", "The node "+node.Name+" is unhealthy: "+node.Problem+".",
			"Read the log of its istio-cni-node pod.")
	}
	return findings
}

func unknownNode(name, why string) (findings agentapi.Findings) {
	findings.Add("agent", "The node "+name+" is unknown: "+why+".",
		"See that an istio-cni-node pod of this release runs there, and read its log.")
	return findings
}
