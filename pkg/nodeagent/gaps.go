package nodeagent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/settings"
)

// A cause says why rules had to be put right. Besides these there is one for each rules.Drift.
type cause string

const (
	causeMissed   cause = "missed"
	causeTakeover cause = "takeover"
	causeHost     cause = "host"
)

// gapCauses are those that leave a pod's traffic uncaptured for a time.
var gapCauses = []cause{
	causeMissed, cause(rules.Missing), cause(rules.Changed), cause(rules.Routes), cause(rules.Foreign),
}

// reportWrite tells the operator of a write that was more than the agent's ordinary work.
func (r *reporter) reportWrite(now *outcome) {
	w, name := now.write, now.pod.String()
	why := cause(w.drift)
	if w.repair == decide.Missed {
		why = causeMissed
	}
	if w.repair == decide.Missed && now.status.Mode == mesh.Sidecar {
		r.repairTried(settings.RepairInPlace, w.err)
	}
	// Beside rules of Istio's, ours have gone on capturing.
	if w.repair == decide.Missed || w.repair == decide.Healed && !w.drift.Captures() {
		gap := r.newGap(now, why)
		r.history.Lost(history.Pod(now.pod), gap)
		if w.err == nil {
			r.metrics.gapSeconds.WithLabelValues(string(why)).Observe(time.Since(gap.Noticed).Seconds())
		}
	}
	if w.err != nil {
		return
	}

	switch w.repair {
	case decide.Takeover:
		r.log.Info("took over the pod's rules", "pod", name, "backend", now.backend)
		r.metrics.countRepair(causeTakeover)
	case decide.Missed:
		r.log.Warn("pod repaired", "pod", name, "cause", why)
		r.metrics.countRepair(why)
		r.event(now.pod, reasonRepaired, "The pod was running without its capture rules, so its traffic bypassed the "+
			"mesh until now. It has them now.")
	case decide.Healed:
		r.log.Warn("pod healed", "pod", name, "cause", why)
		r.metrics.countRepair(why)
		r.event(now.pod, reasonHealed, fmt.Sprintf("Something altered the pod's capture rules (%s). They are restored.", why))
	}
}

// newGap returns a gap that has just been noticed, with the latest time at which it had surely not begun.
func (r *reporter) newGap(now *outcome, why cause) agentapi.Gap {
	t := now.timing
	gap := agentapi.Gap{Cause: agentapi.GapCause(why), Noticed: t.began}
	goodAt := []time.Time{now.created, t.verifiedAt}
	if why != causeMissed && t.verifiedAt.IsZero() {
		// The agent before this one would have healed it within a sweep.
		goodAt = append(goodAt, r.history.Predecessor().Add(-sweepInterval))
	} else if why != causeMissed && t.kernelEventAt != nil {
		gap.Noticed = *t.kernelEventAt
		if t.watched {
			goodAt = append(goodAt, r.history.RunningBefore(*t.kernelEventAt))
		}
	}
	gap.LastGood = slices.MaxFunc(goodAt, time.Time.Compare)
	if gap.LastGood.After(gap.Noticed) {
		gap.Noticed = gap.LastGood
	}
	return gap
}

// recordHistory keeps the history in step with a pod's state.
func (r *reporter) recordHistory(now *outcome) {
	if now.unverifiable {
		return
	}
	state, isRunning := now.status.State, now.hasSandbox && !now.trigger.Admits()
	switch {
	case now.status.Mode == mesh.None:
		r.history.Left(now.pod.UID, time.Now())
	case state == agentapi.Uncaptured && !now.transient && isRunning:
		why := causeMissed
		if now.kernelErr != nil && !now.timing.verifiedAt.IsZero() {
			why = cause(cmp.Or(now.drift, rules.Changed))
		}
		r.history.Lost(history.Pod(now.pod), r.newGap(now, why))
	case now.rulesInPlace && state != agentapi.Uncaptured && state != agentapi.Unknown:
		r.history.Captured(history.Pod(now.pod), time.Now())
	}
}

func (r *reporter) sandboxEnded(uid string) { r.history.Left(uid, time.Now()) }

// presentUIDs lists the pods that the history takes to be on the node.
func (r *reporter) presentUIDs() []string { return r.history.Present() }

// keepHistory saves the history until ctx is done.
func (r *reporter) keepHistory(ctx context.Context) { r.history.Run(ctx, r.log) }
