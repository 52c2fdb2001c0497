package cluster

import (
	"fmt"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// checkSpelling looks for near misses of the labels that choose a mode.
func (c *labelChecker) checkSpelling(s *suspect) {
	isNamespace := s.target.Kind == "Namespace"
	var keys []string
	for key, value := range s.Labels {
		if c.meantLabel(key, value, isNamespace) != "" && !c.selectorsUse(key, value) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		value := s.Labels[key]
		meant := c.meantLabel(key, value, isNamespace)
		right, asks := meantValue(meant, value)
		change := setLabel(meant, right)
		switch {
		case key != meant:
			change.Labels[key] = nil
			if _, has := s.Labels[meant]; has {
				// The right label is there too, and has the last word.
				change, asks = removeLabel(key), false
			}
			s.addMiss(meant, asks, misspeltLabel, fmt.Sprintf("has the label %s=%s, which means nothing.", key, value),
				c.fix(s, "Spell it "+meant+".", change))
		case key == annotation.DataplaneMode && value != right:
			s.addMiss(meant, asks, misspeltLabel, fmt.Sprintf("has the label %s=%q, which means nothing.", key, value),
				c.fix(s, "Set it to ambient or none, in lower case.", change))
		case key == InjectionLabel && value != right:
			s.addMiss(meant, asks, misspeltLabel, fmt.Sprintf("has the label %s=%q, which turns injection off.", key, value),
				c.fix(s, "Set it to enabled or disabled, in lower case."+restartAfter(asks), change))
		}
	}
	c.checkLabelAsAnnotation(s, annotation.DataplaneMode)
	if isNamespace {
		c.checkLabelAsAnnotation(s, InjectionLabel)
	}
}

func restartAfter(injects bool) string {
	if injects {
		return " The namespace's pods then need a restart."
	}
	return ""
}

func (c *labelChecker) checkLabelAsAnnotation(s *suspect, key string) {
	value, annotated := s.Annotations[key]
	label, labelled := s.Labels[key]
	if !annotated || label == value {
		return
	}
	right, asks := meantValue(key, value)
	advice, change := "Remove it, since the label decides.", removeAnnotation(key)
	if !labelled {
		advice, change.Labels = "Make it a label.", changes{key: &right}
	}
	s.addMiss(key, asks && !labelled, misspeltLabel, "has "+key+" as an annotation, where it means nothing.",
		c.fix(s, advice, change))
}

// labelValues holds, for each label that chooses a mode, the value that asks for the mesh and the one that declines.
var labelValues = map[string]struct{ on, off string }{
	annotation.DataplaneMode: {"ambient", "none"},
	InjectionLabel:           {"enabled", "disabled"},
	annotation.Inject:        {"true", "false"},
}

// meantValue returns the valid value that was probably meant, and whether that asks for the mesh.
func meantValue(key, value string) (right string, asks bool) {
	values, value := labelValues[key], strings.ToLower(value)
	if editsAtMost(value, values.off, 2) && value != "on" || slices.Contains(waysToDecline, value) {
		return values.off, false
	}
	return values.on, true
}

var waysToDecline = []string{"", "0", "no", "off", "false", "none", "disable", "disabled", "sidecar"}

// A spelling is all that decides which key was meant. Few differ in a cluster, so each is worked out once.
type spelling struct {
	key                                    string
	isAnnotation, onNamespace, saysAmbient bool
}

// misremembered are keys that people write for InjectionLabel, and that no slip of the finger explains.
var misremembered = []string{
	"istio-inject", "istio.io/inject", "istio.io/injection", "istio.io/istio-injection", annotation.Inject,
}

// meantLabel returns the label for a mode that a key is or resembles, or "".
func (c *labelChecker) meantLabel(key, value string, onNamespace bool) string {
	seen := spelling{key: key, onNamespace: onNamespace, saysAmbient: strings.EqualFold(value, "ambient")}
	meant, known := c.spellings[seen]
	if known {
		return meant
	}
	injection := annotation.Inject
	if onNamespace {
		injection = InjectionLabel
	}
	switch {
	case resembles(key, value) || key == "istio.io/dataplane":
		meant = annotation.DataplaneMode
	case editsAtMost(strings.ToLower(key), injection, 2) || onNamespace && slices.Contains(misremembered, key):
		meant = injection
	}
	c.spellings[seen] = meant
	return meant
}

// authoredAnnotations are those that we read and that people set. None of Istio's others is near one of them.
var authoredAnnotations = []string{
	annotation.Inject, annotation.InterceptionMode, annotation.IncludeInboundPorts, annotation.ExcludeInboundPorts,
	annotation.IncludeOutboundPorts, annotation.ExcludeOutboundPorts, annotation.IncludeOutboundIPRanges,
	annotation.ExcludeOutboundIPRanges, annotation.ExcludeInterfaces, annotation.KubevirtInterfaces,
	annotation.VirtualInterfaces, annotation.DNSCapture, annotation.BypassInbound,
}

// checkAnnotationKeys looks for near misses of the annotations that change a pod's capture.
func (c *labelChecker) checkAnnotationKeys(s *suspect) {
	var keys []string
	for key := range s.Annotations {
		// Istio has no other annotation with that prefix.
		isUnknown := strings.HasPrefix(key, "traffic.sidecar.istio.io/") && !slices.Contains(authoredAnnotations, key)
		if isUnknown || c.meantAnnotation(key) != "" {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		meant, change := c.meantAnnotation(key), removeAnnotation(key)
		advice := "Spell it " + meant + "."
		if _, has := s.Annotations[meant]; meant == "" {
			advice = "Use one of Istio's annotations, such as " + annotation.ExcludeOutboundIPRanges + ", and remove this one."
		} else if !has {
			change.Annotations[meant] = new(s.Annotations[key])
		}
		s.add("misspelt-annotation", "has the annotation "+key+", which means nothing.", c.fix(s, advice, change))
	}
}

// checkAnnotationPlaces finds a pod's annotations among its labels, or on a namespace.
func (c *labelChecker) checkAnnotationPlaces(s *suspect) {
	const check = "misplaced-annotation"
	isNamespace := s.target.Kind == "Namespace"
	for _, key := range authoredAnnotations {
		_, annotated := s.Annotations[key]
		value, labelled := s.Labels[key]
		switch {
		case isNamespace && annotated:
			s.add(check, "has the annotation "+key+", which works only on a pod.",
				c.fix(s, "Put it on the pod templates that need it, and remove it here.", removeAnnotation(key)))
		case !isNamespace && labelled && !annotated && key != annotation.Inject:
			s.add(check, "has "+key+" as a label, where it means nothing.",
				c.fix(s, "Make it an annotation.", edit{Labels: changes{key: nil}, Annotations: changes{key: &value}}))
		}
	}
}

// checkRevision finds a failed attempt to set revisionLabel, on a namespace that has no label for a mode.
func (c *labelChecker) checkRevision(s *suspect) {
	const longForm, advice = "istio.io/revision", "Use the label " + revisionLabel + "."
	_, decided := s.Labels[InjectionLabel]
	if decided || s.Labels[revisionLabel] != "" || s.Labels[annotation.DataplaneMode] != "" {
		return
	}
	if value := s.Labels[longForm]; value != "" {
		s.addMiss(InjectionLabel, true, misspeltLabel, "has the label "+longForm+"="+value+", which means nothing.",
			c.fix(s, advice+restartAfter(true), edit{Labels: changes{longForm: nil, revisionLabel: &value}}))
	} else if value := s.Annotations[revisionLabel]; value != "" {
		change := edit{Labels: changes{revisionLabel: &value}, Annotations: changes{revisionLabel: nil}}
		s.addMiss(InjectionLabel, true, misspeltLabel, "has "+revisionLabel+" as an annotation, where it means nothing.",
			c.fix(s, advice+restartAfter(true), change))
	}
}

// meantAnnotation returns the annotation of which a key is a near miss, or "".
func (c *labelChecker) meantAnnotation(key string) string {
	seen := spelling{key: key, isAnnotation: true}
	meant, known := c.spellings[seen]
	if !known {
		meant = nearestAnnotation(key)
		c.spellings[seen] = meant
	}
	return meant
}

func nearestAnnotation(key string) string {
	if slices.Contains(authoredAnnotations, key) {
		return ""
	}
	key = strings.ToLower(key)
	prefix, name, _ := strings.Cut(key, "/")
	// Two slips also turn include into exclude, so the nearest one wins.
	for slips := range 3 {
		for _, known := range authoredAnnotations {
			lower := strings.ToLower(known)
			_, knownName, _ := strings.Cut(lower, "/")
			// A long name is recognised under any of Istio's prefixes.
			byName := strings.HasSuffix(prefix, "istio.io") && known != annotation.Inject
			if editsAtMost(key, lower, slips) || byName && editsAtMost(name, knownName, slips) {
				return known
			}
		}
	}
	return ""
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
