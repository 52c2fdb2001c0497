// Package mesh decides what a pod gets: nothing, sidecar capture or ambient capture, and why.
// It is pure, and it is the only place that decides.
package mesh

import (
	"fmt"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

// Mode is how a pod takes part in the mesh.
type Mode string

// The modes.
const (
	None    Mode = "none"
	Sidecar Mode = "sidecar"
	Ambient Mode = "ambient"
)

// Settings are the node's inputs to the decision.
type Settings struct {
	ExcludeNamespaces []string
	// OwnNamespace is the agent's.
	OwnNamespace string
	Ambient      bool
	// Selectors are Istio's defaults if nil.
	Selectors  []Selector
	DNSCapture bool
	IPv6       bool
	Probe      rules.ProbeSource
	// IPv6Primary says that the cluster's Services have IPv6 addresses by default.
	IPv6Primary bool
	// PodExclusions lets an ambient pod's annotations exclude traffic from capture.
	PodExclusions bool
}

// Plan is the decision for one pod.
type Plan struct {
	Mode   Mode   `json:"mode"`
	Reason string `json:"reason"`
	// Warnings name the values that were ignored.
	Warnings []string      `json:"warnings,omitempty"`
	Capture  rules.Capture `json:"capture,omitzero"`
}

// Decide plans a pod whose namespace has these labels. It fails only for a sidecar pod with a bad
// annotation; the plan then has its mode and captures nothing.
func (s Settings) Decide(pod *Pod, namespaceLabels map[string]string) (Plan, error) {
	if slices.Contains(s.ExcludeNamespaces, pod.Namespace) {
		return Plan{Mode: None, Reason: fmt.Sprintf("the namespace %s is excluded", pod.Namespace)}, nil
	}
	if pod.Spec.HostNetwork {
		return Plan{Mode: None, Reason: "the pod uses the host's network"}, nil
	}
	if _, injected := pod.Annotations[annotation.SidecarStatus]; injected {
		return sidecarPlan(pod)
	}
	why := "ambient mode is off"
	switch {
	case s.IsOwn(pod.Namespace, pod.Name):
		why = "the agent and ztunnel are never captured"
	case s.Ambient:
		var isSelected bool
		isSelected, why = selected(s.Selectors, pod.Labels, namespaceLabels)
		if isSelected {
			return s.ambientPlan(pod, why), nil
		}
	}
	return Plan{Mode: None, Reason: why + "; it has no injected sidecar"}, nil
}

// IsOwn reports whether a pod is the agent's, or ztunnel's beside it. Holding either back, as a
// selector that matches everything would, leaves a node where no ambient pod can ever start.
func (s Settings) IsOwn(namespace, name string) bool {
	hasOwnName := strings.HasPrefix(name, "istio-cni-node-") || strings.HasPrefix(name, "ztunnel-")
	return hasOwnName && namespace == s.OwnNamespace
}
