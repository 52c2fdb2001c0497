package cluster

import (
	"cmp"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// Report is the evidence for an audit.
type Report struct {
	// Clean says that each node's history covers the whole period, and that no pod has a gap in it or is unhealthy.
	Clean bool `json:"clean"`
	// From and Until bound the period. With no From, it is as long as each agent remembers.
	From  time.Time   `json:"from,omitzero"`
	Until time.Time   `json:"until"`
	Nodes []Coverage  `json:"nodes"`
	Pods  []PodRecord `json:"pods"`
}

// Coverage says which time a node's history covers.
type Coverage struct {
	Name string `json:"name"`
	// Since is zero if the node is unknown.
	Since    time.Time       `json:"since,omitzero"`
	Absences []agentapi.Span `json:"absences,omitempty"`
	// Problem says why the history does not cover the whole period.
	Problem string `json:"problem,omitempty"`
	// Caveats are those of the node's status.
	Caveats []string `json:"caveats,omitempty"`
}

// PodRecord is one pod's evidence.
type PodRecord struct {
	Node string `json:"node"`
	agentapi.PodHistory
	// Gaps are those of the history that reach into the period.
	Gaps []Gap `json:"gaps,omitempty"`
	// Mismatch is as in PodSummary.
	Mismatch bool `json:"-"`
}

// Gap is a gap with the bounds of its length. One that still lasts is measured to the period's end.
type Gap struct {
	agentapi.Gap
	AtLeastSeconds float64 `json:"atLeastSeconds"`
	// AtMostSeconds is nil if nobody knows when the pod was last captured.
	AtMostSeconds *float64 `json:"atMostSeconds,omitempty"`
}

// HasFault reports whether the pod has had a gap, or is unhealthy now.
func (p PodRecord) HasFault() bool {
	return len(p.Gaps) > 0 || p.EarlierGaps > 0 || p.Left.IsZero() && !p.State.Healthy()
}

// Period is the time that a report covers. From may be zero.
type Period struct{ From, Until time.Time }

// Last returns the period of this length that ends now. A length of 0 leaves its start open.
func Last(length time.Duration, now time.Time) Period {
	if length == 0 {
		return Period{Until: now}
	}
	return Period{now.Add(-length), now}
}

// hasEnd reports whether something that ended then, or has not ended, reaches into the period.
func (p Period) hasEnd(end time.Time) bool { return end.IsZero() || !end.Before(p.From) }

// NewReport joins the agents' histories, and adds the mesh pods that they leave out.
func NewReport(snapshot *Snapshot, answers []Answer, scope Scope, period Period) Report {
	report := Report{From: period.From, Until: period.Until, Nodes: []Coverage{}, Pods: []PodRecord{}}
	expected := podsByNode(snapshot, scope)
	for _, answer := range answers {
		history, err := answer.history()
		if err != nil {
			history = &agentapi.History{}
		}
		report.Nodes = append(report.Nodes, coverage(answer, history, err, period))
		present, byUID := map[string]bool{}, map[string]*Pod{}
		for _, pod := range expected[answer.Node] {
			byUID[pod.UID] = pod
		}
		for _, pod := range history.Pods {
			summary := PodSummary{PodStatus: pod.PodStatus}
			if running := byUID[pod.UID]; running != nil && pod.State == agentapi.Waiting {
				summary = compareWithAPI(snapshot, running, pod.PodStatus)
				pod.PodStatus = summary.PodStatus
			}
			present[pod.UID] = present[pod.UID] || pod.Left.IsZero() && pod.Mode != mesh.None
			if scope.Has(pod.Namespace) && period.hasEnd(pod.Left) {
				report.Pods = append(report.Pods, record(answer.Node, pod, summary.Mismatch, period))
			}
		}
		for _, pod := range expected[answer.Node] {
			if !present[pod.UID] && !present[pod.RuntimeUID()] && snapshot.Mode(pod) != mesh.None {
				summary := fromAPIAlone(snapshot, pod, err)
				missing := agentapi.PodHistory{PodStatus: summary.PodStatus}
				report.Pods = append(report.Pods, record(answer.Node, missing, summary.Mismatch, period))
			}
		}
	}
	slices.SortFunc(report.Nodes, func(a, b Coverage) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortStableFunc(report.Pods, func(a, b PodRecord) int { return byName(&a.PodStatus, &b.PodStatus) })
	allCovered := !slices.ContainsFunc(report.Nodes, func(w Coverage) bool { return w.Problem != "" })
	report.Clean = allCovered && !slices.ContainsFunc(report.Pods, PodRecord.HasFault)
	return report
}

// longestRestart allows for an upgrade that pulls an image. A longer absence is a hole in the history.
const longestRestart = 5 * time.Minute

func coverage(answer Answer, history *agentapi.History, agentErr error, period Period) Coverage {
	w := Coverage{Name: answer.Node, Since: history.Since}
	if node, err := answer.status(); err == nil {
		w.Caveats = node.Caveats
	}
	switch {
	case agentErr != nil:
		w.Problem = "unknown: " + agentErr.Error()
	case !period.From.IsZero() && history.Since.After(period.From):
		w.Problem = "its history begins after the period does"
	}
	for _, absence := range history.Absences {
		if !period.hasEnd(absence.Until) {
			continue
		}
		w.Absences = append(w.Absences, absence)
		if length := absence.Until.Sub(absence.From); length > longestRestart && w.Problem == "" {
			w.Problem = "no agent watched it for " + length.Round(time.Second).String()
		}
	}
	return w
}

func record(node string, pod agentapi.PodHistory, mismatch bool, period Period) PodRecord {
	r := PodRecord{Node: node, PodHistory: pod, Mismatch: mismatch}
	for _, gap := range pod.Gaps {
		if period.hasEnd(gap.Ended) {
			r.Gaps = append(r.Gaps, measure(gap, cmp.Or(pod.Left, period.Until)))
		}
	}
	if len(r.Gaps) < len(pod.Gaps) {
		// The dropped ones are older than one that is already before the period.
		r.EarlierGaps = 0
	}
	return r
}

func measure(gap agentapi.Gap, otherwiseUntil time.Time) Gap {
	end := gap.Ended
	if end.IsZero() {
		end = otherwiseUntil
	}
	// The node's clock may be ahead of ours.
	measured := Gap{Gap: gap, AtLeastSeconds: max(end.Sub(gap.Noticed), 0).Seconds()}
	if !gap.LastGood.IsZero() {
		measured.AtMostSeconds = new(max(end.Sub(gap.LastGood), 0).Seconds())
	}
	return measured
}
