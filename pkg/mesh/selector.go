package mesh

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
)

// Selector puts into the ambient mesh the pods that match both of its halves.
type Selector struct {
	Pod       LabelSelector `json:"podSelector,omitzero"`
	Namespace LabelSelector `json:"namespaceSelector,omitzero"`
}

// LabelSelector is Kubernetes' label selector. An empty one matches everything.
type LabelSelector struct {
	MatchLabels      map[string]string `json:"matchLabels,omitempty"`
	MatchExpressions []Requirement     `json:"matchExpressions,omitempty"`
}

// Requirement tests one label.
type Requirement struct {
	Key      string   `json:"key"`
	Operator Operator `json:"operator"`
	Values   []string `json:"values,omitempty"`
}

// Operator is In, NotIn, Exists or DoesNotExist.
type Operator string

// UnmarshalText refuses other operators.
func (o *Operator) UnmarshalText(text []byte) error {
	*o = Operator(text)
	if !slices.Contains([]Operator{"In", "NotIn", "Exists", "DoesNotExist"}, *o) {
		return fmt.Errorf("the selector operator %q is not In, NotIn, Exists or DoesNotExist", text)
	}
	return nil
}

func (r Requirement) holds(labels map[string]string) bool {
	value, present := labels[r.Key]
	listed := present && slices.Contains(r.Values, value)
	switch r.Operator {
	case "In":
		return listed
	case "NotIn":
		return !listed
	case "Exists":
		return present
	case "DoesNotExist":
		return !present
	}
	return false
}

func defaultSelectors() []Selector {
	ambient := LabelSelector{MatchLabels: map[string]string{annotation.DataplaneMode: "ambient"}}
	notOut := LabelSelector{MatchExpressions: []Requirement{{annotation.DataplaneMode, "NotIn", []string{"none"}}}}
	return []Selector{{Pod: ambient}, {Pod: notOut, Namespace: ambient}}
}

// match returns the labels that satisfy the selector or, if it fails, the one that stands in its way.
func (s LabelSelector) match(owner string, labels map[string]string) (ok bool, because []string) {
	var requirements []Requirement
	for _, key := range slices.Sorted(maps.Keys(s.MatchLabels)) {
		requirements = append(requirements, Requirement{key, "In", []string{s.MatchLabels[key]}})
	}
	for _, r := range append(requirements, s.MatchExpressions...) {
		value, present := labels[r.Key]
		var label []string
		if present {
			label = []string{fmt.Sprintf("the %s label %s=%s", owner, r.Key, value)}
		}
		if !r.holds(labels) {
			return false, label
		}
		because = append(because, label...)
	}
	return true, because
}

// selected says whether any selector takes the pod, and why or why not.
func selected(selectors []Selector, pod, namespace map[string]string) (bool, string) {
	if selectors == nil {
		selectors = defaultSelectors()
	}
	why := "no ambient selector matches the labels of the pod and its namespace"
	for _, s := range selectors {
		inNamespace, namespaceLabels := s.Namespace.match("namespace", namespace)
		ok, podLabels := s.Pod.match("pod", pod)
		because := slices.Concat(namespaceLabels, podLabels)
		switch {
		case inNamespace && ok && len(because) == 0:
			return true, "an ambient selector matches without any label"
		case inNamespace && ok:
			return true, "selected by " + strings.Join(because, " and ")
		case inNamespace && len(podLabels) > 0:
			why = podLabels[0] + " keeps it out of the ambient mesh"
		}
	}
	return false, why
}

// NamespaceLabelKeys returns the only labels of a namespace that a plan can depend on.
func (s Settings) NamespaceLabelKeys() []string {
	keys := []string{annotation.DataplaneMode}
	for _, selector := range s.Selectors {
		for key := range selector.Namespace.MatchLabels {
			keys = append(keys, key)
		}
		for _, requirement := range selector.Namespace.MatchExpressions {
			keys = append(keys, requirement.Key)
		}
	}
	return keys
}
