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
	dataplaneMode = "istio.io/dataplane-mode"
	ambientLabel  = dataplaneMode + "=ambient"
)

type labelChecker struct {
	*Snapshot
	webhooks []Webhook
	findings []Finding
}

// A subject is the namespace or the pod that is being checked.
type subject struct {
	mesh.Meta
	// title begins a sentence about it.
	title string
	where Finding
}

// CheckLabels finds the labels and annotations in the scope that do not do what their author meant.
// An agent cannot see these mistakes, since it does exactly what it is told.
func CheckLabels(snapshot *Snapshot, webhooks []Webhook, scope Scope) []Finding {
	c := labelChecker{Snapshot: snapshot, webhooks: webhooks}
	for name, namespace := range snapshot.Namespaces {
		if scope.Has(name) {
			c.checkNamespace(subject{namespace.Meta, "The namespace " + name, Finding{Namespace: name}})
		}
	}
	for _, pod := range snapshot.Pods {
		if scope.Has(pod.Namespace) && !pod.Terminating {
			where := Finding{Finding: agentapi.Finding{Pod: pod.Key()}}
			c.checkPod(pod, subject{pod.Meta, pod.Key(), where})
		}
	}
	return c.findings
}

// add records a finding whose problem goes on from the subject's title.
func (c *labelChecker) add(s subject, check, problem, fix string) {
	f := s.where
	f.Check, f.Problem, f.Fix = check, s.title+" "+problem, fix
	c.findings = append(c.findings, f)
}

func (c *labelChecker) checkNamespace(s subject) {
	c.checkSpelling(s)
	c.checkAmbientIsOn(s)
	c.checkRedirection(s, s.Annotations[annotation.Redirection])
	isAmbient := s.Labels[dataplaneMode] == "ambient"
	injects := InjectionLabelOf(s.Labels)
	if isAmbient && injects != "" {
		c.add(s, "both-modes",
			"has both "+ambientLabel+" and "+injects+". Its new pods get sidecars, and are not ambient.",
			"Remove one of the labels, and restart the namespace's pods.")
	}
	label := injects
	if isAmbient {
		label = ambientLabel
	}
	if label != "" && c.isExcluded(s.Name) {
		c.add(s, "excluded-namespace", "has the label "+label+", but the agent excludes it, so nothing in it is captured.",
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
			c.add(s, "excluded-namespace", "has the label "+label+", but the agent excludes its namespace.",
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
		c.add(s, "redirection", "sets "+annotation.Redirection+"=enabled by hand, which does not put it into the "+
			"ambient mesh, but makes its peers send it HBONE.", "Remove the annotation, and use the label "+ambientLabel+".")
	}
}

// meshLabel returns the pod's own label that asks for the mesh, or "".
func meshLabel(pod *Pod) string {
	switch {
	case pod.Labels[dataplaneMode] == "ambient":
		return ambientLabel
	case pod.Labels[annotation.Inject] == "true":
		return annotation.Inject + "=true"
	}
	return ""
}

func (c *labelChecker) checkAmbientIsOn(s subject) {
	settings := c.Install.Settings.Mesh
	switch {
	case s.Labels[dataplaneMode] != "ambient":
	case !settings.Ambient:
		c.add(s, "ambient-off", "has the label "+ambientLabel+", but the agent's ambient mode is off.",
			"Install the chart with profile=ambient, or remove the label.")
	case settings.Selectors != nil && !slices.ContainsFunc(settings.Selectors, readsDataplaneMode):
		c.add(s, "ambient-off", "has the label "+ambientLabel+", which none of the agent's selectors reads.",
			"Use the labels of the chart's ambient.enablementSelectors, or remove this one.")
	}
}

func readsDataplaneMode(selector mesh.Selector) bool {
	isAboutIt := func(r mesh.Requirement) bool { return r.Key == dataplaneMode }
	return slices.ContainsFunc([]mesh.LabelSelector{selector.Pod, selector.Namespace}, func(s mesh.LabelSelector) bool {
		return s.MatchLabels[dataplaneMode] != "" || slices.ContainsFunc(s.MatchExpressions, isAboutIt)
	})
}

func (c *labelChecker) checkHostNetwork(pod *Pod, s subject) {
	const never = ", but uses the host's network, which is never captured."
	if label := meshLabel(pod); label != "" {
		c.add(s, "host-network", "has the label "+label+never, "Remove hostNetwork, or the label.")
		return
	}
	// Ask what the pod would get on a network of its own.
	ordinary := *pod
	ordinary.Spec.HostNetwork = false
	plan, _ := c.Plan(&ordinary)
	switch {
	case plan.Mode == mesh.Ambient:
		c.add(s, "host-network", "is selected for the ambient mesh"+never,
			"Remove hostNetwork, or label the pod "+dataplaneMode+"=none to say that this is meant.")
	case plan.Mode == mesh.Sidecar || PendingInjection(&ordinary.Pod, c.Namespaces[pod.Namespace].Labels) != "":
		c.add(s, "host-network", "is meant to have a sidecar"+never,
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
		c.add(s, "not-injected", "has no sidecar, though Istio's injector selects it. It is older than the label, "+
			"or the injector passed it over.", "Restart the pod. If that does not help, read istiod's log.")
	case asks != "":
		c.add(s, "not-injected", "has no sidecar: "+asks+" asks for one, but no injector's webhook selects the pod.",
			"Install that revision of istiod, or correct the label; then restart the pod.")
	case pod.Labels[annotation.Inject] == "true":
		c.add(s, "not-injected", "has no sidecar: its namespace's label "+InjectionLabel+" beats its own "+
			annotation.Inject+"=true.", "Remove one of the labels, and restart the pod.")
	case pod.Annotations[annotation.Inject] == "true":
		c.add(s, "not-injected", "has no sidecar: "+annotation.Inject+" is an annotation on it, and the injector "+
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
		c.add(s, "ignored-annotation", "is ambient, so its annotation "+key+" has no effect.", fix)
	}
}

// checkRedirection reports a value that no agent writes, ours or Istio's, and says whether it did.
func (c *labelChecker) checkRedirection(s subject, value string) bool {
	if value == "" || value == "enabled" || value == "pending" {
		return false
	}
	c.add(s, "redirection",
		fmt.Sprintf("sets %s=%.60q by hand, which opts nothing out: the agent owns that annotation.",
			annotation.Redirection, value),
		"Remove it. To stay out of the mesh, use the label "+dataplaneMode+"=none.")
	return true
}
