// Package injection foresees what Istio's sidecar injector does with a pod, given its default settings.
package injection

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// The labels that ask for injection, besides annotation.Inject.
const (
	NamespaceLabel = "istio-injection"
	RevisionLabel  = "istio.io/rev"
)

// ProxyContainer is the name of the sidecar.
const ProxyContainer = "istio-proxy"

const templatesAnnotation = "inject.istio.io/templates"

// ignoredNamespaces are those in which the injector changes no pod.
var ignoredNamespaces = []string{"kube-system", "kube-public", "kube-node-lease", "local-path-storage"}

// Done reports whether the injector has been at the pod.
func Done(pod *mesh.Pod) bool {
	_, done := pod.Annotations[annotation.SidecarStatus]
	return done
}

// Declines reports whether the injector would leave the pod alone even if it were called.
func Declines(pod *mesh.Pod) bool {
	wish, labelled := pod.Labels[annotation.Inject]
	if !labelled {
		wish = pod.Annotations[annotation.Inject]
	}
	optsOut := slices.Contains([]string{"false", "no", "n", "off"}, strings.ToLower(wish))
	return optsOut || pod.Spec.HostNetwork || slices.Contains(ignoredNamespaces, pod.Namespace)
}

// OfNamespace returns the label, as key=value, by which a namespace asks for injection, or "".
func OfNamespace(labels map[string]string) string {
	// This label beats the revision, whatever its value.
	if value, set := labels[NamespaceLabel]; set {
		if value != "enabled" {
			return ""
		}
		return NamespaceLabel + "=enabled"
	}
	if revision := labels[RevisionLabel]; revision != "" {
		return RevisionLabel + "=" + revision
	}
	return ""
}

// Pending names the label that asks for a sidecar which the pod does not have yet, or returns "".
func Pending(pod *mesh.Pod, namespaceLabels map[string]string) string {
	if Done(pod) || Declines(pod) {
		return ""
	}
	_, namespaceDecides := namespaceLabels[NamespaceLabel]
	switch label := OfNamespace(namespaceLabels); {
	case label != "":
		return "the namespace label " + label
	case namespaceDecides:
		return ""
	case pod.Labels[annotation.Inject] == "true":
		return "the pod label " + annotation.Inject + "=true"
	case pod.Labels[RevisionLabel] != "":
		return fmt.Sprintf("the pod label %s=%s", RevisionLabel, pod.Labels[RevisionLabel])
	}
	return ""
}

// Refusal returns why the injector would refuse annotations that we accept, or nil.
func Refusal(pod *mesh.Pod) error {
	for _, key := range []string{
		annotation.IncludeInboundPorts, annotation.ExcludeInboundPorts, annotation.ExcludeOutboundPorts,
	} {
		if strings.Contains(pod.Annotations[key], "-") {
			return fmt.Errorf("%s has a port range, which Istio's injector refuses; list each port", key)
		}
	}
	return nil
}

// Unforeseen names the pod's annotations that can change the proxy in ways that Apply does not follow.
func Unforeseen(pod *mesh.Pod) []string {
	isUnset := func(key string) bool { return pod.Annotations[key] == "" }
	return slices.DeleteFunc([]string{"proxy.istio.io/config", templatesAnnotation}, isUnset)
}

// Apply returns the pod as the injector would leave it, in the parts that decide its capture.
func Apply(pod mesh.Pod) *mesh.Pod {
	annotations := map[string]string{annotation.SidecarStatus: "{}"}
	maps.Copy(annotations, pod.Annotations)
	pod.Annotations = annotations

	// A container of this name holds the pod's overrides for the proxy.
	proxy := mesh.Container{Name: ProxyContainer}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.Name == ProxyContainer {
			proxy = c
		}
	}
	if strings.Contains(annotations[templatesAnnotation], "gateway") {
		proxy.Args = []string{"proxy", "router"}
	}
	pod.Spec.Containers = slices.Concat([]mesh.Container{proxy}, pod.Spec.Containers)
	return &pod
}
