package cluster

// Select keeps a report to the pods that a label selector matches now, given as NAMESPACE/POD. Histories hold no
// labels, so an ended pod with a gap stays, lest it was one of them, and other ended pods are not counted.
func (r Report) Select(selector string, selected map[string]bool) Report {
	kept := reporter{Report: r, namespaces: map[string]*NamespaceRecord{}}
	kept.Pods, kept.MeshPods, kept.OutsidePods = []PodRecord{}, 0, 0
	for _, pod := range r.Pods {
		if selected[pod.Namespace+"/"+pod.Name] || !pod.Left.IsZero() && pod.HasFault() {
			kept.addPod(pod)
		}
	}
	kept.NotCovered = append(kept.NotCovered, Omission{
		Why: "pods that do not match " + selector + " now; histories hold no labels, " +
			"so each ended pod with a gap is listed, whatever its labels were",
	})
	return kept.finish()
}
