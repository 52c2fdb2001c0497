package agentapi

import (
	"path/filepath"
	"time"
)

// History is one agent's evidence for an audit.
type History struct {
	Node string `json:"node"`
	// Since is the time from which the agent can vouch for what follows.
	Since time.Time `json:"since"`
	// Absences are the times after Since when no agent was watching.
	Absences []Absence `json:"absences,omitempty"`
	// Pods are the node's mesh pods, and those that have left it after a gap.
	Pods []PodHistory `json:"pods"`
}

// An Absence runs from the last sign of one agent's life to the start of the next.
type Absence struct {
	From  time.Time `json:"from"`
	Until time.Time `json:"until"`
}

// PodHistory is one pod's part of a History.
type PodHistory struct {
	PodStatus
	// CapturedSince is when the present unbroken capture began. It is zero if the pod is not captured.
	CapturedSince time.Time `json:"capturedSince,omitzero"`
	// Left is when the pod left the mesh or the node.
	Left time.Time `json:"left,omitzero"`
	// Gaps are the newest ones, oldest first. EarlierGaps counts those that were dropped for room.
	Gaps        []Gap `json:"gaps,omitempty"`
	EarlierGaps int   `json:"earlierGaps,omitempty"`
}

// A Gap is a time in which a mesh pod ran without its rules. It began between LastGood and Noticed,
// so it lasted at least from Noticed to Ended, and at most from LastGood to Ended.
type Gap struct {
	// Cause is missed, missing, changed, foreign or routes, as in istio_cni_repairs_total.
	Cause    string    `json:"cause"`
	LastGood time.Time `json:"lastGood"`
	Noticed  time.Time `json:"noticed"`
	// Ended is zero while the gap lasts.
	Ended time.Time `json:"ended,omitzero"`
}

// HistoryPath returns where a run directory keeps its history.
func HistoryPath(runDir string) string { return filepath.Join(runDir, "history.json") }
