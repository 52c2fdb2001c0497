package cluster

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	"istio-cni/pkg/mesh"
)

// Report is the evidence for an audit.
type Report struct {
	// Clean says that no pod has a fault in the period, and that nothing which is not covered fails the report.
	Clean bool `json:"clean"`
	// From and Until bound the period. With no From, it is as long as each node remembers.
	From  time.Time `json:"from,omitzero"`
	Until time.Time `json:"until"`
	// Scope is the one namespace that was asked about, if any.
	Scope Scope `json:"namespace,omitempty"`
	// MeshPods and OutsidePods are the sums over Namespaces.
	MeshPods    int `json:"meshPods"`
	OutsidePods int `json:"outsidePods"`
	// NotCovered has what is not covered of the cluster as a whole. Each node has its own list besides.
	NotCovered []Omission        `json:"notCovered,omitempty"`
	Nodes      []Coverage        `json:"nodes"`
	Namespaces []NamespaceRecord `json:"namespaces"`
	Pods       []PodRecord       `json:"pods"`
}

// NamespaceRecord sums up one namespace.
type NamespaceRecord struct {
	Name string `json:"name"`
	// MeshPods includes CountedPods, which had no incident and of which only a count is kept. Counts are kept by
	// the day, so they can include pods from just outside the period.
	MeshPods    int `json:"meshPods"`
	CountedPods int `json:"countedPods"`
	// OutsidePods were never in the mesh.
	OutsidePods int `json:"outsidePods"`
	// Exemptions are those of the counted pods.
	Exemptions []string `json:"exemptions,omitempty"`
	// Counted spans the lives of the counted pods.
	Counted []agentapi.Span `json:"-"`
}

// A source is one node's history, from its agent or from the API server.
type source struct {
	// History is empty but for the node's name if there is none.
	agentapi.History
	// stored says that it is from the API server. It then knows nothing after Until, and all of its pods have ended.
	stored bool
	// gone says that the node has left the cluster, though another may have its name now.
	gone bool
	// seen is set if a node that has gone is known to have still existed long after Until.
	seen time.Time
	// err is why the agent gave no history, or why that of a node which has gone cannot be read.
	err error
	// agentless says that the node cannot run an agent.
	agentless bool
	// caveats are those of the node's status.
	caveats []string
	// period is the report's, by the node's clock.
	period Period
	// clockLead is how far the node's clock is known to be ahead of ours.
	clockLead time.Duration
}

// end is the time up to which whatever still lasts is measured. An older agent does not send its own.
func (s source) end() time.Time { return cmp.Or(s.Until, s.period.Until) }

// NewReport joins the agents' histories and the stored ones, and adds the mesh pods that they leave out.
func NewReport(snapshot *Snapshot, answers []Answer, scope Scope, period Period) Report {
	r := reporter{snapshot: snapshot, namespaces: map[string]*NamespaceRecord{}}
	r.Report = Report{From: period.From, Until: period.Until, Scope: scope, Nodes: []Coverage{}, Pods: []PodRecord{}}
	expected := podsByNode(snapshot, scope)
	stored := maps.Clone(snapshot.Archive.Objects)
	for _, answer := range answers {
		object, created := stored[answer.Node], snapshot.NodeCreated[answer.Node]
		if answer.precededBy(object, created) {
			object = nil
		} else {
			delete(stored, answer.Node)
		}
		src := sourceOf(answer, object, period)
		src.NodeCreated, src.agentless = cmp.Or(src.NodeCreated, created), snapshot.Agentless[answer.Node]
		r.addNode(src, expected[answer.Node])
	}
	r.NotCovered = archiveOmissions(snapshot.Archive, period)
	delete(stored, nodehistory.PrunedName)
	for name, object := range stored {
		if period.overlaps(time.Time{}, object.LastSeen().Add(nodehistory.LongestUnseen)) {
			history, err := object.History()
			history.Node = name
			seen := object.Metadata.Annotations.NodeSeen
			r.addNode(source{History: history, stored: err == nil, gone: true, seen: seen, err: err, period: period}, nil)
		}
	}
	return r.finish()
}

// sourceOf prefers the agent's answer to the node's object, which may be nil.
func sourceOf(answer Answer, object *nodehistory.Object, period Period) source {
	history, err := answer.history()
	src := source{History: agentapi.History{Node: answer.Node}, err: err, period: period}
	if node, err := answer.status(); err == nil {
		src.caveats = node.Caveats
	}
	if err == nil {
		src.History, src.period, src.clockLead = *history, period.byClock(history.Until), period.clockLead(history.Until)
	} else if object != nil {
		if kept, err := object.History(); err != nil {
			src.caveats = append(slices.Clip(src.caveats), err.Error())
		} else {
			src.History, src.stored = kept, true
		}
	}
	return src
}

// A reporter builds a Report, a node at a time.
type reporter struct {
	Report
	snapshot   *Snapshot
	namespaces map[string]*NamespaceRecord
}

