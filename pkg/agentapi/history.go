package agentapi

import (
	"cmp"
	"path/filepath"
	"slices"
	"time"
)

// History is one node's evidence for an audit. It is the agent's answer to report, and what it stores.
type History struct {
	Node string `json:"node"`
	// NodeCreated is when a node of this name first joined the cluster, if that is known. Nothing ran on it before.
	NodeCreated time.Time `json:"nodeCreated,omitzero"`
	// Since and Until bound the time that the history covers. An older agent leaves Until out.
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
	// RulesOnlyUntil is set if the history began in an older release. Before that time it has the gaps in a pod's
	// rules, but not the times outside the mesh, the exemptions or the outages.
	RulesOnlyUntil time.Time `json:"rulesOnlyUntil,omitzero"`
	// Absences are the times after Since when no agent was watching.
	Absences []Span `json:"absences,omitempty"`
	// Restarts are the times, in order, at which the node booted or was made anew. It was off for a time before each.
	Restarts []time.Time `json:"restarts,omitempty"`
	// Dropped spans the pods whose gaps or exemptions were dropped to keep within the size limit. It is not covered.
	Dropped Span `json:"dropped,omitzero"`
	// Outages are the times when ztunnel did not serve some ambient pod. They are no leak, since the rules stayed.
	Outages []Span `json:"outages,omitempty"`
	// Pods are the node's mesh pods, and the ended ones that had a gap or a change of exemptions.
	Pods []PodHistory `json:"pods"`
	// Counts has all other pods. CountsSince is set if older counts were dropped for room.
	Counts      []Count   `json:"counts,omitempty"`
	CountsSince time.Time `json:"countsSince,omitzero"`
	// NotStored says why the history is not in the API server, so that it ends with the node's next reboot.
	NotStored string `json:"notStored,omitempty"`
}

// A Span is a stretch of time. Until is zero while it lasts.
type Span struct {
	From  time.Time `json:"from"`
	Until time.Time `json:"until,omitzero"`
}

// Join returns the least span that covers both. The zero Span covers nothing.
func (s Span) Join(other Span) Span {
	if s == (Span{}) || other == (Span{}) {
		return cmp.Or(s, other)
	}
	if other.From.Before(s.From) {
		s.From = other.From
	}
	if other.Until.IsZero() || !s.Until.IsZero() && other.Until.After(s.Until) {
		s.Until = other.Until
	}
	return s
}

// A Count stands for the pods of one namespace that ended on one day, in UTC, and that had no gap. A pod that gets
// a second sandbox, as after a reboot, counts twice.
type Count struct {
	Namespace string `json:"namespace"`
	// Span reaches from the first of those pods' start to the last one's end. It lasts while any of them runs.
	Span
	// Exemptions are those that these pods had.
	Exemptions []string `json:"exemptions,omitempty"`
	// Captured counts the mesh pods, and Outside those that were never in the mesh.
	Captured int `json:"captured,omitempty"`
	Outside  int `json:"outside,omitempty"`
}

// PodHistory is one pod's part of a History.
type PodHistory struct {
	// PodStatus has only the names and the mode of a pod that has ended.
	PodStatus
	// CapturedSince is when the present capture began, with its present exemptions. It is zero if the pod is not captured.
	CapturedSince time.Time `json:"capturedSince,omitzero"`
	// Left is when the pod's sandbox ended.
	Left time.Time `json:"left,omitzero"`
	// Intervals are the pod's life, oldest first. An older agent sends none.
	Intervals []Interval `json:"intervals,omitempty"`
	// Gaps are those of the intervals that are gaps. EarlierGaps counts the gaps that were joined to others for room.
	Gaps        []Gap `json:"gaps,omitempty"`
	EarlierGaps int   `json:"earlierGaps,omitempty"`
}

// An Interval is a time in which nothing changed about a pod's capture. It began between Earliest and From, since
// the agent learns of a change only after it has happened.
type Interval struct {
	// Earliest is zero if nobody knows.
	Earliest time.Time `json:"earliest,omitzero"`
	Span
	Condition
}

// A Condition is what held for a pod throughout one interval.
type Condition struct {
	// Outside says that the pod was not selected for the mesh.
	Outside bool `json:"outside,omitempty"`
	// Cause is set if the interval is a gap. The pod was captured if it is neither that nor outside.
	Cause      GapCause `json:"cause,omitempty"`
	Exemptions []string `json:"exemptions,omitempty"`
	// Unserved says that no ztunnel served the pod, so that it had no traffic.
	Unserved bool `json:"unserved,omitempty"`
}

// Equal compares two conditions.
func (c Condition) Equal(other Condition) bool {
	return c.Outside == other.Outside && c.Cause == other.Cause && c.Unserved == other.Unserved &&
		slices.Equal(c.Exemptions, other.Exemptions)
}

// A GapCause says why a pod that belonged in the mesh was not captured. Besides these, each rules.Drift is one.
type GapCause string

// The causes.
const (
	// GapMissed is a pod that started without its rules.
	GapMissed GapCause = "missed"
	// GapLeft is a running pod that was taken out of the mesh, by its own label or its namespace's.
	GapLeft GapCause = "left"
	// GapBypassed is a pod in the state Bypassed.
	GapBypassed GapCause = "bypassed"
	// GapUnknown is a pod that has long been in the state Unknown, so that nobody has checked its rules.
	GapUnknown GapCause = "unknown"
)

// A Gap is a time in which a mesh pod's traffic could pass its proxy by. It began between LastGood and Noticed,
// so it lasted at least from Noticed to Ended, and at most from LastGood to Ended.
type Gap struct {
	Cause    GapCause  `json:"cause"`
	LastGood time.Time `json:"lastGood"`
	Noticed  time.Time `json:"noticed"`
	// Ended is zero while the gap lasts.
	Ended time.Time `json:"ended,omitzero"`
}

// GapsOf returns the intervals that are gaps.
func GapsOf(intervals []Interval) (gaps []Gap) {
	for _, i := range intervals {
		if i.Cause != "" {
			gaps = append(gaps, Gap{Cause: i.Cause, LastGood: i.Earliest, Noticed: i.From, Ended: i.Until})
		}
	}
	return gaps
}

// HistoryPath returns where a run directory keeps its history.
func HistoryPath(runDir string) string { return filepath.Join(runDir, "history.json") }
