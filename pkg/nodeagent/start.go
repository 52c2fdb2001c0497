package nodeagent

import (
	"context"
	"fmt"
	"net"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/settings"
)

const (
	// listWait is how long a start waits for the API server before it heals from the records alone.
	listWait = 500 * time.Millisecond
	// lastTurnTimeout is how long a pod's turn may outlast the signal, so as to leave nothing half done.
	lastTurnTimeout = 500 * time.Millisecond
)

// start returns when the agent serves the node, or when it is told to stop.
func (a *agent) start(successor *successorWatch) error {
	if err := a.serveHTTP(); err != nil {
		return err
	}
	r := a.reconciler
	a.life.run(r.cache.Run)
	a.life.run(r.reporter.patches.Run)
	a.life.run(r.reporter.events.Run)
	a.life.run(a.node.watcher.Run)
	a.duty.run(r.runtimes.run)
	a.duty.run(a.dispatcher.sandboxes.Finder.Run)
	a.duty.run(a.tryKernel)

	brief, cancel := context.WithTimeout(a.duty.ctx, listWait)
	defer cancel()
	isQuick := r.cache.WaitForList(brief)
	if !isQuick {
		if err := a.startWithoutList(); err != nil {
			return err
		}
		if !r.cache.WaitForList(a.duty.ctx) {
			return nil
		}
	}
	a.duty.run(successor.run)
	if err := a.startServing(); err != nil {
		return err
	}
	if isQuick {
		a.startLooking()
	}
	a.dispatcher.wakeAll()
	if a.node.whyNoGate() == "" {
		a.duty.run(a.gate.Run)
	}
	if a.node.set.Untaint != settings.Off {
		a.duty.run(a.untaint)
	}
	return nil
}

// startWithoutList keeps the recorded sandboxes captured, and the probe rule as it is.
func (a *agent) startWithoutList() error {
	if a.probes != nil {
		if err := a.probes.inherit(a.duty.ctx); err != nil {
			return fmt.Errorf("reading the node's probe rule: %w", err)
		}
		a.probes.wake()
	}
	// The socket is for the operator's sake. Another agent that has it can do more than we can yet.
	if !netns.IsListening(agentapi.SocketPath(a.node.set.RunDir)) {
		if err := a.listenForPlugin(); err != nil {
			return err
		}
	}
	a.startLooking()
	a.dispatcher.wakeAll()
	return nil
}

// startServing first learns every pod's sandbox. Only then does it write the probe rule and let
// ztunnel in, since each would drop the pods that it was not told of.
func (a *agent) startServing() error {
	ctx, r := a.duty.ctx, a.reconciler
	a.dispatcher.sandboxes.Finder.Scan()
	r.listed.Store(true)
	var uids []string
	for _, obj := range r.cache.Pods() {
		uids = append(uids, string(obj.UID))
	}
	busy := a.pods.each(ctx, uids, workers, lookTimeout, func(p *pod) { r.reconcile(ctx, p, decide.Start) })
	if ctx.Err() != nil {
		return nil
	}
	if len(busy) > 0 {
		return fmt.Errorf("the work on %d pods is stuck", len(busy))
	}

	if a.probes != nil {
		a.probes.disinherit(ctx)
		a.probes.heal(ctx)
		if err := a.listenForZtunnel(); err != nil {
			return err
		}
	}
	if a.dispatcher.socket.Load() == nil {
		if err := a.listenForPlugin(); err != nil {
			return err
		}
	}
	close(a.server.ready)
	// The plugin joins the chain only now that it can be served.
	a.installer.Displaced = a.dispatcher.displaced
	a.duty.run(a.installer.Run)
	if a.probes == nil && a.node.host != nil {
		a.duty.run(a.removeProbeRule)
	}
	return nil
}

func (a *agent) listenForPlugin() error {
	socket, err := netns.Listen(a.log, "unix", agentapi.SocketPath(a.node.set.RunDir))
	if err != nil {
		return fmt.Errorf("listening for the plugin: %w", err)
	}
	a.dispatcher.socket.Store(socket)
	a.plugin.run(func(ctx context.Context) { socket.Serve(ctx, a.server.handle) })
	a.duty.run(func(ctx context.Context) { a.reconciler.reporter.history.Run(ctx, a.log) })
	return nil
}

func (a *agent) listenForZtunnel() error {
	socket, err := netns.Listen(a.log, "unixpacket", a.node.set.ZtunnelSocket)
	if err != nil {
		return fmt.Errorf("listening for ztunnel: %w", err)
	}
	a.life.run(func(ctx context.Context) {
		socket.Serve(ctx, func(ctx context.Context, conn *net.UnixConn, _ time.Time) { a.ztunnel.Handle(ctx, conn) })
	})
	return nil
}

// startLooking gives pods their turns.
func (a *agent) startLooking() {
	d := a.dispatcher
	turns, endTurns := context.WithCancel(a.life.ctx)
	a.life.run(func(life context.Context) {
		defer endTurns()
		<-a.duty.ctx.Done()
		sleep(life, lastTurnTimeout)
	})
	a.duty.run(func(ctx context.Context) {
		d.urgent.run(ctx, func(uid string) { d.look(turns, uid) })
	})
	a.duty.run(func(ctx context.Context) {
		d.routine.run(ctx, func(uid string) {
			a.ztunnel.Yield(ctx)
			d.look(turns, uid)
		})
	})
	if a.probes != nil {
		a.duty.run(func(ctx context.Context) { a.probes.run(ctx, d.displaced) })
	}
	a.duty.run(func(ctx context.Context) {
		for round := uint32(0); sleep(ctx, sweepInterval); round++ {
			d.sweep(round)
			if a.probes != nil {
				a.probes.wake()
			}
		}
	})
}

// tryKernel tries until the back end works, since modules can be loaded at any time.
func (a *agent) tryKernel(ctx context.Context) {
	for {
		err := a.node.tryBackend(ctx)
		if first := a.health.kernel.Swap(&err) == nil; first && err != nil {
			a.log.Error("the agent is not ready", "error", err)
		}
		if err == nil || !sleep(ctx, sweepInterval) {
			return
		}
	}
}

// removeProbeRule cleans up after an earlier agent that had ambient mode on.
func (a *agent) removeProbeRule(ctx context.Context) {
	rule := a.node.hostRule()
	defer rule.Close()
	if err := rule.Remove(ctx); err != nil && ctx.Err() == nil {
		a.log.Warn("cannot remove the node's probe rule", "error", err)
	}
}

// stop ends every goroutine, and closes what the pods hold. Their rules and records stay.
func (a *agent) stop() {
	a.duty.stop()
	a.plugin.stop()
	a.life.stop()
	for _, p := range a.pods.all() {
		p.slot.Close()
	}
	if a.probes != nil {
		a.probes.Close()
	}
}
