package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// This file predicts what Istio's sidecar injector does with a pod, given its default settings.

// The labels that ask for injection, besides annotation.Inject.
const (
	InjectionLabel = "istio-injection"
	revisionLabel  = "istio.io/rev"
)

// proxyContainer is the name of the sidecar.
const proxyContainer = "istio-proxy"

const (
	templatesAnnotation   = "inject.istio.io/templates"
	proxyConfigAnnotation = "proxy.istio.io/config"
)

// ignoredNamespaces are those in which the injector changes no pod.
var ignoredNamespaces = []string{"kube-system", "kube-public", "kube-node-lease", "local-path-storage"}

// IsInjected reports whether the injector has been at the pod.
func IsInjected(pod *mesh.Pod) bool {
	_, done := pod.Annotations[annotation.SidecarStatus]
	return done
}

// DeclinesInjection reports whether the injector would leave the pod alone even if it were called.
func DeclinesInjection(pod *mesh.Pod) bool {
	// From Istio 1.27 on, any other value leaves the choice to the namespace.
	return injectValue(pod) == "false" || pod.Spec.HostNetwork || slices.Contains(ignoredNamespaces, pod.Namespace)
}

// injectValue returns the pod's label annotation.Inject, or else its annotation.
func injectValue(pod *mesh.Pod) string {
	if value, labelled := pod.Labels[annotation.Inject]; labelled {
		return value
	}
	return pod.Annotations[annotation.Inject]
}

// InjectionLabelOf returns the label, as key=value, by which a namespace asks for injection, or "".
func InjectionLabelOf(labels map[string]string) string {
	// This label beats the revision, whatever its value.
	if value, set := labels[InjectionLabel]; set {
		if value != "enabled" {
			return ""
		}
		return InjectionLabel + "=enabled"
	}
	if revision := labels[revisionLabel]; revision != "" {
		return revisionLabel + "=" + revision
	}
	return ""
}

// PendingInjection names the label that asks for a sidecar which the pod does not have yet, or returns "".
func PendingInjection(pod *mesh.Pod, namespaceLabels map[string]string) string {
	if IsInjected(pod) || DeclinesInjection(pod) {
		return ""
	}
	_, namespaceDecides := namespaceLabels[InjectionLabel]
	switch label := InjectionLabelOf(namespaceLabels); {
	case label != "":
		return "the namespace label " + label
	case namespaceDecides:
		return ""
	case pod.Labels[annotation.Inject] == "true":
		return "the pod label " + annotation.Inject + "=true"
	case pod.Labels[revisionLabel] != "":
		return fmt.Sprintf("the pod label %s=%s", revisionLabel, pod.Labels[revisionLabel])
	}
	return ""
}

// UnforeseenAnnotations names the pod's annotations that can change the proxy in ways that Inject does not follow.
func UnforeseenAnnotations(pod *mesh.Pod) []string {
	isUnset := func(key string) bool { return pod.Annotations[key] == "" }
	return slices.DeleteFunc([]string{proxyConfigAnnotation, templatesAnnotation}, isUnset)
}

// Inject returns the pod as the injector would leave it, in the parts that decide its capture.
func Inject(pod mesh.Pod) *mesh.Pod {
	annotations := map[string]string{annotation.SidecarStatus: "{}"}
	maps.Copy(annotations, pod.Annotations)
	pod.Annotations = annotations

	// A container of this name holds the pod's overrides for the proxy.
	proxy := mesh.Container{Name: proxyContainer}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.Name == proxyContainer {
			proxy = c
		}
	}
	if strings.Contains(annotations[templatesAnnotation], "gateway") {
		proxy.Args = []string{"proxy", "router"}
	}
	pod.Spec.Containers = slices.Concat([]mesh.Container{proxy}, pod.Spec.Containers)
	return &pod
}
