package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/settings"
)

// An eventReason is the reason of a Warning event. docs/reference.md lists them.
type eventReason string

const (
	reasonNotCaptured       eventReason = "NotCaptured"
	reasonPartlyCaptured    eventReason = "PartlyCaptured"
	reasonNoZtunnel         eventReason = "NoZtunnel"
	reasonRepaired          eventReason = "Repaired"
	reasonHealed            eventReason = "Healed"
	reasonContested         eventReason = "Contested"
	reasonReleased          eventReason = "Released"
	reasonAnnotationRefused eventReason = "AnnotationRefused"
)

const (
	// transientLimit is how long a transient problem may last before it gets an Event. It covers ztunnel's
	// longest pause between attempts to connect.
	transientLimit = 15 * time.Second
	// eventInterval is the least time between two Events with one reason on one pod.
	eventInterval = time.Minute
	// eventLife is how long the API server would have kept an Event.
	eventLife = time.Hour
	// flushTimeout is how long an agent that stops waits for its Events to go out.
	flushTimeout = 500 * time.Millisecond
)

// The reporter turns outcomes into log lines, Events, metrics and history. It changes nothing else, and no
// method that is about a pod waits. Calls about one pod must not overlap, which that pod's lock sees to.
type reporter struct {
	log     *slog.Logger
	api     *kube.Client
	metrics *metrics
	history *history.Log
	// uploader is nil if the history is to stay on the node.
	uploader *history.Uploader
	// events is apart from the reconciler's patches, so that a burst of Events holds up no annotation.
	events *kube.Outbox

	mu    sync.Mutex
	byUID map[string]*reported
}

// reported is what has been said about one pod already, so that it is not said again.
type reported struct {
	// changedAt is the last change of the pod's state, and problemSent says that its problem has had its Event.
	changedAt   time.Time
	problemSent bool
	warnings    string
	lastEvent   map[eventReason]time.Time
}

// mayRepeat is the rate limit. PartlyCaptured has none, since it is sent only when the warnings change.
func (r *reported) mayRepeat(reason eventReason) bool {
	return reason == reasonPartlyCaptured || time.Since(r.lastEvent[reason]) >= eventInterval
}

func newReporter(env environment, m *metrics) *reporter {
	retention := time.Duration(env.set.HistoryDays) * 24 * time.Hour
	r := &reporter{
		log:     env.log,
		api:     env.api,
		metrics: m,
		history: history.New(env.set.RunDir, env.set.Node, retention, time.Now()),
		events:  kube.NewOutbox(env.log),
		byUID:   map[string]*reported{},
	}
	if env.set.StoreHistory {
		r.uploader = &history.Uploader{History: r.history, Store: env.api, Log: env.log}
	} else {
		r.history.SetNotStored("that is switched off by HISTORY_ENABLED=false")
	}
	return r
}

func (r *reporter) about(uid string) *reported {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byUID[uid] == nil {
		r.byUID[uid] = &reported{lastEvent: map[eventReason]time.Time{}}
	}
	return r.byUID[uid]
}

// forget is for a pod that has been deleted.
func (r *reporter) forget(uid string) {
	r.history.End(uid, time.Now())
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byUID, uid)
}

// report says what has changed between a pod's last two outcomes.
func (r *reporter) report(before, now *outcome) {
	if now.write != nil {
		r.reportWrite(now)
	}
	r.reportState(before, now)
	r.recordHistory(now)
	r.reportWarnings(now)
	if now.released {
		r.log.Warn("pod released, since ambient mode is off", "pod", now.pod.String())
		r.event(now.pod, reasonReleased, "Ambient mode is off on this node's agent, so the pod has left the mesh. "+
			"Its traffic is no longer encrypted, and the mesh's policies no longer apply to it.")
	}
	if now.contested && !before.contested {
		r.log.Warn("something keeps undoing the pod's rules", "pod", now.pod.String())
		r.event(now.pod, reasonContested, "Something in the pod keeps undoing its capture rules, and its traffic "+
			"bypasses the mesh each time. Stop it, or see in kubectl istio-cni status what it takes to protect the rules.")
	}
}

