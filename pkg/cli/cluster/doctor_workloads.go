package cluster

import (
	"maps"
	"slices"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// WorkloadLabels choose a mode, and do nothing on a workload itself. istio.io/rev is not among them, because Istio's
// own charts put it on workloads.
var WorkloadLabels = []string{annotation.DataplaneMode, annotation.Inject, InjectionLabel}

// Workload is what the checks need of an object that makes pods.
type Workload struct {
	mesh.Meta
	Kind string
	// Template holds only the pod's metadata, and whether it uses the host's network.
	Template mesh.Pod
}

func (w *Workload) target() objectRef { return objectRef{Owner{w.Kind, w.Name}, w.Namespace} }

// KeepWorkloadsOf drops the workloads that have none of these pods.
func (i *Intent) KeepWorkloadsOf(pods []*Pod) {
	owners := map[objectRef]bool{}
	for _, pod := range pods {
		owners[targetOf(pod)] = true
	}
	i.Workloads = slices.DeleteFunc(i.Workloads, func(w *Workload) bool { return !owners[w.target()] })
}

// checkWorkload finds the labels that are on a workload and not on its template, where they would change the mode.
func (c *labelChecker) checkWorkload(w *Workload) []Mistake {
	s := suspect{Meta: w.Meta, title: "The " + w.Kind + " " + w.Namespace + "/" + w.Name, target: w.target()}
	for _, key := range WorkloadLabels {
		value, labelled := w.Labels[key]
		podKey, podValue := key, value
		if key == InjectionLabel {
			podKey, podValue = annotation.Inject, map[string]string{"enabled": "true", "disabled": "false"}[value]
		}
		if _, decided := w.Template.Labels[podKey]; !labelled || decided || podValue == "" {
			continue
		}
		pod := w.Template
		pod.Namespace = w.Namespace
		got := c.foreseenMode(pod)
		pod.Labels = map[string]string{podKey: podValue}
		maps.Copy(pod.Labels, w.Template.Labels)
		if meant := c.foreseenMode(pod); meant != got {
			s.addMiss(podKey, got == mesh.None, workloadLabel,
				"has the label "+key+"="+value+" on itself and not on its pod template, so its pods do not get it.",
				c.fix(&s, "Put "+podKey+"="+podValue+" on the template.", setLabel(podKey, podValue)))
		}
	}
	return s.mistakes
}

// foreseenMode is the mode of a pod that the injector has yet to see.
func (c *labelChecker) foreseenMode(pod mesh.Pod) mesh.Mode {
	labels := c.Namespaces[pod.Namespace].Labels
	if IsInjected(&pod) || PendingInjection(&pod, labels) != "" {
		return mesh.Sidecar
	}
	// A plan that fails still has its mode.
	plan, _ := c.Install.Settings.Mesh.Decide(&pod, labels)
	return plan.Mode
}
