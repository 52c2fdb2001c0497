package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

const (
	ambientLabel = annotation.DataplaneMode + "=ambient"
	optOutLabel  = annotation.DataplaneMode + "=none"
)

func (c *labelChecker) checkNamespace(s *suspect) {
	c.checkSpelling(s)
	c.checkRevision(s)
	c.checkAnnotationPlaces(s)
	c.checkAmbientIsOn(s)
	c.checkRedirection(s, s.Annotations[annotation.Redirection])
	isAmbient := s.Labels[annotation.DataplaneMode] == "ambient"
	injects := InjectionLabelOf(s.Labels)
	if isAmbient && injects != "" {
		s.add("both-modes",
			"has both "+ambientLabel+" and "+injects+". Its new pods get sidecars, and are not ambient.",
			c.fix(s, "Remove one of the labels. Without the ambient one, new pods still get sidecars.",
				removeLabel(annotation.DataplaneMode)))
	}
	label := injects
	if isAmbient {
		label = ambientLabel
	}
	if label != "" && c.isExcluded(s.Name) {
		s.add("excluded-namespace", "has the label "+label+", but the agent excludes it, so nothing in it is captured.",
			c.fix(s, "Take the namespace out of the chart's excludeNamespaces, or else remove the label.",
				removeMeshLabel(label)))
	}
}

func (c *labelChecker) isExcluded(namespace string) bool {
	return slices.Contains(c.Install.Settings.Mesh.ExcludeNamespaces, namespace)
}

func (c *labelChecker) checkPod(pod *Pod, s *suspect) {
	c.checkSpelling(s)
	c.checkAnnotationKeys(s)
	c.checkAnnotationPlaces(s)
	c.checkAmbientIsOn(s)
	plan, _ := c.Plan(pod)
	switch {
	case c.isExcluded(pod.Namespace):
		if label := meshLabel(pod); label != "" {
			s.add("excluded-namespace", "has the label "+label+", but the agent excludes its namespace.",
				c.fix(s, "Move the pod, or take the namespace out of the chart's excludeNamespaces, or else remove the label.",
					removeMeshLabel(label)))
		}
	case pod.Spec.HostNetwork:
		c.checkHostNetwork(pod, s)
	case plan.Mode == mesh.Sidecar:
		c.checkUnwantedSidecar(pod, s)
	case !c.checkOptOut(pod, s):
		c.checkInjection(pod, plan.Mode, s)
	}
	if plan.Mode == mesh.Ambient {
		c.checkIgnoredAnnotations(s)
		if !c.checkRedirection(s, pod.Annotations[annotation.Redirection]) {
			c.checkRedirection(s, pod.AppliedRedirection)
		}
	} else if pod.AppliedRedirection == "enabled" {
		s.add("redirection", "sets "+annotation.Redirection+"=enabled by hand, which does not put it into the "+
			"ambient mesh, but makes its peers send it HBONE.",
			"Remove the annotation from its manifest, and use the label "+ambientLabel+".")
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

// removeMeshLabel takes a label as key=value.
func removeMeshLabel(label string) edit {
	key, _, _ := strings.Cut(label, "=")
	return removeLabel(key)
}

func (c *labelChecker) checkAmbientIsOn(s *suspect) {
	if s.Labels[annotation.DataplaneMode] != "ambient" {
		return
	}
	settings := c.Install.Settings.Mesh
	switch {
	case !settings.Ambient:
		s.addMiss(annotation.DataplaneMode, true, "ambient-off",
			"has the label "+ambientLabel+", but the agent's ambient mode is off.",
			c.fix(s, "Install the chart with profile=ambient, or else remove the label.", removeMeshLabel(ambientLabel)))
	case settings.Selectors != nil && !slices.ContainsFunc(settings.Selectors, readsDataplaneMode):
		s.addMiss(annotation.DataplaneMode, true, "ambient-off",
			"has the label "+ambientLabel+", which none of the agent's selectors reads.",
			c.fix(s, "Use the labels of the chart's ambient.enablementSelectors, and remove this one.",
				removeMeshLabel(ambientLabel)))
	}
}

func readsDataplaneMode(selector mesh.Selector) bool {
	isAboutIt := func(r mesh.Requirement) bool { return r.Key == annotation.DataplaneMode }
	return slices.ContainsFunc([]mesh.LabelSelector{selector.Pod, selector.Namespace}, func(s mesh.LabelSelector) bool {
		return s.MatchLabels[annotation.DataplaneMode] != "" || slices.ContainsFunc(s.MatchExpressions, isAboutIt)
	})
}

func (c *labelChecker) checkHostNetwork(pod *Pod, s *suspect) {
	const never = ", but uses the host's network, which is never captured."
	if label := meshLabel(pod); label != "" {
		s.add("host-network", "has the label "+label+never,
			c.fix(s, "Remove hostNetwork, or else the label.", removeMeshLabel(label)))
		return
	}
	// Ask what the pod would get on a network of its own.
	ordinary := *pod
	ordinary.Spec.HostNetwork = false
	plan, _ := c.Plan(&ordinary)
	switch {
	case plan.Mode == mesh.Ambient:
		s.add("host-network", "is selected for the ambient mesh"+never,
			c.fix(s, "Remove hostNetwork, or else label the pod "+optOutLabel+" to say that this is meant.",
				setLabel(annotation.DataplaneMode, "none")))
	case plan.Mode == mesh.Sidecar || PendingInjection(&ordinary.Pod, c.Namespaces[pod.Namespace].Labels) != "":
		s.add("host-network", "is meant to have a sidecar"+never,
			c.fix(s, "Remove hostNetwork, or else label the pod "+annotation.Inject+"=false to say that this is meant.",
				setLabel(annotation.Inject, "false")))
	}
}

func (c *labelChecker) checkIgnoredAnnotations(s *suspect) {
	for _, key := range slices.Sorted(maps.Keys(s.Annotations)) {
		if !strings.HasPrefix(key, "traffic.sidecar.istio.io/") && key != annotation.InterceptionMode {
			continue
		}
		advice, change := "Give the pod a sidecar, or else remove the annotation.", removeAnnotation(key)
		switch {
		case slices.Contains(annotation.PodExclusions, key) && c.Install.Settings.Mesh.PodExclusions:
			continue
		case slices.Contains(annotation.PodExclusions, key):
			advice = "Set ambient.podExclusions=true in the chart, or else remove the annotation."
		case key == annotation.KubevirtInterfaces:
			advice = "Use " + annotation.VirtualInterfaces + " instead."
			change.Annotations[annotation.VirtualInterfaces] = new(s.Annotations[key])
		}
		s.add("ignored-annotation", "is ambient, so its annotation "+key+" has no effect.", c.fix(s, advice, change))
	}
}

// checkRedirection reports a value that no agent writes, ours or Istio's, and says whether it did.
func (c *labelChecker) checkRedirection(s *suspect, value string) bool {
	if value == "" || value == "enabled" || value == "pending" {
		return false
	}
	s.add("redirection",
		fmt.Sprintf("sets %s=%.60q by hand, which opts nothing out: the agent owns that annotation.",
			annotation.Redirection, value),
		c.fix(s, "Remove it. To stay out of the mesh, use the label "+optOutLabel+".", edit{
			Labels: changes{annotation.DataplaneMode: new("none")}, Annotations: changes{annotation.Redirection: nil},
		}))
	return true
}