// reportState logs one line if the state has changed or the runtime asked, and sends an Event for a problem.
func (r *reporter) reportState(before, now *outcome) {
	said, status := r.about(now.pod.UID), now.status
	changed := status.Mode != before.status.Mode || status.State != before.status.State ||
		status.Problem != before.status.Problem
	if changed {
		said.changedAt, said.problemSent = time.Now(), false
	}
	runtimeAsked := now.trigger != decide.Background && now.trigger != decide.Start
	isTransient := now.transient && !now.trigger.Admits()
	// An agent that was given no view of the processes would say the same of every pod that it cannot see.
	hasProblem := now.problem != nil && !errors.Is(now.problem, decide.ErrNoProcesses) && !now.fromRecord
	reason := reasonOf(now)
	// A problem whose Event is rate-limited gets it at a later sync.
	needsEvent := hasProblem && !said.problemSent && said.mayRepeat(reason) &&
		(!isTransient || time.Since(said.changedAt) > transientLimit)
	if !changed && !needsEvent && !runtimeAsked {
		return
	}

	level := slog.LevelInfo
	isFirstSight := !runtimeAsked && before.status.State == "" && status.State != agentapi.Captured
	switch {
	case needsEvent || hasProblem && changed && !isTransient:
		level = slog.LevelWarn
	case isTransient || isFirstSight:
		level = slog.LevelDebug
	}
	attrs := []slog.Attr{
		slog.String("pod", now.pod.String()), slog.String("mode", string(status.Mode)), slog.String("reason", status.Reason),
	}
	if runtimeAsked {
		attrs = append(attrs, slog.String("on", string(now.trigger)))
	}
	if now.problem != nil {
		attrs = append(attrs, slog.String("problem", status.Problem))
	}
	r.log.LogAttrs(context.Background(), level, "pod "+string(status.State), attrs...)

	if needsEvent {
		said.problemSent = true
		r.event(now.pod, reason, fmt.Sprintf("The pod is %s: %s", status.State, status.Problem))
	}
}

// reasonOf returns the reason of the Event for an outcome's problem.
func reasonOf(o *outcome) eventReason {
	switch {
	case o.annotationRefused:
		return reasonAnnotationRefused
	case o.status.State == agentapi.Bypassed:
		return reasonPartlyCaptured
	case o.rulesInPlace && (errors.Is(o.problem, zds.ErrNoZtunnel) || errors.Is(o.problem, zds.ErrPending)):
		// Nothing leaks: the pod has no traffic.
		return reasonNoZtunnel
	}
	return reasonNotCaptured
}

func (r *reporter) reportWarnings(now *outcome) {
	said, text := r.about(now.pod.UID), strings.Join(now.status.Warnings, "; ")
	if text == said.warnings || !now.hasSandbox {
		return
	}
	said.warnings = text
	if text != "" {
		r.log.Warn("pod partly captured", "pod", now.pod.String(), "warning", text)
		r.event(now.pod, reasonPartlyCaptured, text)
	}
}

// repairBegun is for a pod that is being deleted or labelled, as its fate says, because its validation failed.
func (r *reporter) repairBegun(pod kube.PodRef, mode settings.RepairMode, fate string) {
	r.log.Warn("pod failed its validation", "pod", pod.String(), "repair", mode)
	r.event(pod, reasonRepaired, "The pod's validation found no capture rules, so the pod is being "+fate+".")
}

func (r *reporter) repairTried(mode settings.RepairMode, err error) {
	result := "success"
	if err != nil {
		result = "fail"
	}
	r.metrics.repairedPods.WithLabelValues(string(mode), result).Inc()
}

func (r *reporter) repairSkipped(mode settings.RepairMode) {
	r.metrics.repairedPods.WithLabelValues(string(mode), "skip").Inc()
}

func (r *reporter) repairImpossible(pod kube.PodRef) {
	r.event(pod, reasonNotCaptured,
		"The pod's validation found no capture rules, and the pod does not restart. Create it again.")
	r.repairSkipped(settings.RepairInPlace)
}

// event queues a Warning event, which is kept through an outage.
func (r *reporter) event(pod kube.PodRef, reason eventReason, text string) {
	said, now := r.about(pod.UID), time.Now()
	if !said.mayRepeat(reason) {
		return
	}
	said.lastEvent[reason] = now
	r.events.Put(pod.UID+"/"+string(reason), kube.Write{
		Send:    func(ctx context.Context) error { return r.api.Warn(ctx, pod, string(reason), text, now) },
		Expires: now.Add(eventLife),
	})
}

// sendEvents sends the queued Events until ctx is done.
func (r *reporter) sendEvents(ctx context.Context) { r.events.Run(ctx) }

func (r *reporter) pendingEvents() int { return r.events.Len() }

// flushEvents waits briefly for the queued Events, which no later agent could know to send.
func (r *reporter) flushEvents(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	r.events.Drain(ctx)
	if unsent := r.events.Len(); unsent > 0 {
		r.log.Warn("some Events could not be sent; this log has what they said", "events", unsent)
	}
}
