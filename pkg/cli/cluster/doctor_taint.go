package cluster

import (
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
)

// joinTime is how long a new node may take to pull and start its primary CNI, and then the agent.
const joinTime = 5 * time.Minute

// guards adds the start-up taint, which is the cluster's, to the guards that a node's agent reports.
func guards(install *Install, node *agentapi.NodeStatus) []agentapi.Guard {
	if !node.Ambient {
		// A sidecar pod's own validation holds it.
		return node.Guards
	}
	return append([]agentapi.Guard{taintGuard(install)}, node.Guards...)
}

func taintGuard(install *Install) agentapi.Guard {
	guard := agentapi.Guard{Name: agentapi.GuardTaint}
	switch {
	case install.TaintsNewNodes():
		guard.On = true
	case install.Settings.Untaint == settings.Off:
		guard.Detail = "it is turned off by untaintNode or UNTAINT_NODE"
	default:
		guard.Detail = "it takes our chart, with the image that it installed, on a cluster that serves " +
			"MutatingAdmissionPolicy (Kubernetes 1.36); the release's notes name any DaemonSet in its way"
	}
	return guard
}

// WithTaints adds a finding for each node that keeps a start-up taint. A node that has only just joined is
// expected to have the taint and no agent yet, so while it runs no mesh pod, it loses its finding about that.
func WithTaints(
	findings []Finding, install *Install, status Status, nodes []*Node, now time.Time,
) []Finding {
	awaitsAgent := map[string]bool{}
	for _, node := range status.Nodes {
		awaitsAgent[node.Name] = node.Health == Unknown && node.MeshPods == 0
	}
	joining := map[string]bool{}
	for _, node := range nodes {
		name, keys := node.Metadata.Name, startupTaints(install, node)
		if len(keys) == 0 {
			continue
		}
		if install.DaemonSet != nil && now.Sub(node.Metadata.CreationTimestamp) < joinTime {
			joining[name] = awaitsAgent[name]
		} else {
			findings = append(findings, locate(staysTainted(install, name, keys), name)...)
		}
	}
	return slices.DeleteFunc(findings, func(f Finding) bool { return f.Check == "agent" && joining[f.Node] })
}

func startupTaints(install *Install, node *Node) (keys []string) {
	known := settings.StartupTaints(install.Settings.UntaintKey)
	for _, t := range node.Spec.Taints {
		if t.Value == settings.TaintValue || slices.Contains(known, t.Key) {
			keys = append(keys, t.Key)
		}
	}
	return distinct(keys)
}

func staysTainted(install *Install, node string, keys []string) (findings agentapi.Findings) {
	fix := "No agent is left to remove it."
	if install.DaemonSet != nil {
		fix = "See that the primary CNI and kube-proxy tolerate it, and that the agent is ready there and may patch nodes."
	}
	findings.Add("taint",
		"The node "+node+" still has the start-up taint "+strings.Join(keys, " and ")+", which keeps new pods off it.",
		fix+" To free the node now: kubectl taint node "+node+" "+strings.Join(keys, "- ")+"-")
	return findings
}
