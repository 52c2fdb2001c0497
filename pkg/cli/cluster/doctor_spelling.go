package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// checkSpelling looks for near misses of the labels that choose a mode.
func (c *labelChecker) checkSpelling(s subject) {
	const check = "misspelt-label"
	for _, key := range slices.Sorted(maps.Keys(s.Labels)) {
		value := s.Labels[key]
		if c.selectorsUse(key, value) {
			continue
		}
		switch {
		case key == annotation.DataplaneMode && value != "ambient" && value != "none":
			s.add(check, fmt.Sprintf("has the label %s=%q, which means nothing.", key, value),
				"Set it to ambient or none, in lower case.")
		case key != annotation.DataplaneMode && resembles(key, value):
			s.add(check, fmt.Sprintf("has the label %s=%s, which means nothing.", key, value),
				"Spell it "+annotation.DataplaneMode+".")
		case key == InjectionLabel && s.Namespace == "" && value != "enabled" && value != "disabled":
			s.add(check, fmt.Sprintf("has the label %s=%q, which turns injection off.", key, value),
				"Set it to enabled or disabled, in lower case.")
		}
	}
	value, annotated := s.Annotations[annotation.DataplaneMode]
	if annotated && s.Labels[annotation.DataplaneMode] != value {
		s.add(check, "has "+annotation.DataplaneMode+" as an annotation, where it means nothing.", "Make it a label.")
	}
}

// selectorsUse reports whether the agent's own selectors give a label a meaning.
func (c *labelChecker) selectorsUse(key, value string) bool {
	names := func(r mesh.Requirement) bool {
		return r.Key == key && (len(r.Values) == 0 || slices.Contains(r.Values, value))
	}
	for _, selector := range c.Install.Settings.Mesh.Selectors {
		for _, half := range []mesh.LabelSelector{selector.Pod, selector.Namespace} {
			wanted, has := half.MatchLabels[key]
			if has && wanted == value || slices.ContainsFunc(half.MatchExpressions, names) {
				return true
			}
		}
	}
	return false
}

// resembles reports whether a label was probably meant to be annotation.DataplaneMode.
func resembles(key, value string) bool {
	const slips = 3
	key = strings.ToLower(key)
	if editsAtMost(key, annotation.DataplaneMode, slips) {
		return true
	}
	// Under another prefix or none, the label may be another program's, so its value must fit too.
	name := key[strings.LastIndex(key, "/")+1:]
	name = strings.TrimPrefix(name, "istio-")
	fits := strings.EqualFold(value, "ambient") || strings.Contains(key, "istio")
	return fits && editsAtMost(name, "dataplane-mode", slips-1)
}

// editsAtMost reports whether so many insertions, deletions and replacements turn a into b.
func editsAtMost(a, b string, edits int) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	switch {
	case a == "" || b == "":
		return len(a)+len(b) <= edits
	case edits == 0 || len(a) > len(b)+edits || len(b) > len(a)+edits:
		return false
	}
	return editsAtMost(a[1:], b, edits-1) || editsAtMost(a, b[1:], edits-1) || editsAtMost(a[1:], b[1:], edits-1)
}
