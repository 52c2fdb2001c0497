package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

const (
	ambientLabel = annotation.DataplaneMode + "=ambient"
	optOutLabel  = annotation.DataplaneMode + "=none"
)

type labelChecker struct {
	*Snapshot
	webhooks []Webhook
}

// CheckLabels finds the labels and annotations in the scope that do not do what their author meant.
// An agent cannot see these mistakes, since it does exactly what it is told.
func CheckLabels(snapshot *Snapshot, webhooks []Webhook, scope Scope) []Finding {
	c := labelChecker{Snapshot: snapshot, webhooks: webhooks}
	var all []Finding
	for name, namespace := range snapshot.Namespaces {
		if scope.Has(name) {
			var findings agentapi.Findings
			c.checkNamespace(subject{Meta: namespace.Meta, title: "The namespace " + name, findings: &findings})
			all = append(all, locate(findings, "", name)...)
		}
	}
	var ofPods agentapi.Findings
	for _, pod := range snapshot.Pods {
		if scope.Has(pod.Namespace) && !pod.Terminating {
			c.checkPod(pod, podSubject(pod, &ofPods))
		}
	}
	return append(all, locate(ofPods, "", "")...)
}

func (c *labelChecker) checkNamespace(s subject) {
	c.checkSpelling(s)
	c.checkAmbientIsOn(s)
	c.checkRedirection(s, s.Annotations[annotation.Redirection])
	isAmbient := s.Labels[annotation.DataplaneMode] == "ambient"
	injects := InjectionLabelOf(s.Labels)
	if isAmbient && injects != "" {
		s.add("both-modes",
			"has both "+ambientLabel+" and "+injects+". Its new pods get sidecars, and are not ambient.",
			"Remove one of the labels, and restart the namespace's pods.")
	}
	label := injects
	if isAmbient {
		label = ambientLabel
	}
	if label != "" && c.isExcluded(s.Name) {
		s.add("excluded-namespace", "has the label "+label+", but the agent excludes it, so nothing in it is captured.",
			"Remove the label, or take the namespace out of the chart's excludeNamespaces.")
	}
}

func (c *labelChecker) isExcluded(namespace string) bool {
	return slices.Contains(c.Install.Settings.Mesh.ExcludeNamespaces, namespace)
}

func (c *labelChecker) checkPod(pod *Pod, s subject) {
	c.checkSpelling(s)
	c.checkAmbientIsOn(s)
	plan, _ := c.Plan(pod)
	switch {
	case c.isExcluded(pod.Namespace):
		if label := meshLabel(pod); label != "" {
			s.add("excluded-namespace", "has the label "+label+", but the agent excludes its namespace.",
				"Move the pod, or take the namespace out of the chart's excludeNamespaces.")
		}
	case pod.Spec.HostNetwork:
		c.checkHostNetwork(pod, s)
	default:
		c.checkInjection(pod, s)
	}
	if plan.Mode == mesh.Ambient {
		c.checkIgnoredAnnotations(s)
		if !c.checkRedirection(s, pod.Annotations[annotation.Redirection]) {
			c.checkRedirection(s, pod.AppliedRedirection)
		}
	} else if pod.AppliedRedirection == "enabled" {
		s.add("redirection", "sets "+annotation.Redirection+"=enabled by hand, which does not put it into the "+
			"ambient mesh, but makes its peers send it HBONE.", "Remove the annotation, and use the label "+ambientLabel+".")
	}
}

// meshLabel returns the pod's own label that asks for the mesh, or "".
func meshLabel(pod *Pod) string {
	switch {
	case pod.Labels[annotation.DataplaneMode] == "ambient":
		return ambientLabel
	case pod.Labels[annotation.Inject] == "true":
		return annotation.Inject + "=true"
	}
	return ""
}

func (c *labelChecker) checkAmbientIsOn(s subject) {
	if s.Labels[annotation.DataplaneMode] != "ambient" {
		return
	}
	settings := c.Install.Settings.Mesh
	switch {
	case !settings.Ambient:
		s.add("ambient-off", "has the label "+ambientLabel+", but the agent's ambient mode is off.",
			"Install the chart with profile=ambient, or remove the label.")
	case settings.Selectors != nil && !slices.ContainsFunc(settings.Selectors, readsDataplaneMode):
		s.add("ambient-off", "has the label "+ambientLabel+", which none of the agent's selectors reads.",
			"Use the labels of the chart's ambient.enablementSelectors, or remove this one.")
	}
}

