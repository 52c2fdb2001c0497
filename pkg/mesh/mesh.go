// Package mesh decides what a pod gets: nothing, sidecar capture or ambient capture, and why.
// It is pure, and it is the only place that decides.
package mesh

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"istio-cni/internal/pure/annotation"
	"istio-cni/pkg/redirect"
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
	Probe      redirect.ProbeSource
}

// Plan is the decision for one pod.
type Plan struct {
	Mode   Mode   `json:"mode"`
	Reason string `json:"reason"`
	// Warnings name the values that were ignored.
	Warnings []string         `json:"warnings,omitempty"`
	Capture  redirect.Capture `json:"capture,omitzero"`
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
	if s.IsOwn(pod.Namespace, pod.Name) {
		why = "ambient pods need it in order to start"
	} else if s.Ambient {
		var ok bool
		if ok, why = selected(s.Selectors, pod.Labels, namespaceLabels); ok {
			return s.ambientPlan(pod, why), nil
		}
	}
	return Plan{Mode: None, Reason: why + "; no " + annotation.SidecarStatus + " annotation"}, nil
}

// IsOwn reports whether a pod is the agent's, or ztunnel's beside it. Holding either back, as a
// selector that matches everything would, leaves a node where no ambient pod can ever start.
func (s Settings) IsOwn(namespace, name string) bool {
	return namespace == s.OwnNamespace && (strings.HasPrefix(name, "istio-cni-node-") || strings.HasPrefix(name, "ztunnel-"))
}

func (s Settings) ambientPlan(pod *Pod, why string) Plan {
	plan := Plan{Mode: Ambient, Reason: why}
	// A running pod can be given a bad value at any time, and that must not take it out of the mesh.
	virtual, err := textList[redirect.Interface](pod.Annotations, annotation.VirtualInterfaces, "")
	if err != nil {
		plan.Warnings = append(plan.Warnings, "ignoring "+err.Error())
	}
	plan.Capture.Ambient = &redirect.Ambient{
		DNS:               plan.boolean(pod.Annotations, annotation.DNSCapture, s.DNSCapture),
		BypassInbound:     plan.boolean(pod.Annotations, annotation.BypassInbound, false),
		VirtualInterfaces: virtual,
		IPv6:              s.IPv6,
		Probe:             s.Probe,
	}
	return plan
}

func (p *Plan) boolean(values map[string]string, key string, otherwise bool) bool {
	text := strings.TrimSpace(values[key])
	value, err := strconv.ParseBool(text)
	if err == nil {
		return value
	}
	if text != "" {
		p.Warnings = append(p.Warnings, fmt.Sprintf("ignoring %s=%s: it is neither true nor false", key, quoted(text)))
	}
	return otherwise
}

// quoted keeps an error readable when an annotation runs to many kilobytes.
func quoted(value string) string {
	const most = 200
	if len(value) > most {
		return strconv.Quote(value[:most]) + "..."
	}
	return strconv.Quote(value)
}
