package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

const notInjected = "not-injected"

// checkInjection says why a pod that is meant to have a sidecar has none.
func (c *labelChecker) checkInjection(pod *Pod, mode mesh.Mode, s *suspect) {
	_, isStatic := pod.Annotations[annotation.Mirror]
	if IsInjected(&pod.Pod) || DeclinesInjection(&pod.Pod) || isStatic {
		return
	}
	namespace, known := c.Namespaces[pod.Namespace]
	_, namespaceDecides := namespace.Labels[InjectionLabel]
	// A namespace that turns injection off means it, and one that is not known may turn it on.
	keepsOut := mode == mesh.None && known && !namespaceDecides
	asks := PendingInjection(&pod.Pod, namespace.Labels)
	wish := pod.Labels[annotation.Inject]
	inject := setLabel(annotation.Inject, "true")
	switch {
	case c.injects(pod.Labels, namespace.Labels):
		s.addCause(true, notInjected, "has no sidecar, though Istio's injector selects it. It is older than the label, "+
			"or the injector passed it over.", c.run("Restart the pod. If that does not help, read istiod's log.", s.restart()))
	case asks != "" && c.Intent.WebhooksUnread:
		s.addCause(true, notInjected, "has no sidecar, though "+asks+" asks for one. It is older than the label, "+
			"or no istiod serves that label.", c.run("Restart the pod. If that does not help, check the label.", s.restart()))
	case asks != "":
		s.addCause(true, notInjected, "has no sidecar: "+asks+" asks for one, but no injector's webhook selects the pod.",
			c.revisionFix(pod, s))
	case wish == "true":
		s.add(notInjected, "has no sidecar: its namespace's label "+InjectionLabel+" beats its own "+
			annotation.Inject+"=true.", c.fix(s, "Remove one of the labels.", removeLabel(annotation.Inject)))
	case meansTrue(wish):
		s.addCause(keepsOut, notInjected, "has no sidecar: its label "+annotation.Inject+" is "+wish+", and not true.",
			c.fix(s, "Set it to true, in lower case.", inject))
	case meansTrue(pod.Annotations[annotation.Inject]):
		s.addCause(keepsOut, notInjected, "has no sidecar: "+annotation.Inject+" is an annotation on it, and the injector "+
			"selects by labels.", c.fix(s, "Make it a label.", inject))
	case pod.Labels[InjectionLabel] == "enabled" && mode == mesh.None:
		s.addCause(keepsOut, notInjected, "has no sidecar: "+InjectionLabel+" is a label for namespaces, and not for pods.",
			c.fix(s, "Use the label "+annotation.Inject+"=true.", inject))
	}
}

func meansTrue(value string) bool {
	value = strings.ToLower(value)
	return editsAtMost(value, "true", 2) || slices.Contains([]string{"1", "enabled", "yes", "on"}, value)
}

// checkOptOut reports a value such as False, and says whether it did. The injector takes only false for an opt-out,
// while Istio's CNI, and so ours, takes whatever strconv.ParseBool does.
func (c *labelChecker) checkOptOut(pod *Pod, s *suspect) bool {
	value := injectValue(&pod.Pod)
	if wanted, err := strconv.ParseBool(strings.TrimSpace(value)); wanted || err != nil || value == "false" {
		return false
	}
	if IsInjected(&pod.Pod) {
		// A gateway, for example, gets no rules whatever the value.
		asking := *pod
		asking.Labels = map[string]string{annotation.Inject: "true"}
		if plan, _ := c.Plan(&asking); plan.Mode != mesh.Sidecar {
			return false
		}
	} else if PendingInjection(&pod.Pod, c.Namespaces[pod.Namespace].Labels) == "" {
		return false
	}
	advice := "Label it " + annotation.Inject + "=false, in lower case, or true if it is to have a sidecar."
	fix := c.fix(s, advice, setLabel(annotation.Inject, "false"))
	if s.target.Kind == "Pod" && IsInjected(&pod.Pod) {
		// A copy of the pod would keep its sidecar.
		fix = c.run(advice+" Do so in its manifest, and create it again.", s.target.kubectl("delete"))
	}
	s.addCause(true, misspeltLabel, fmt.Sprintf("has %s=%q, with which a pod gets a sidecar and no rules, and fails "+
		"its validation: the injector takes only false for an opt-out.", annotation.Inject, value), fix)
	return true
}

// checkUnwantedSidecar finds a sidecar pod whose own labels were meant to spare it one.
func (c *labelChecker) checkUnwantedSidecar(pod *Pod, s *suspect) {
	const advice = "For no sidecar, label it " + annotation.Inject + "=false. Or else remove "
	if pod.Labels[annotation.DataplaneMode] == "ambient" {
		s.add("both-modes", "has the label "+ambientLabel+", but is not ambient, since a sidecar comes first.",
			c.fix(s, advice+"the ambient label.", removeLabel(annotation.DataplaneMode)))
	}
	if pod.Labels[InjectionLabel] == "disabled" && injectValue(&pod.Pod) != "true" {
		s.add("ignored-label", "has a sidecar, since "+InjectionLabel+" is a label for namespaces, and not for pods.",
			c.fix(s, advice+InjectionLabel+".", removeLabel(InjectionLabel)))
	}
}

func (c *labelChecker) injects(pod, namespace map[string]string) bool {
	return slices.ContainsFunc(c.Intent.Webhooks, func(w Webhook) bool { return w.Injects(pod, namespace) })
}

// revisionFix moves a namespace whose revision has no injector to the default one, if there is such.
func (c *labelChecker) revisionFix(pod *Pod, s *suspect) string {
	labels := maps.Clone(c.Namespaces[pod.Namespace].Labels)
	if labels[revisionLabel] != "" {
		delete(labels, revisionLabel)
		labels[InjectionLabel] = "enabled"
		if c.injects(pod.Labels, labels) {
			relabel := edit{Labels: changes{revisionLabel: nil, InjectionLabel: new("enabled")}}
			return c.run("Install that revision of istiod, or else use the default one.",
				relabel.command(objectRef{Owner: Owner{"Namespace", pod.Namespace}}), s.restart())
		}
	}
	return c.run("Install that revision of istiod, or name one that is installed; then restart the pod.",
		"kubectl get mutatingwebhookconfigurations -L istio.io/rev,istio.io/tag")
}
