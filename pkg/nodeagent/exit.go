package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/install"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
)

const (
	// askTimeout is short, since Istio's chart has given the agent as little as 5 s to stop.
	askTimeout = 1500 * time.Millisecond
	// leaveTimeout is within the 30 s of our own chart.
	leaveTimeout = 20 * time.Second
	drainTimeout = 3 * time.Second
	// lastWordTimeout is how long an agent that stays waits for its Events to go out.
	lastWordTimeout = 500 * time.Millisecond
	// leaversAtOnce is well above the cores, since most of a pod's time goes in waiting for the kernel.
	leaversAtOnce = 16
)

// exit leaves the node. The agent's own work has stopped, and the plugin and ztunnel are still served.
func (a *agent) exit(successor *successorWatch) error {
	ctx, cancel := context.WithTimeout(a.life.ctx, leaveTimeout)
	defer cancel()
	asking, stopAsking := context.WithTimeout(ctx, askTimeout)
	defer stopAsking()
	if err := successor.ask(asking); err != nil {
		a.log.Warn("cannot read the DaemonSet, so going by its last known state", "error", err)
	}
	facts := successor.facts
	facts.AlwaysUninstall, facts.Displaced = a.node.set.AlwaysUninstall, a.dispatcher.displaced()

	departure, why := decide.Exit(facts)
	if departure != decide.Stay {
		// This comes first, since an uninstall is about to take the agent's role away.
		a.untaintOnLeaving(ctx)
	}
	switch departure {
	case decide.HandBack:
		a.log.Info("handing the node back in the form that Istio knows", "why", why)
		if err := a.handBack(ctx); err != nil {
			return fmt.Errorf("handing the node back: %w", err)
		}
	case decide.Uninstall:
		a.log.Info("uninstalling", "why", why)
		if err := a.uninstall(ctx); err != nil {
			return fmt.Errorf("uninstalling: %w", err)
		}
	case decide.Stay:
		a.log.Info("stopping, and leaving the plugin in place for the next agent", "why", why)
	}
	a.sayLastWords(ctx)
	return nil
}

// sayLastWords waits for the Events, which no later agent could know to raise.
func (a *agent) sayLastWords(ctx context.Context) {
	brief, cancel := context.WithTimeout(ctx, lastWordTimeout)
	defer cancel()
	events := a.reconciler.reporter.events
	events.Drain(brief)
	if unsent := events.Len(); unsent > 0 {
		a.log.Warn("some Events could not be sent; this log has what they said", "events", unsent)
	}
}

// eachPod calls leave for every pod of this mode that has a sandbox with rules,
// and returns all that went wrong.
func (a *agent) eachPod(ctx context.Context, mode mesh.Mode, leave func(*pod, plan) error) error {
	var uids []string
	for _, p := range a.pods.all() {
		uids = append(uids, p.uid)
	}
	var mu sync.Mutex
	var failures error
	busy := a.pods.each(ctx, uids, leaversAtOnce, addTimeout, func(p *pod) {
		if p.slot.Current == nil || !p.slot.Current.HasRules || !a.operator.isKnown(p) {
			return
		}
		plan := a.reconciler.of(p)
		if plan.Mode != mode || plan.err != nil {
			return
		}
		if err := leave(p, plan); err != nil {
			mu.Lock()
			defer mu.Unlock()
			failures = errors.Join(failures, fmt.Errorf("%s: %w", p.name(), err))
		}
	})
	if len(busy) > 0 {
		failures = errors.Join(failures, fmt.Errorf("%d pods were busy", len(busy)))
	}
	return failures
}

// handBack moves the node to iptables under Istio's names. Ambient pods go first: Istio must be able to
// remove their rules, while a sidecar's last as long as its pod in any form.
func (a *agent) handBack(ctx context.Context) error {
	began := time.Now()
	// An ADD from now on would be written in our own form.
	a.plugin.stop()
	iptables := rules.Preference{Native: new(false), Flavour: a.node.set.Backend.Flavour}
	flavour, _ := redirect.Choose(ctx, iptables, a.node.hostOrOwn())

	err := a.installer.HandBack()
	var hostErr error
	var host sync.WaitGroup
	if a.probes != nil && a.server.isReady() {
		host.Go(func() { hostErr = a.probes.HandBack(ctx, flavour) })
	}
	move := func(p *pod, plan plan) error {
		if plan.Mode == mesh.Ambient {
			// Istio may release the pod, and the record would then mislead an agent of ours that came back.
			a.dispatcher.sandboxes.Records.Remove(p.uid)
		}
		return p.slot.Current.Kernel.HandBack(ctx, flavour, plan.Capture)
	}
	// These were leaving the mesh as the signal came.
	free := func(p *pod, _ plan) error { return a.reconciler.remove(ctx, p) }
	err = errors.Join(err,
		a.eachPod(ctx, mesh.Ambient, move), a.eachPod(ctx, mesh.None, free), a.eachPod(ctx, mesh.Sidecar, move))
	host.Wait()
	a.log.Info("handed the node back", "backend", flavour, "took", time.Since(began).Round(time.Millisecond))
	return errors.Join(err, hostErr)
}

func (a *agent) uninstall(ctx context.Context) error {
	err := a.installer.Uninstall()
	a.plugin.stop()
	if a.probes != nil && a.server.isReady() {
		err = errors.Join(err, a.leaveAmbient(ctx))
	}
	a.sayLastWords(ctx)
	// A listener that still ran would make its socket again.
	a.life.stop()
	return errors.Join(err, install.RemoveRunFiles(a.node.set))
}

// leaveAmbient releases the pods if that was asked for. The probe rule stays while any pod needs it.
func (a *agent) leaveAmbient(ctx context.Context) error {
	if a.node.set.ReleaseOnUninstall {
		err := a.eachPod(ctx, mesh.Ambient, func(p *pod, _ plan) error { return a.release(ctx, p) })
		if err != nil {
			a.log.Warn("a pod that cannot be released stays in the mesh", "error", err)
		}
		brief, cancel := context.WithTimeout(ctx, drainTimeout)
		defer cancel()
		a.ztunnel.Drain(brief)
		a.reconciler.reporter.patches.Drain(brief)
	}
	if !a.probes.Empty() {
		return nil
	}
	return a.probes.Remove(ctx)
}

func (a *agent) release(ctx context.Context, p *pod) error {
	r := a.reconciler
	r.reporter.patches.Cancel(annotationKey(p))
	// With the annotation left on it, peers would go on sending to a ztunnel that had gone.
	if err := a.api.RemoveAnnotation(ctx, p.obj.Ref(), annotation.Redirection); err != nil {
		return fmt.Errorf("its annotation cannot be removed: %w", err)
	}
	p.leaving = true
	o := r.converge(ctx, p, decide.Background)
	r.reporter.report(p, o)
	return o.Problem
}
