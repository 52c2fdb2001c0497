package cluster

import (
	"errors"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// This file is the one way in to the checks of labels and annotations. doctor, status, explain and explain -f all
// come through it, so that they cannot disagree.

// A Mistake is a label or an annotation that does not do what its author meant. An agent cannot see it, since an
// agent does exactly what it is told.
type Mistake struct {
	Check   string `json:"check"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
	// KeepsOut says that this is why a pod lacks the mode that it was meant to have.
	KeepsOut bool `json:"keepsOut,omitempty"`
	// label is the one that was meant, if the mistake is about a label for a mode.
	label string
}

// The checks whose mistakes are never meant, whichever mode a pod has.
const (
	misspeltLabel = "misspelt-label"
	workloadLabel = "workload-label"
)

// IsError reports whether the mistake should fail a build. Any other is a warning.
func (m Mistake) IsError() bool {
	return m.KeepsOut || m.Check == misspeltLabel || m.Check == workloadLabel
}

// Intent is what says, beside the pods and the namespaces, which pods are meant for the mesh.
type Intent struct {
	Webhooks []Webhook
	// WebhooksUnread says that the user may not list them.
	WebhooksUnread bool
	// Workloads holds those that have a label or an annotation for Istio.
	Workloads []*Workload
	// NotChecked names the resources that the user may not list.
	NotChecked []string
}

// A suspect is the namespace, the workload or the pod that is being checked.
type suspect struct {
	mesh.Meta
	// title begins a sentence about it.
	title string
	// target is the object that a fix changes.
	target   objectRef
	mistakes []Mistake
}

// add records a mistake whose problem is a sentence that begins with the suspect's title.
func (s *suspect) add(check, predicate, fix string) { s.addCause(false, check, predicate, fix) }

// addCause is add for a mistake that may keep a pod out of the mesh.
func (s *suspect) addCause(keepsOut bool, check, predicate, fix string) {
	mistake := Mistake{Check: check, Problem: s.title + " " + predicate, Fix: fix, KeepsOut: keepsOut}
	s.mistakes = append(s.mistakes, mistake)
}

// addMiss is addCause for a failed attempt to set a label. Each pod that it bears on may still have opted out.
func (s *suspect) addMiss(label string, asks bool, check, predicate, fix string) {
	s.addCause(asks, check, predicate, fix)
	s.mistakes[len(s.mistakes)-1].label = label
}

// labelChecker remembers what it has found out about keys, namespaces and workloads, so that an ordinary pod is cheap.
type labelChecker struct {
	*Snapshot
	// inFile says that the objects come from manifests, so that a fix is an edit and not a command.
	inFile      bool
	spellings   map[spelling]string
	ofNamespace map[string][]Mistake
	ofWorkload  map[objectRef][]Mistake
}

func newLabelChecker(snapshot *Snapshot, inFile bool) *labelChecker {
	c := &labelChecker{
		Snapshot: snapshot, inFile: inFile,
		spellings: map[spelling]string{}, ofNamespace: map[string][]Mistake{}, ofWorkload: map[objectRef][]Mistake{},
	}
	for name, namespace := range snapshot.Namespaces {
		s := suspect{Meta: namespace.Meta, title: "The namespace " + name}
		s.target = objectRef{Owner: Owner{Kind: "Namespace", Name: name}}
		c.checkNamespace(&s)
		c.ofNamespace[name] = s.mistakes
	}
	for _, workload := range snapshot.Intent.Workloads {
		c.ofWorkload[workload.target()] = c.checkWorkload(workload)
	}
	return c
}

// own returns the mistakes in the pod itself.
func (c *labelChecker) own(pod *Pod) []Mistake {
	if pod.Terminating {
		return nil
	}
	s := suspect{Meta: pod.Meta, title: pod.Key(), target: targetOf(pod)}
	c.checkPod(pod, &s)
	return c.limitCauses(pod, s.mistakes)
}

// all returns the mistakes in the pod, in its workload and in its namespace.
func (c *labelChecker) all(pod *Pod) []Mistake {
	if pod.Terminating {
		return nil
	}
	inherited := slices.Concat(c.ofWorkload[targetOf(pod)], c.ofNamespace[pod.Namespace])
	return append(c.own(pod), c.limitCauses(pod, inherited)...)
}

// limitCauses lets a label's mistake be a cause only for a pod that is outside the mesh, and does not mean to be.
func (c *labelChecker) limitCauses(pod *Pod, mistakes []Mistake) []Mistake {
	for i, m := range mistakes {
		if m.KeepsOut && m.label != "" {
			mistakes[i].KeepsOut = c.isLeftOut(pod, m.label)
		}
	}
	return mistakes
}

func (c *labelChecker) isLeftOut(pod *Pod, label string) bool {
	_, isStatic := pod.Annotations[annotation.Mirror]
	optsOut := DeclinesInjection(&pod.Pod)
	if label == annotation.DataplaneMode {
		optsOut = pod.Labels[label] == "none" || pod.Spec.HostNetwork
	}
	if isStatic || optsOut || IsInjected(&pod.Pod) || c.isExcluded(pod.Namespace) {
		return false
	}
	return c.Mode(pod) == mesh.None
}

// CheckLabels returns doctor's findings about the labels and annotations in the scope.
func CheckLabels(snapshot *Snapshot, scope Scope) (findings []Finding) {
	c := newLabelChecker(snapshot, false)
	add := func(mistakes []Mistake, namespace, pod string) {
		for _, m := range mistakes {
			finding := agentapi.Finding{Check: m.Check, Problem: m.Problem, Fix: m.Fix, Pod: pod}
			findings = append(findings, Finding{Finding: finding, Namespace: namespace})
		}
	}
	for name, mistakes := range c.ofNamespace {
		if scope.Has(name) {
			add(mistakes, name, "")
		}
	}
	for _, workload := range snapshot.Intent.Workloads {
		if scope.Has(workload.Namespace) {
			add(c.ofWorkload[workload.target()], workload.Namespace, "")
		}
	}
	for _, pod := range snapshot.Pods {
		if scope.Has(pod.Namespace) {
			add(c.own(pod), "", pod.Key())
		}
	}
	return findings
}

// Mistakes returns those that bear on each of some pods in the cluster, in their order.
func Mistakes(snapshot *Snapshot, pods ...*Pod) (ofPods [][]Mistake) {
	c := newLabelChecker(snapshot, false)
	for _, pod := range pods {
		ofPods = append(ofPods, c.all(pod))
	}
	return ofPods
}

// ManifestMistakes returns those that bear on a pod in a manifest, which is as the injector will leave it.
// namespace is nil if it is not known, and workload if the pod has none.
func ManifestMistakes(settings mesh.Settings, namespace *mesh.Meta, workload *Workload, pod mesh.Pod) []Mistake {
	snapshot := manifestSnapshot(settings, namespace)
	made := &Pod{Pod: pod}
	if workload != nil {
		snapshot.Intent.Workloads = []*Workload{workload}
		made.Owner = workload.target().Owner
	}
	return newLabelChecker(snapshot, true).all(made)
}

// NamespaceMistakes returns those of a Namespace in a manifest.
func NamespaceMistakes(settings mesh.Settings, namespace mesh.Meta) []Mistake {
	return newLabelChecker(manifestSnapshot(settings, &namespace), true).ofNamespace[namespace.Name]
}

func manifestSnapshot(settings mesh.Settings, namespace *mesh.Meta) *Snapshot {
	snapshot := &Snapshot{}
	snapshot.Install.Settings.Mesh = settings
	if namespace != nil {
		snapshot.Namespaces = map[string]Object{namespace.Name: {Meta: *namespace}}
	}
	return snapshot
}

// Blame makes the first mistake that keeps a pod out its problem, unless it has one, and the others its warnings.
func Blame(pod *agentapi.PodStatus, mistakes []Mistake) {
	for _, m := range mistakes {
		if m.KeepsOut && pod.Problem == "" {
			pod.Problem = m.Problem
		} else {
			pod.Warnings = append(slices.Clip(pod.Warnings), m.Problem)
		}
	}
}

func keepsOut(m Mistake) bool { return m.KeepsOut }

var errNoNode = errors.New("the pod has no node yet")

// AddMistakes marks the pods that have mistakes. One that is kept out fails the status, and leaves its node healthy.
func (s *Status) AddMistakes(snapshot *Snapshot) {
	s.NotChecked = snapshot.Intent.NotChecked
	c := newLabelChecker(snapshot, false)
	type name struct{ namespace, pod string }
	found, nodeless := map[name][]Mistake{}, map[name]*Pod{}
	for _, pod := range snapshot.Pods {
		// A namespace's warning would list each of its pods, so it is left to doctor.
		mistakes := slices.DeleteFunc(c.all(pod), func(m Mistake) bool {
			isSame := func(other Mistake) bool { return other.Problem == m.Problem }
			return !m.KeepsOut && slices.ContainsFunc(c.ofNamespace[pod.Namespace], isSame)
		})
		if len(mistakes) > 0 {
			found[name{pod.Namespace, pod.Name}] = mistakes
		}
		if pod.Spec.NodeName == "" && slices.ContainsFunc(mistakes, keepsOut) {
			nodeless[name{pod.Namespace, pod.Name}] = pod
		}
	}
	// No agent lists a pod that has no node, but it is already too late for it to get a sidecar.
	for _, line := range s.Pods {
		delete(nodeless, name{line.Namespace, line.Name})
	}
	for _, pod := range nodeless {
		s.Pods = append(s.Pods, PodSummary{PodStatus: Explain(snapshot, pod, Answer{Err: errNoNode}).Pod.PodStatus})
	}
	if len(nodeless) > 0 {
		slices.SortStableFunc(s.Pods, func(a, b PodSummary) int { return byName(&a.PodStatus, &b.PodStatus) })
	}
	for i := range s.Pods {
		line := &s.Pods[i]
		mistakes := found[name{line.Namespace, line.Name}]
		Blame(&line.PodStatus, mistakes)
		line.KeptOut = slices.ContainsFunc(mistakes, keepsOut)
		s.Healthy = s.Healthy && !line.KeptOut
	}
}
