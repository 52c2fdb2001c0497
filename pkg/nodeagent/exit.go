package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent/decide"
)

const (
	// leaveTimeout bounds the work that follows the choice of a departure.
	leaveTimeout = 20 * time.Second
	// lastUntaintTimeout is short, since Istio's chart has given the agent as little as 5 s to stop.
	lastUntaintTimeout = 1500 * time.Millisecond
	drainTimeout       = 3 * time.Second
)

// leave stays, hands the node back or uninstalls. The plugin and ztunnel are served for as long as they may be.
func (l *lifecycle) leave() error {
	l.nodeWorkers.stop()
	l.workers.stop()
	wasServing := l.phase.get() == phaseServing
	if !wasServing {
		l.pluginServer.stop()
	}
	l.phase.set(phaseLeaving)

	var saving sync.WaitGroup
	defer saving.Wait()
	if l.phase.getSocket() != nil && !l.otherAgentHasNode() {
		// This starts at once, since an uninstall is about to take the agent's role away.
		saving.Go(func() { l.reporter.finishHistory(l.background.ctx) })
	}
	departure, why := l.chooseDeparture(l.background.ctx)
	ctx, cancel := context.WithTimeout(l.background.ctx, leaveTimeout)
	defer cancel()
	if departure != decide.Stay {
		// This starts at once, since an uninstall is about to take the agent's role away. The rest does not wait for it.
		var untainting sync.WaitGroup
		untainting.Go(func() { l.untaintOnLeaving(ctx) })
		defer untainting.Wait()
	}
	// An agent that never knew all the pods goes by the addresses that the probe rule has.
	keepsProbeRule := l.probes != nil && departure != decide.Stay && (wasServing || l.probes.inherit(ctx) == nil)
	switch departure {
	case decide.HandBack:
		l.log.Info("handing the node back in the form that Istio knows", "why", why)
		if err := l.handBack(ctx, keepsProbeRule); err != nil {
			return fmt.Errorf("handing the node back: %w", err)
		}
	case decide.Uninstall:
		l.log.Info("uninstalling", "why", why)
		saving.Wait()
		if err := l.uninstall(ctx, wasServing, keepsProbeRule); err != nil {
			return fmt.Errorf("uninstalling: %w", err)
		}
	case decide.Stay:
		l.log.Info("stopping, and leaving the plugin in place for the next agent", "why", why)
		l.reporter.flushEvents(ctx)
	}
	return nil
}

func (l *lifecycle) chooseDeparture(ctx context.Context) (departure decide.Departure, why string) {
	// No answer matters to an agent that another has displaced.
	if !l.otherAgentHasNode() {
		if err := l.daemonSet.awaitLastingAnswer(ctx); err != nil {
			l.log.Warn("cannot read the DaemonSet, so going by its last known state", "error", err)
		}
	}
	facts := l.daemonSet.exit
	facts.AlwaysUninstall, facts.Displaced = l.set.AlwaysUninstall, l.otherAgentHasNode()
	return decide.Exit(facts)
}

// handBack moves the node to iptables under Istio's names.
func (l *lifecycle) handBack(ctx context.Context, keepsProbeRule bool) error {
	began := time.Now()
	// An ADD from now on would be written in our own form.
	l.pluginServer.stop()
	flavours := l.kernel.istioFlavours(ctx)

	configErr := l.installer.HandBack()
	var host errgroup.Group
	if keepsProbeRule {
		host.Go(func() error { return l.probes.HandBack(ctx, flavours) })
	}
	err := errors.Join(configErr, l.reconciler.handBack(ctx, flavours), host.Wait())
	l.log.Info("handed the node back", "backend", flavours.IPv4, "ipv6Backend", flavours.IPv6,
		"took", time.Since(began).Round(time.Millisecond))
	l.reporter.flushEvents(ctx)
	return err
}

func (l *lifecycle) uninstall(ctx context.Context, wasServing, keepsProbeRule bool) error {
	err := l.installer.Uninstall()
	l.pluginServer.stop()
	if wasServing && keepsProbeRule && l.set.ReleaseOnUninstall {
		if err := l.reconciler.releaseAmbientPods(ctx); err != nil {
			l.log.Warn("a pod that cannot be released stays in the mesh", "error", err)
		}
	}
	// The probe rule stays while any pod needs it.
	if keepsProbeRule && l.probes.Empty() {
		err = errors.Join(err, l.probes.Remove(ctx))
	}
	l.reporter.flushEvents(ctx)
	// A listener that still ran would make its socket again.
	l.ztunnelServer.stop()
	return errors.Join(err, install.RemoveRunFiles(l.set))
}
