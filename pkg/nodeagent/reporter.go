package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
)

// patience covers ztunnel's longest pause between attempts to connect.
const patience = 15 * time.Second

// A reporter tells the world what became of each pod. Its methods need the pod's lock, and none waits.
type reporter struct {
	log     *slog.Logger
	api     *kube.Client
	metrics *metrics
	history *history.Log
	// patches and events are apart, so that a burst of Events holds up no annotation.
	patches, events *kube.Outbox
	wakeIn          func(uid string, delay time.Duration)
}

// told is what has been said of a pod already.
type told struct {
	// since is the time of the last change of state, and complained says that its problem has had its Event.
	since      time.Time
	complained bool
	warnings   string
	// events holds the time of the last one with each reason.
	events     map[eventReason]time.Time
	annotation annotationRequest
	repair     bool
}

// statusOf returns the status that goes with an outcome, without the details that cost time.
func statusOf(p *pod, o outcome) agentapi.PodStatus {
	status := agentapi.PodStatus{
		Namespace: p.obj.Namespace,
		Name:      p.obj.Name,
		UID:       p.uid,
		Mode:      o.plan.Mode,
		State:     o.State,
		Reason:    o.plan.Reason,
		Warnings:  o.plan.Warnings,
	}
	if o.Problem != nil {
		status.Problem = oneLine(o.Problem)
	}
	if box := p.slot.Current; box != nil && o.plan.Capture.MissesIPv6(box.Addrs) {
		setting := "AMBIENT_IPV6=true on the agent"
		if o.plan.Mode == mesh.Sidecar {
			setting = annotation.ProxyDualStack + "=true on its proxy"
		}
		status.Warnings = append(slices.Clip(status.Warnings), "its IPv6 traffic is not captured; that needs "+setting)
	}
	return status
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

// report publishes an outcome. It logs one line if the state changed or the runtime asked.
func (r *reporter) report(p *pod, o outcome) {
	if o.State == "" {
		return
	}
	now := &published{status: statusOf(p, o), contested: p.capture.pace.Contested(time.Now())}
	if box := p.slot.Current; box != nil {
		now.runtimeID, now.rulesInPlace = box.RuntimeID, o.rulesInPlace()
	}
	before := p.published.Swap(now)
	if o.State == agentapi.Outside {
		p.capture.wasOutside = true
	}
	r.annotate(p, o.Annotation)
	r.recordOutcome(p, o)
	r.announceState(p, o, before.status, now.status)
	r.announceWarnings(p, now.status.Warnings)
	if now.contested && !before.contested {
		r.log.Warn("something keeps undoing the pod's rules", "pod", p.name())
		r.event(p, reasonContested, "Something in the pod keeps undoing its capture rules, and its traffic bypasses "+
			"the mesh each time. Stop it, or set PROTECT_RULES=true on the agent.")
	}
}

func (r *reporter) announceState(p *pod, o outcome, before, now agentapi.PodStatus) {
	changed := now.Mode != before.Mode || now.State != before.State || now.Problem != before.Problem
	if changed {
		p.told.since, p.told.complained = time.Now(), false
	}
	trigger := o.facts.Trigger
	asked := trigger != decide.Background && trigger != decide.Start
	passing := o.Passing && !trigger.Admits()
	// An agent that was given no view of the processes would say the same of every pod that it cannot see.
	worthSaying := o.Problem != nil && !errors.Is(o.Problem, decide.ErrBlind) && !p.unlisted
	complain := worthSaying && !p.told.complained && (!passing || time.Since(p.told.since) > patience)
	if !changed && !complain && !asked {
		return
	}

	level := slog.LevelInfo
	isFirstSight := !asked && before.State == "" && now.State != agentapi.Captured
	switch {
	case complain:
		level = slog.LevelWarn
	case passing || isFirstSight:
		level = slog.LevelDebug
	}
	attrs := []any{"pod", p.name(), "mode", now.Mode, "reason", now.Reason}
	if asked {
		attrs = append(attrs, "on", string(trigger))
	}
	if o.Problem != nil {
		attrs = append(attrs, "problem", now.Problem)
	}
	r.log.Log(context.Background(), level, "pod "+string(now.State), attrs...)

	if complain {
		reason := reasonNotCaptured
		if refusal := o.facts.Pod.AnnotationErr; refusal != nil && errors.Is(o.Problem, refusal) {
			reason = reasonAnnotationRefused
		}
		p.told.complained = true
		r.event(p, reason, fmt.Sprintf("The pod is %s: %s", now.State, now.Problem))
	}
}

func (r *reporter) announceWarnings(p *pod, warnings []string) {
	text := strings.Join(warnings, "; ")
	if text == p.told.warnings || p.slot.Current == nil {
		return
	}
	p.told.warnings = text
	if text != "" {
		r.log.Warn("pod partly captured", "pod", p.name(), "warning", text)
		r.event(p, reasonPartlyCaptured, text)
	}
}

func (r *reporter) releasedWithAmbientOff(p *pod) {
	r.log.Warn("pod released, since ambient mode is off", "pod", p.name())
	r.event(p, reasonReleased, "Ambient mode is off on this node's agent, so the pod has left the mesh. "+
		"Its traffic is no longer encrypted, and the mesh's policies no longer apply to it.")
}

// forget drops what is waiting to be written for a pod that has gone. Its Events still go out.
func (r *reporter) forget(p *pod) {
	r.patches.Cancel(annotationKey(p))
	r.patches.Cancel(repairKey(p))
	r.history.Left(p.uid, time.Now())
}
