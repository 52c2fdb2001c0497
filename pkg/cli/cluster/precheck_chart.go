package cluster

import (
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
)

const (
	chartLabel       = "helm.sh/chart"
	podSecurityLabel = "pod-security.kubernetes.io/enforce"
	reconcileSetting = "AMBIENT_RECONCILE_POD_RULES_ON_STARTUP"
)

// istioIsAtLeast reports whether the DaemonSet is known to be of Istio 1.minor or later. That only says which
// defaults its chart had; the DaemonSet itself says what is in force.
func (d *DaemonSet) istioIsAtLeast(minor uint) bool {
	for _, text := range []string{
		strings.TrimPrefix(d.Labels[chartLabel], "cni-"), d.Labels["app.kubernetes.io/version"], tagOf(d.Container().Image),
	} {
		// A chart from Istio's source tree has the version 1.0.0.
		if v, err := version.ParseGeneric(text); err == nil && v.Major() == 1 && v.Minor() > 0 {
			return v.Minor() >= minor
		}
	}
	return false
}

// checkChartDefaults names what Istio's older charts chose by default, and ours does not. Where a newer chart shows
// the same, the user's values asked for it, and the switch keeps those.
func (c *prechecker) checkChartDefaults() {
	daemonSet, set := c.Install.DaemonSet, c.Install.Settings.Mesh
	if !c.installer.takesOurChart() || daemonSet.isOurChart() {
		return
	}
	if daemonSet.Spec.Template.Spec.HostNetwork && !daemonSet.istioIsAtLeast(26) {
		c.differences.Add("agent-network", "The agent has hostNetwork now, which our chart drops unless your values ask "+
			"for it. It would get a pod's address, from which it must reach the API server.",
			"To keep hostNetwork, add --set cni.ambient.shareHostNetworkNamespace=true.")
	}
	if set.Ambient && !set.DNSCapture && !daemonSet.istioIsAtLeast(25) {
		c.differences.Add("dns-capture", "DNS capture is off now, and our chart turns it on unless your values turn it "+
			"off. The DNS queries of ambient pods would go to ztunnel.",
			"To keep it off, add --set cni.ambient.dnsCapture=false.")
	}
}

func (c *prechecker) checkReconcile() {
	reconciles, err := strconv.ParseBool(c.Install.Variables[reconcileSetting])
	if err != nil {
		reconciles = c.Install.DaemonSet.istioIsAtLeast(29)
	}
	if reconciles && c.Install.Settings.Mesh.Ambient {
		c.differences.Add("reconcile", "Istio's agent has reconcile on. After a rollback it would rewrite our rules in "+
			"each ambient pod, behind rules that drop all TCP and UDP for a moment.",
			"If you go back, do so at a quiet time.")
	}
}

// checkPodSecurity finds a namespace that would refuse the agent's pod. A running pod proves nothing, since it may
// be older than the label.
func (c *prechecker) checkPodSecurity() {
	namespace := c.Install.Namespace
	fix := "kubectl label --overwrite namespace " + namespace + " " + podSecurityLabel + "=privileged"
	switch level, set := c.Namespaces[namespace].Labels[podSecurityLabel]; {
	case !set:
		c.differences.Add("pod-security", "Like Istio's, the agent's pod needs the Pod Security level privileged. "+
			"The namespace "+namespace+" has no label for that, so the cluster's default decides.",
			"If that default is stricter, run "+fix)
	case level != "privileged":
		c.blockers.Add("pod-security", "The namespace "+namespace+" enforces the Pod Security level "+level+
			", which would refuse the agent's pod.", "Run "+fix)
	}
}