// addNode adds a history. expected are the pods that the API has on its node.
func (r *reporter) addNode(src source, expected []*Pod) {
	if src.period.endsBefore(src.NodeCreated) && (src.Since.IsZero() || src.period.endsBefore(src.Since)) {
		return
	}
	before := len(r.Pods)
	present := r.addPods(src, expected)
	alsoCounted := map[string]int{}
	if !src.stored || !src.period.endsBefore(src.Until) {
		alsoCounted = r.addMissing(src, expected, present)
	}
	for _, count := range src.Counts {
		if !count.Until.Before(src.Until) {
			listed := min(alsoCounted[count.Namespace], count.Captured)
			count.Captured -= listed
			alsoCounted[count.Namespace] -= listed
		}
		r.addCount(src, count)
	}
	r.Nodes = append(r.Nodes, coverage(src, slices.ContainsFunc(r.Pods[before:], PodRecord.HasFault)))
}

// addPods adds the pods that a history lists, and returns the UIDs of those that are in the mesh now.
func (r *reporter) addPods(src source, expected []*Pod) map[string]bool {
	present, byUID := map[string]bool{}, map[string]*Pod{}
	for _, pod := range expected {
		byUID[pod.UID] = pod
	}
	for _, pod := range src.Pods {
		summary, running := PodSummary{PodStatus: pod.PodStatus}, byUID[pod.UID]
		if running != nil && len(pod.Intervals) == 0 && src.period.endsBefore(running.Created) {
			continue
		}
		if running != nil && pod.State == agentapi.Waiting && pod.Left.IsZero() {
			summary = compareWithAPI(r.snapshot, running, pod.PodStatus)
			pod.PodStatus = summary.PodStatus
		}
		if running != nil && src.stored && !pod.Left.Before(src.Until) {
			// It was the history that ended, and not the pod.
			pod.Left = time.Time{}
			if !src.period.endsBefore(src.Until) {
				pod.PodStatus, pod.CapturedSince = fromAPIAlone(r.snapshot, running, src.err).PodStatus, time.Time{}
			}
		}
		present[pod.UID] = pod.Left.IsZero() && pod.Mode != mesh.None
		if !r.Scope.Has(pod.Namespace) || !src.period.overlaps(start(pod), pod.Left) {
			continue
		}
		record := newPodRecord(pod, src.period, src.end())
		record.Node, record.Mismatch = src.Node, summary.Mismatch
		r.addPod(record)
	}
	return present
}

// addMissing adds the mesh pods that the API has on a node, and that its history does not show as running.
// It returns how many of them, by namespace, a stored history has in its last counts.
func (r *reporter) addMissing(src source, expected []*Pod, present map[string]bool) map[string]int {
	alsoCounted := map[string]int{}
	for _, pod := range expected {
		listed := present[pod.UID] || present[pod.RuntimeUID()]
		if listed || r.snapshot.Mode(pod) == mesh.None || src.period.endsBefore(pod.Created) {
			continue
		}
		summary := fromAPIAlone(r.snapshot, pod, src.err)
		if src.err != nil && pod.Phase == "Pending" && len(pod.IPs) == 0 {
			// The node's own entry says whether its silence is a fault.
			summary.State = agentapi.Waiting
		}
		record := newPodRecord(agentapi.PodHistory{PodStatus: summary.PodStatus}, src.period, src.period.Until)
		record.Node, record.Mismatch = src.Node, summary.Mismatch
		r.addPod(record)
		if src.stored && len(pod.IPs) > 0 && pod.Created.Before(src.Until) {
			alsoCounted[pod.Namespace]++
		}
	}
	return alsoCounted
}

func (r *reporter) addPod(pod PodRecord) {
	namespace := r.namespace(pod.Namespace)
	if pod.stayedOutside() {
		namespace.OutsidePods++
		return
	}
	namespace.MeshPods++
	r.Pods = append(r.Pods, pod)
}

func (r *reporter) addCount(src source, count agentapi.Count) {
	if !r.Scope.Has(count.Namespace) || !src.period.overlaps(count.From, count.Until) {
		return
	}
	namespace := r.namespace(count.Namespace)
	namespace.MeshPods += count.Captured
	namespace.CountedPods += count.Captured
	namespace.OutsidePods += count.Outside
	namespace.Exemptions = append(namespace.Exemptions, count.Exemptions...)
	if count.Captured > 0 {
		count.Until = cmp.Or(count.Until, src.end())
		namespace.Counted = append(namespace.Counted, count.Span)
	}
}

func (r *reporter) namespace(name string) *NamespaceRecord {
	if r.namespaces[name] == nil {
		r.namespaces[name] = &NamespaceRecord{Name: name}
	}
	return r.namespaces[name]
}

func (r *reporter) finish() Report {
	r.Namespaces = []NamespaceRecord{}
	for _, name := range slices.Sorted(maps.Keys(r.namespaces)) {
		namespace := *r.namespaces[name]
		namespace.Exemptions, namespace.Counted = distinct(namespace.Exemptions), Union(namespace.Counted, 0)
		r.MeshPods += namespace.MeshPods
		r.OutsidePods += namespace.OutsidePods
		r.Namespaces = append(r.Namespaces, namespace)
	}
	slices.SortStableFunc(r.Nodes, func(a, b Coverage) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortStableFunc(r.Pods, func(a, b PodRecord) int {
		return cmp.Or(byName(&a.PodStatus, &b.PodStatus), cmp.Compare(a.Node, b.Node))
	})
	r.Clean = !slices.ContainsFunc(r.Nodes, func(node Coverage) bool { return node.Problem != "" }) &&
		!slices.ContainsFunc(r.NotCovered, func(o Omission) bool { return o.Fails }) &&
		!slices.ContainsFunc(r.Pods, PodRecord.HasFault)
	return r.Report
}
