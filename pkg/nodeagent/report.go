package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"istio-cni/internal/pure/annotation"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/zds"
)

const (
	// patience covers ztunnel's longest pause between attempts to connect.
	patience = 15 * time.Second
	// eventInterval is the least time between two events with one reason on one pod.
	eventInterval = time.Minute
)

// report records a pod's state, and logs one line if it changed or the runtime asked.
func (a *agent) report(p *pod, plan mesh.Plan, o outcome, cause string) {
	status := agentapi.PodStatus{Namespace: p.obj.Namespace, Name: p.obj.Name, Mode: plan.Mode, State: o.state, Reason: plan.Reason, Warnings: plan.Warnings}
	if o.err != nil {
		status.Problem = oneLine(o.err)
	}
	if p.sandbox != nil && plan.Capture.MissesIPv6(p.sandbox.addrs) {
		setting := "AMBIENT_IPV6=true on the agent"
		if plan.Mode == mesh.Sidecar {
			setting = annotation.ProxyDualStack + "=true on its proxy"
		}
		status.Warnings = append(slices.Clip(status.Warnings), "its IPv6 traffic is not captured; that needs "+setting)
	}
	old := p.status
	a.mu.Lock()
	p.status = status
	a.mu.Unlock()

	changed := status.Mode != old.Mode || status.State != old.State || status.Problem != old.Problem
	if changed {
		p.since, p.complained = time.Now(), false
	}
	// These pass by themselves in a healthy restart of the agent or of ztunnel.
	passing := cause == "" && (status.State == agentapi.Unknown || errors.Is(o.err, zds.ErrNoZtunnel) || errors.Is(o.err, zds.ErrPending))
	complain := o.err != nil && !p.complained && (!passing || time.Since(p.since) > patience) && (a.host != nil || status.State != agentapi.Unknown)
	if changed || complain || cause != "" {
		level := slog.LevelInfo
		if complain {
			level = slog.LevelWarn
		} else if passing || cause == "" && old.State == "" && status.State != agentapi.Captured {
			level = slog.LevelDebug
		}
		attrs := []any{"pod", nameOf(p.obj), "mode", status.Mode, "reason", status.Reason}
		if cause != "" {
			attrs = append(attrs, "on", cause)
		}
		if o.err != nil {
			attrs = append(attrs, "problem", status.Problem)
		}
		a.log.Log(context.Background(), level, "pod "+string(status.State), attrs...)
	}
	if complain {
		p.complained = true
		a.event(p, "NotCaptured", "The pod is "+string(status.State)+": "+status.Problem)
	}
	if warnings := strings.Join(status.Warnings, "; "); warnings != "" && warnings != p.warned && p.sandbox != nil {
		p.warned = warnings
		a.log.Warn("pod partly captured", "pod", nameOf(p.obj), "warning", warnings)
		a.event(p, "PartlyCaptured", warnings)
	}
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

func (a *agent) repaired(p *pod, cause, reason, message string) {
	a.log.Warn("pod "+strings.ToLower(reason), "pod", nameOf(p.obj), "cause", cause)
	a.metrics.repairs.WithLabelValues(cause).Inc()
	a.event(p, reason, message)
}

func (a *agent) event(p *pod, reason, message string) {
	obj, now := p.obj, time.Now()
	if now.Sub(p.told[reason]) < eventInterval {
		return
	}
	if p.told == nil {
		p.told = map[string]time.Time{}
	}
	p.told[reason] = now
	a.events.put(p.uid+"/"+reason, func(ctx context.Context) error { return a.api.Warn(ctx, obj, reason, message, now) })
}

// annotate tells istiod, in the background, whether peers should speak HBONE to the pod.
func (a *agent) annotate(p *pod, enabled bool) {
	obj := p.obj
	have, present := obj.Annotations[annotation.Redirection]
	switch {
	case enabled && have == "enabled" || !enabled && !present:
		a.patches.put(p.uid, nil)
		p.patched.version = ""
	case p.patched.version != obj.ResourceVersion || p.patched.enabled != enabled:
		p.patched.version, p.patched.enabled = obj.ResourceVersion, enabled
		var value *string
		if enabled {
			value = new("enabled")
		}
		a.patches.put(p.uid, func(ctx context.Context) error { return a.api.Annotate(ctx, obj, annotation.Redirection, value) })
	}
}

// statuses returns the last known state of every pod, by name.
func (a *agent) statuses() (all []agentapi.PodStatus) {
	a.mu.Lock()
	for _, p := range a.pods {
		if p.status.State != "" {
			all = append(all, p.status)
		}
	}
	a.mu.Unlock()
	sortByName(all)
	return all
}

func sortByName(pods []agentapi.PodStatus) {
	slices.SortFunc(pods, func(a, b agentapi.PodStatus) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
}
