package nodeagent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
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
	causeMissed         = cause(agentapi.GapMissed)
	causeTakeover cause = "takeover"
	causeHost     cause = "host"
)

// gapCauses are those that leave a pod's traffic uncaptured for a time.
var gapCauses = []cause{
	causeMissed, cause(rules.Missing), cause(rules.Changed), cause(rules.Routes), cause(rules.Foreign),
}

// unknownLimit is how long a pod's state may be unknown before that is a gap. After a reboot, each pod is unknown
// until the kubelet has reported that its sandbox has gone.
const unknownLimit = 5 * time.Minute

// lastUploadTimeout is how long an agent that stops waits to store its history.
const lastUploadTimeout = time.Second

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
	// Drift that left our rules capturing, such as Istio's rules beside them, is no gap.
	if w.repair == decide.Missed || w.repair == decide.Healed && !w.drift.Captures() {
		noticed := r.beginGap(now, why)
		if w.err == nil {
			r.metrics.gapSeconds.WithLabelValues(string(why)).Observe(time.Since(noticed).Seconds())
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

// beginGap records a gap that has just been noticed, with the latest time at which it had surely not begun.
func (r *reporter) beginGap(now *outcome, why cause) (noticed time.Time) {
	t := now.timing
	outsideAt, _ := r.history.OutsideAt(now.pod.UID)
	noticed, goodAt := t.began, []time.Time{now.created, t.verifiedAt, outsideAt}
	if why != causeMissed && t.verifiedAt.IsZero() {
		// The agent before this one would have healed it within a sweep.
		goodAt = append(goodAt, r.history.Predecessor().Add(-sweepInterval))
	} else if why != causeMissed && t.kernelEventAt != nil {
		noticed = *t.kernelEventAt
		if t.watched {
			goodAt = append(goodAt, r.history.RunningBefore(noticed))
		}
	}
	// A time after the pass began comes from another clock, and bounds nothing.
	goodAt = slices.DeleteFunc(goodAt, t.began.Before)
	lastGood := slices.MaxFunc(append(goodAt, time.Time{}), time.Time.Compare)
	if lastGood.After(noticed) {
		noticed = lastGood
	}
	r.history.Observe(historyPod(now), agentapi.Condition{Cause: agentapi.GapCause(why)}, lastGood, noticed)
	return noticed
}

// recordHistory notes the pod's condition, if the outcome shows one. It follows reportState, which dates the state.
func (r *reporter) recordHistory(now *outcome) {
	r.history.Checked(now.pod.UID, now.created, now.hasSandbox && !now.trigger.Admits(), time.Now())
	state, inMesh := now.status.State, now.status.Mode != mesh.None
	if _, staleStart := r.history.OutsideAt(now.pod.UID); staleStart && inMesh {
		// The pod ran outside the mesh on stale labels. If that was under an earlier agent, only the history knows.
		r.beginGap(now, causeMissed)
	}
	// A new agent allows ztunnel time to connect, but that time ends no outage which the last agent saw begin.
	stillUnserved := state == agentapi.Unserved && now.transient && r.history.IsUnserved(now.pod.UID)
	condition := agentapi.Condition{Exemptions: now.status.Exemptions, Unserved: now.ztunnelOutage || stillUnserved}
	switch {
	case now.unverifiable || now.heldBack:
		return
	case !now.running:
		r.history.End(now.pod.UID, time.Now())
		return
	case state == agentapi.Outside:
		condition.Outside = true
		r.history.NoteOutside(now.pod.UID, now.staleLabels, now.timing.began)
		if now.left {
			// The history lacks the pod's start if the agent was killed just after it. The record does not.
			condition.Cause = agentapi.GapLeft
		}
	case state == agentapi.Bypassed:
		condition.Cause = agentapi.GapBypassed
	case state == agentapi.Uncaptured && !now.transient:
		why := causeMissed
		if now.kernelErr != nil && !now.timing.verifiedAt.IsZero() {
			why = cause(cmp.Or(now.drift, rules.Changed))
		}
		r.beginGap(now, why)
		return
	case state == agentapi.Unknown && inMesh && time.Since(r.about(now.pod.UID).changedAt) > unknownLimit:
		r.beginGap(now, cause(agentapi.GapUnknown))
		return
	case !now.rulesInPlace || state == agentapi.Uncaptured || state == agentapi.Unknown:
		return
	}
	r.history.Observe(historyPod(now), condition, now.timing.began, time.Now())
}

// ranUncaptured is for a mesh pod that has run to its end without the agent ever having captured it.
func (r *reporter) ranUncaptured(last *outcome) {
	r.beginGap(last, causeMissed)
	r.history.End(last.pod.UID, time.Now())
	r.metrics.countRepair(causeMissed)
	r.log.Warn("pod ran without the plugin", "pod", last.pod.String())
	r.event(last.pod, reasonNotCaptured,
		"The pod started without its capture rules, and ended before it could be repaired. Its traffic bypassed the mesh.")
}

func historyPod(o *outcome) history.Pod {
	pod := history.Pod{Namespace: o.pod.Namespace, Name: o.pod.Name, UID: o.pod.UID, Mode: o.status.Mode}
	if o.left {
		pod.Mode = mesh.Ambient
	}
	return pod
}

func (r *reporter) sandboxEnded(uid string) { r.history.End(uid, time.Now()) }

// runningUIDs lists the pods that the history takes to be running.
func (r *reporter) runningUIDs() []string { return r.history.Running() }

// loadHistory continues the history that an earlier agent, or another one meanwhile, has left on the node.
func (r *reporter) loadHistory() {
	if err := r.history.Load(time.Now()); err != nil {
		r.log.Warn("the history on the node starts afresh", "error", err)
	}
}

// keepHistory saves the history on the node and in the API server, until ctx is done.
func (r *reporter) keepHistory(ctx context.Context) {
	var uploading sync.WaitGroup
	defer uploading.Wait()
	if r.uploader != nil {
		uploading.Go(func() { r.uploader.Run(ctx) })
	}
	r.history.Run(ctx, r.log)
}

// finishHistory saves the history for the last time. keepHistory must have returned.
func (r *reporter) finishHistory(ctx context.Context) {
	if err := r.history.Beat(time.Now()); err != nil {
		r.log.Warn("cannot save the history on the node", "error", err)
	}
	if r.uploader != nil {
		ctx, cancel := context.WithTimeout(ctx, lastUploadTimeout)
		defer cancel()
		// The next agent on this node stores what this one cannot.
		_ = r.uploader.Upload(ctx)
	}
}
