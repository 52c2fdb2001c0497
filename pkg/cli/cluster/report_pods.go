package cluster

import (
	"cmp"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
)

// PodRecord is one pod's evidence. Its intervals, gaps and changes are those that reach into the period.
type PodRecord struct {
	Node string `json:"node"`
	agentapi.PodHistory
	Gaps []Gap `json:"gaps,omitempty"`
	// ExemptionChanges are the exemptions that came or went while the pod ran.
	ExemptionChanges []Exemption `json:"exemptionChanges,omitempty"`
	// Mismatch is as in PodSummary.
	Mismatch bool `json:"-"`
	// past says that the period ended before the pod had its State.
	past bool
}

// Gap is a gap with the bounds of its length. One that still lasts is measured to the end of its node's history.
type Gap struct {
	agentapi.Gap
	AtLeastSeconds float64 `json:"atLeastSeconds"`
	// AtMostSeconds is nil if nobody knows when the pod was last captured.
	AtMostSeconds *float64 `json:"atMostSeconds,omitempty"`
}

// An Exemption is traffic that a pod's settings left uncaptured for a time.
type Exemption struct {
	Traffic string `json:"traffic"`
	agentapi.Span
}

// HasFault reports whether the pod has had a gap, or is not known to be captured. An unserved pod has its rules.
func (p PodRecord) HasFault() bool {
	switch {
	case len(p.Gaps) > 0 || p.EarlierGaps > 0:
		return true
	case !p.Left.IsZero():
		return false
	case p.past:
		return p.State == agentapi.Unknown
	}
	return !p.State.Healthy() && p.State != agentapi.Unserved
}

// stayedOutside reports whether the pod was in the mesh only before or after the period.
func (p PodRecord) stayedOutside() bool {
	inMesh := func(i agentapi.Interval) bool { return !i.Outside }
	return len(p.Intervals) > 0 && !slices.ContainsFunc(p.Intervals, inMesh) && !p.HasFault()
}

// Joined returns when a pod that ran outside the mesh in the period first joined it, or the zero time.
func (p PodRecord) Joined() time.Time {
	if len(p.Intervals) < 2 || !p.Intervals[0].Outside || p.Intervals[0].Cause != "" {
		return time.Time{}
	}
	return p.Intervals[0].Until
}

// start returns the earliest time at which a pod may have run, which is zero if nobody knows.
func start(pod agentapi.PodHistory) time.Time {
	if len(pod.Intervals) == 0 {
		return time.Time{}
	}
	return earliest(pod.Intervals[0])
}

// earliest returns when an interval may have begun. A gap whose start nobody knows may be of any age.
func earliest(i agentapi.Interval) time.Time {
	if i.Cause != "" {
		return i.Earliest
	}
	return cmp.Or(i.Earliest, i.From)
}

// newPodRecord keeps a pod's history to the period. end is when its node's history ends.
func newPodRecord(pod agentapi.PodHistory, period Period, end time.Time) PodRecord {
	r := PodRecord{PodHistory: pod, past: period.Past}
	r.Intervals = nil
	for _, interval := range pod.Intervals {
		if period.overlaps(earliest(interval), interval.Until) {
			r.Intervals = append(r.Intervals, interval)
		}
	}
	for _, gap := range pod.Gaps {
		if period.overlaps(gap.LastGood, gap.Ended) {
			r.Gaps = append(r.Gaps, measure(gap, cmp.Or(pod.Left, end)))
		}
	}
	// An older agent drops the gaps before the first that it keeps. A newer one joins them to those that it keeps.
	droppedBefore := len(pod.Gaps) > 0 && !period.overlaps(time.Time{}, pod.Gaps[0].Ended)
	if len(pod.Intervals) == 0 && droppedBefore || len(pod.Intervals) > 0 && len(r.Gaps) == 0 {
		r.EarlierGaps = 0
	}

	constant, changes := exemptions(pod.Intervals)
	if len(r.Exemptions) == 0 {
		// A pod that has ended has no status to name them.
		r.Exemptions = constant
	}
	r.ExemptionChanges = slices.DeleteFunc(changes, func(e Exemption) bool { return !period.overlaps(e.From, e.Until) })
	return r
}

func measure(gap agentapi.Gap, otherwiseUntil time.Time) Gap {
	end := cmp.Or(gap.Ended, otherwiseUntil)
	// An older agent's clock may be ahead of ours.
	measured := Gap{Gap: gap, AtLeastSeconds: max(end.Sub(gap.Noticed), 0).Seconds()}
	if !gap.LastGood.IsZero() {
		measured.AtMostSeconds = new(max(end.Sub(gap.LastGood), 0).Seconds())
	}
	return measured
}

// exemptions returns those that held whenever the pod was captured, and the times of all others.
func exemptions(intervals []agentapi.Interval) (constant []string, changes []Exemption) {
	captured := slices.DeleteFunc(slices.Clone(intervals), func(i agentapi.Interval) bool {
		return i.Outside || i.Cause != ""
	})
	// latest is the index in changes of each exemption's latest time.
	latest := map[string]int{}
	for n, interval := range captured {
		for _, traffic := range interval.Exemptions {
			lacks := func(i agentapi.Interval) bool { return !slices.Contains(i.Exemptions, traffic) }
			switch {
			case !slices.ContainsFunc(captured, lacks):
				constant = append(constant, traffic)
			case n > 0 && !lacks(captured[n-1]):
				changes[latest[traffic]].Until = interval.Until
			default:
				latest[traffic] = len(changes)
				changes = append(changes, Exemption{traffic, interval.Span})
			}
		}
	}
	return distinct(constant), changes
}
