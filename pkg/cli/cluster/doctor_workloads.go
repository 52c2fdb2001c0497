package cluster

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// Workload is what the checks need of an object that makes pods.
type Workload struct {
	// Meta has only the labels and annotations that may be meant for Istio. A CronJob's include its Job template's.
	mesh.Meta
	Kind string
	// Template holds only the pod's metadata, and whether it uses the host's network.
	Template mesh.Pod
}

// NewWorkload returns nil for a workload with nothing on it for Istio. job is the metadata of a CronJob's Job
// template, which its pods do not get either.
func NewWorkload(kind string, own, job mesh.Meta, template mesh.Pod) *Workload {
	w := &Workload{Kind: kind, Meta: mesh.Meta{
		Name: own.Name, Namespace: own.Namespace,
		Labels: forIstio(own.Labels, job.Labels), Annotations: forIstio(own.Annotations, job.Annotations),
	}}
	if len(w.Labels)+len(w.Annotations) == 0 {
		return nil
	}
	w.Template.Namespace, w.Template.Spec.HostNetwork = own.Namespace, template.Spec.HostNetwork
	w.Template.Labels, w.Template.Annotations = template.Labels, forIstio(template.Annotations)
	return w
}

func forIstio(sets ...map[string]string) map[string]string {
	kept := map[string]string{}
	for _, set := range sets {
		for key, value := range set {
			if strings.Contains(key, "istio") || strings.Contains(key, "dataplane") {
				kept[key] = value
			}
		}
	}
	return kept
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

const notOnTemplate = ", but not on its pod template, so its pods do not get it."

// checkWorkload finds what is on a workload and not on its template, where it would change the pods' capture.
func (c *labelChecker) checkWorkload(w *Workload) []Mistake {
	s := suspect{Meta: w.Meta, title: "The " + w.Kind + " " + w.Namespace + "/" + w.Name, target: w.target()}
	for _, key := range slices.Sorted(maps.Keys(w.Labels)) {
		c.checkWorkloadMode(w.Template, &s, "label", key, w.Labels[key])
	}
	for _, key := range slices.Sorted(maps.Keys(w.Annotations)) {
		c.checkWorkloadMode(w.Template, &s, "annotation", key, w.Annotations[key])
		c.checkWorkloadAnnotation(w.Template, &s, key, w.Annotations[key])
	}
	return s.mistakes
}

// checkWorkloadMode passes over istio.io/rev, which Istio's own charts put on workloads.
func (c *labelChecker) checkWorkloadMode(pod mesh.Pod, s *suspect, kind, key, value string) {
	podKey := c.meantLabel(key, value, false)
	if key == InjectionLabel {
		podKey = annotation.Inject
	}
	_, decided := pod.Labels[podKey]
	if podKey == "" || value == "" || decided || podKey == annotation.Inject && injectValue(&pod) != "" {
		return
	}
	podValue, _ := meantValue(podKey, value)
	if c.selectorsUse(key, value) {
		podKey, podValue = key, value
	}
	got := c.foresee(pod).Mode
	pod.Labels = with(pod.Labels, podKey, podValue)
	if c.foresee(pod).Mode != got {
		s.addMiss(podKey, got == mesh.None, workloadLabel, "has the "+kind+" "+key+"="+value+notOnTemplate,
			c.fix(s, "Put "+podKey+"="+podValue+" on the template, as a label.", setLabel(podKey, podValue)))
	}
}

func (c *labelChecker) checkWorkloadAnnotation(pod mesh.Pod, s *suspect, key, value string) {
	podKey := cmp.Or(c.meantAnnotation(key), key)
	_, decided := pod.Annotations[podKey]
	if decided || podKey == annotation.Inject || !slices.Contains(authoredAnnotations, podKey) {
		return
	}
	got := c.foresee(pod)
	pod.Annotations = with(pod.Annotations, podKey, value)
	if !reflect.DeepEqual(c.foresee(pod).Capture, got.Capture) {
		s.add("workload-annotation", "has the annotation "+key+notOnTemplate,
			c.fix(s, "Put "+podKey+" on the template.", edit{Annotations: changes{podKey: &value}}))
	}
}

func with(set map[string]string, key, value string) map[string]string {
	extended := map[string]string{key: value}
	maps.Copy(extended, set)
	return extended
}

// foresee returns the plan for the pod of a template, once the injector has seen it. Any pod that gets a proxy has the
// mode Sidecar here, even a gateway.
func (c *labelChecker) foresee(pod mesh.Pod) mesh.Plan {
	labels := c.Namespaces[pod.Namespace].Labels
	// A plan that fails still has its mode.
	plan, _ := c.Install.Settings.Mesh.Decide(&pod, labels)
	if IsInjected(&pod) || PendingInjection(&pod, labels) != "" {
		plan, _ = c.Install.Settings.Mesh.Decide(Inject(pod), labels)
		plan.Mode = mesh.Sidecar
	}
	return plan
}
