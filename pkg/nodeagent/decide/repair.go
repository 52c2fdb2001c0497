package decide

import "istio-cni/pkg/rules"

// Repair is what it means that a pod's rules had to be written.
type Repair uint8

// The meanings. Only Missed and Healed are gaps in capture.
const (
	// NoRepair is a new pod, a new plan or a new release.
	NoRepair Repair = iota
	// Takeover replaces rules of Istio's, or of another of our back ends.
	Takeover
	// Missed is a pod that started without the plugin.
	Missed
	// Healed is a pod whose rules somebody altered.
	Healed
)

// Written is what was known when a pod's rules were compared with its plan.
type Written struct {
	Drift rules.Drift
	// NewSandbox says that the runtime has just made the sandbox, and still holds the pod back.
	NewSandbox bool
	// Enrolled says that the sandbox's record has it in the mesh.
	Enrolled bool
	// WasUnenrolled says that the pod has run outside the mesh by right, so it has just been labelled.
	WasUnenrolled bool
	// StoppedCapturing says that no rules of any release redirected its traffic.
	StoppedCapturing bool
	// SamePlan says that this release wrote these very rules before, and Verified that this process saw them in place.
	SamePlan, Verified bool
}

// Classify tells a fault, which the operator must hear of, from the agent's ordinary work.
func Classify(w Written) Repair {
	lost := w.Drift == rules.Missing || w.Drift == rules.Routes || w.Drift == rules.Changed && w.StoppedCapturing
	switch {
	case w.Drift == rules.InPlace || w.Drift == rules.Outdated || w.NewSandbox:
		return NoRepair
	case w.Drift == rules.Missing && !w.Enrolled && !w.WasUnenrolled:
		return Missed
	case w.Drift == rules.Foreign && (!w.SamePlan || !w.Verified):
		return Takeover
	case w.SamePlan || w.Enrolled && lost:
		return Healed
	}
	return NoRepair
}