func readsDataplaneMode(selector mesh.Selector) bool {
	isAboutIt := func(r mesh.Requirement) bool { return r.Key == annotation.DataplaneMode }
	return slices.ContainsFunc([]mesh.LabelSelector{selector.Pod, selector.Namespace}, func(s mesh.LabelSelector) bool {
		return s.MatchLabels[annotation.DataplaneMode] != "" || slices.ContainsFunc(s.MatchExpressions, isAboutIt)
	})
}

func (c *labelChecker) checkHostNetwork(pod *Pod, s subject) {
	const never = ", but uses the host's network, which is never captured."
	if label := meshLabel(pod); label != "" {
		s.add("host-network", "has the label "+label+never, "Remove hostNetwork, or the label.")
		return
	}
	// Ask what the pod would get on a network of its own.
	ordinary := *pod
	ordinary.Spec.HostNetwork = false
	plan, _ := c.Plan(&ordinary)
	switch {
	case plan.Mode == mesh.Ambient:
		s.add("host-network", "is selected for the ambient mesh"+never,
			"Remove hostNetwork, or label the pod "+optOutLabel+" to say that this is meant.")
	case plan.Mode == mesh.Sidecar || PendingInjection(&ordinary.Pod, c.Namespaces[pod.Namespace].Labels) != "":
		s.add("host-network", "is meant to have a sidecar"+never,
			"Remove hostNetwork, or label the pod "+annotation.Inject+"=false to say that this is meant.")
	}
}

func (c *labelChecker) checkInjection(pod *Pod, s subject) {
	_, isStatic := pod.Annotations[annotation.Mirror]
	if IsInjected(&pod.Pod) || DeclinesInjection(&pod.Pod) || isStatic {
		return
	}
	namespaceLabels := c.Namespaces[pod.Namespace].Labels
	asks := PendingInjection(&pod.Pod, namespaceLabels)
	called := slices.ContainsFunc(c.webhooks, func(w Webhook) bool {
		return w.Injects(pod.Labels, namespaceLabels)
	})
	switch {
	case called:
		s.add("not-injected", "has no sidecar, though Istio's injector selects it. It is older than the label, "+
			"or the injector passed it over.", "Restart the pod. If that does not help, read istiod's log.")
	case asks != "":
		s.add("not-injected", "has no sidecar: "+asks+" asks for one, but no injector's webhook selects the pod.",
			"Install that revision of istiod, or correct the label; then restart the pod.")
	case pod.Labels[annotation.Inject] == "true":
		s.add("not-injected", "has no sidecar: its namespace's label "+InjectionLabel+" beats its own "+
			annotation.Inject+"=true.", "Remove one of the labels, and restart the pod.")
	case pod.Annotations[annotation.Inject] == "true":
		s.add("not-injected", "has no sidecar: "+annotation.Inject+" is an annotation on it, and the injector "+
			"selects by labels.", "Make it a label, and restart the pod.")
	}
}

// podExclusions are the sidecar annotations that AMBIENT_POD_EXCLUSIONS gives a meaning in ambient mode.
var podExclusions = []string{
	annotation.ExcludeInboundPorts, annotation.ExcludeOutboundPorts,
	annotation.ExcludeOutboundIPRanges, annotation.ExcludeInterfaces,
}

func (c *labelChecker) checkIgnoredAnnotations(s subject) {
	for _, key := range slices.Sorted(maps.Keys(s.Annotations)) {
		if !strings.HasPrefix(key, "traffic.sidecar.istio.io/") && key != annotation.InterceptionMode {
			continue
		}
		fix := "Remove the annotation, or give the pod a sidecar."
		switch {
		case slices.Contains(podExclusions, key) && c.Install.Settings.Mesh.PodExclusions:
			continue
		case slices.Contains(podExclusions, key):
			fix = "Remove the annotation, or set ambient.podExclusions=true in the chart."
		case key == annotation.KubevirtInterfaces:
			fix = "Use " + annotation.VirtualInterfaces + " instead."
		}
		s.add("ignored-annotation", "is ambient, so its annotation "+key+" has no effect.", fix)
	}
}

// checkRedirection reports a value that no agent writes, ours or Istio's, and says whether it did.
func (c *labelChecker) checkRedirection(s subject, value string) bool {
	if value == "" || value == "enabled" || value == "pending" {
		return false
	}
	s.add("redirection",
		fmt.Sprintf("sets %s=%.60q by hand, which opts nothing out: the agent owns that annotation.",
			annotation.Redirection, value),
		"Remove it. To stay out of the mesh, use the label "+optOutLabel+".")
	return true
}
