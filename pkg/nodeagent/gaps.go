package nodeagent

import (
	"cmp"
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

// wrote tells the operator of a write that was more than the agent's ordinary work.
func (r *reporter) wrote(p *pod, plan plan, repair decide.Repair, drift rules.Drift, err error) {
	if repair == decide.Missed && plan.Mode == mesh.Sidecar {
		r.metrics.countRepair(settings.RepairInPlace, err)
	}
	why := cause(drift)
	if repair == decide.Missed {
		why = causeMissed
	}
	if repair == decide.Missed || repair == decide.Healed {
		gap := r.gap(p, why)
		r.history.Lost(historyPod(p), gap)
		if err == nil {
			r.metrics.countGap(why, time.Since(gap.Noticed))
		}
	}
	if err != nil {
		return
	}

	switch repair {
	case decide.Takeover:
		r.log.Info("took over the pod's rules", "pod", p.name(), "backend", p.slot.Current.Kernel.State().Backend)
		r.metrics.countCause(causeTakeover)
	case decide.Missed:
		r.log.Warn("pod repaired", "pod", p.name(), "cause", why)
		r.event(p, reasonRepaired, "The pod was running without its capture rules, so its traffic bypassed the mesh "+
			"until now. It has them now.")
	case decide.Healed:
		r.log.Warn("pod healed", "pod", p.name(), "cause", why)
		r.event(p, reasonHealed, fmt.Sprintf("Something altered the pod's capture rules (%s). They are restored.", why))
	case decide.NoRepair:
	}
}

// gap returns a gap that has just been noticed, with the latest time at which it had surely not begun.
func (r *reporter) gap(p *pod, why cause) agentapi.Gap {
	gap := agentapi.Gap{Cause: string(why), Noticed: cmp.Or(p.look.began, time.Now())}
	goodAt := []time.Time{p.obj.CreationTimestamp.Time, p.capture.verifiedAt}
	switch {
	case why == causeMissed:
	case p.capture.verifiedAt.IsZero():
		// The agent before this one would have healed it within a sweep.
		goodAt = append(goodAt, r.history.Predecessor().Add(-sweepInterval))
	case p.look.alarm != nil:
		gap.Noticed = p.look.alarm.rang
		if p.slot.Current.Kernel.State().Watched {
			goodAt = append(goodAt, p.look.alarm.quietUntil)
		}
	}
	gap.LastGood = slices.MaxFunc(goodAt, time.Time.Compare)
	if gap.LastGood.After(gap.Noticed) {
		gap.Noticed = gap.LastGood
	}
	return gap
}

// recordOutcome keeps the history in step with a pod's state.
func (r *reporter) recordOutcome(p *pod, o outcome) {
	isRunning := p.slot.Current != nil && !o.facts.Trigger.Admits()
	switch {
	case p.unlisted && o.facts.Drift == rules.Changed && p.slot.Current.Capture() == rules.Capture{}:
		// There was nothing to compare its rules with.
	case o.plan.Mode == mesh.None:
		r.history.Left(p.uid, time.Now())
	case o.State == agentapi.Uncaptured && !o.Passing && isRunning:
		r.history.Lost(historyPod(p), r.gap(p, cmp.Or(causeOfFailure(p, o), causeMissed)))
	case o.rulesInPlace() && o.State != agentapi.Uncaptured && o.State != agentapi.Unknown:
		r.history.Captured(historyPod(p), time.Now())
	}
}

// causeOfFailure is empty for a pod that has never been captured.
func causeOfFailure(p *pod, o outcome) cause {
	if o.facts.KernelErr == nil || p.capture.verifiedAt.IsZero() {
		return ""
	}
	return cause(cmp.Or(o.facts.Drift, rules.Changed))
}

func (r *reporter) sandboxEnded(p *pod) { r.history.Left(p.uid, time.Now()) }

func historyPod(p *pod) history.Pod {
	return history.Pod{Namespace: p.obj.Namespace, Name: p.obj.Name, UID: p.uid}
}
