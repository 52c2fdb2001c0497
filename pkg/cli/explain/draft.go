package explain

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// A Draft is a pod in a manifest, which neither the injector nor an agent has seen.
type Draft struct {
	Pod mesh.Pod
	// Kind, File and Template are as in End.
	Kind, File, Template string
	// Workload is nil unless the pod comes from a workload that has labels or annotations for Istio on itself.
	Workload  *cluster.Workload
	Addresses []netip.Addr
	// NamespaceLabels is nil if they are not known.
	NamespaceLabels      map[string]string
	NamespaceAnnotations map[string]string
	Settings             mesh.Settings
}

// Explain says what would become of the pod, and of the connection unless that is nil.
func (d Draft) Explain(conn *rules.Connection) End {
	plan, injectedFor, err := d.plan(d.NamespaceLabels)
	plan.Capture = plan.Capture.ForSandbox(d.Addresses, nil)
	pod := agentapi.Explanation{Capture: plan.Capture, Addresses: d.Addresses, Annotations: d.Pod.Annotations}
	pod.PodStatus = agentapi.PodStatus{
		Namespace: d.Pod.Namespace, Name: d.Pod.Name, Mode: plan.Mode, Reason: plan.Reason, Warnings: plan.Warnings,
		Exemptions: plan.Capture.Exemptions(d.Addresses),
	}
	if err == nil && injectedFor != "" {
		err = cluster.InjectorRefusal(&d.Pod)
	}
	bypass := mesh.WhyBypassed(&d.Pod, plan.Capture)
	switch class := d.Pod.Spec.RuntimeClassName; {
	case err != nil:
		pod.Problem = "the pod would not start: " + strings.ReplaceAll(err.Error(), "\n", "; ")
	case plan.Mode != mesh.None && mesh.IsSandboxedRuntime(class):
		pod.State = agentapi.Uncaptured
		pod.Problem = "its runtime class " + class + " has a network stack of its own, which no rule reaches"
	case bypass != "":
		pod.State, pod.Problem = agentapi.Bypassed, bypass
	}
	end := NewEnd(cluster.Explained{Pod: pod, Mistakes: d.mistakes(injectedFor != "")}, conn)
	end.Kind, end.File, end.Template = d.Kind, d.File, d.Template
	if injectedFor != "" {
		if plan.Mode == mesh.Sidecar {
			end.Reason = injectedFor + " asks for a sidecar"
		}
		end.Assumptions = append(end.Assumptions,
			"that Istio's injector runs, with its default settings; to be sure, explain the output of istioctl kube-inject")
		for _, key := range cluster.UnforeseenAnnotations(&d.Pod) {
			end.Assumptions = append(end.Assumptions, "that the annotation "+key+" changes nothing about its capture")
		}
	}
	if d.NamespaceLabels == nil && d.dependsOnNamespace(plan.Mode) {
		end.Assumptions = append(end.Assumptions, "that the namespace "+d.Pod.Namespace+
			" has no mesh label; its Namespace is not in the input, so add it with -f, or give --namespace-labels")
	}
	return end
}

// mistakes runs the checks that doctor would run on the pod, once it was made.
func (d Draft) mistakes(isInjected bool) []cluster.Mistake {
	pod := d.Pod
	if isInjected {
		pod = *cluster.Inject(pod)
	}
	var namespace *mesh.Meta
	if d.NamespaceLabels != nil {
		namespace = &mesh.Meta{
			Name: pod.Namespace, Labels: d.withName(d.NamespaceLabels), Annotations: d.NamespaceAnnotations,
		}
	}
	return cluster.ManifestMistakes(d.Settings, namespace, d.Workload, pod)
}

// withName adds the label that the API server gives each namespace.
func (d Draft) withName(namespaceLabels map[string]string) map[string]string {
	labels := map[string]string{"kubernetes.io/metadata.name": d.Pod.Namespace}
	maps.Copy(labels, namespaceLabels)
	return labels
}

// Capture returns the rules that the pod would get, which are none if it would not start.
func (d Draft) Capture() rules.Capture {
	plan, _, _ := d.plan(d.NamespaceLabels)
	return plan.Capture
}

// plan decides for the pod as the injector will leave it. injectedFor is the label that calls the injector, if any.
func (d Draft) plan(namespaceLabels map[string]string) (plan mesh.Plan, injectedFor string, err error) {
	labels := d.withName(namespaceLabels)
	pod := &d.Pod
	injectedFor = cluster.PendingInjection(pod, labels)
	if injectedFor != "" {
		pod = cluster.Inject(d.Pod)
	}
	plan, err = d.Settings.Decide(pod, labels)
	return plan, injectedFor, err
}

// dependsOnNamespace reports whether some labels on the namespace would give the pod another mode.
func (d Draft) dependsOnNamespace(mode mesh.Mode) bool {
	candidates := []map[string]string{
		{annotation.DataplaneMode: "ambient"},
		{cluster.InjectionLabel: "enabled"},
		{cluster.InjectionLabel: "disabled"},
	}
	for _, selector := range d.Settings.Selectors {
		candidates = append(candidates, labelsThatAffect(selector.Namespace)...)
	}
	return slices.ContainsFunc(candidates, func(labels map[string]string) bool {
		// A plan that fails still has its mode.
		other, _, _ := d.plan(labels)
		return other.Mode != mode
	})
}

// labelsThatAffect returns labels that satisfy a selector, and for each of its exclusions, labels that it excludes.
func labelsThatAffect(selector mesh.LabelSelector) []map[string]string {
	matching := map[string]string{}
	maps.Copy(matching, selector.MatchLabels)
	sets := []map[string]string{matching}
	for _, r := range selector.MatchExpressions {
		value := ""
		if len(r.Values) > 0 {
			value = r.Values[0]
		}
		if r.Operator == "In" || r.Operator == "Exists" {
			matching[r.Key] = value
		} else {
			sets = append(sets, map[string]string{r.Key: value})
		}
	}
	return sets
}
