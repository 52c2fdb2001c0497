package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/settings"
)

const (
	// listWait is how long a start waits for the API server before it heals from the records alone.
	listWait = 500 * time.Millisecond
	// otherAgentPoll is how often a displaced agent checks whether the other agent has gone.
	otherAgentPoll = 250 * time.Millisecond
)

// The lifecycle takes the agent through its phases, and owns every long-lived goroutine.
type lifecycle struct {
	environment
	phase      *phaseState
	cache      *kube.Cache
	queue      *queue
	reconciler *reconciler
	reporter   *reporter
	server     *server
	gate       *nri.Gate
	health     *health
	metrics    *metrics
	daemonSet  *daemonSetPoller
	// probes is nil with ambient mode off.
	probes *probeRule

	// background runs until the agent has left, and workers until the signal.
	background, workers *group
	// These run only while the agent has the node. The two servers outlast the signal, so that pods still
	// start while the plugin is in the chain.
	nodeWorkers, pluginServer, ztunnelServer *group
}

// run returns when the agent has left the node, after ctx is done.
func (l *lifecycle) run(ctx context.Context) error {
	l.background, l.workers = newGroup(context.WithoutCancel(ctx)), newGroup(ctx)
	l.nodeWorkers = newGroup(ctx)
	l.pluginServer, l.ztunnelServer = newGroup(l.background.ctx), newGroup(l.background.ctx)
	defer l.stop()
	if err := l.startWorkers(); err != nil {
		return err
	}
	for {
		var next phase
		var err error
		switch l.phase.get() {
		case phaseStarting:
			next, err = l.start(ctx)
		case phaseStandby:
			next = l.standBy(ctx)
		case phaseWaiting:
			next, err = l.healFromRecords(ctx)
		case phaseServing:
			next = l.serve(ctx)
		case phaseDisplaced:
			next = l.awaitOtherAgent(ctx)
		}
		if ctx.Err() != nil {
			return l.leave()
		}
		if err != nil {
			return err
		}
		l.phase.set(next)
	}
}

func (l *lifecycle) start(ctx context.Context) (next phase, err error) {
	l.reporter.loadHistory()
	select {
	case <-l.cache.Listed():
		return phaseServing, l.takeNode(ctx)
	case <-time.After(listWait):
	case <-ctx.Done():
		return phaseLeaving, nil
	}
	if l.otherAgentHasNode() {
		return phaseStandby, nil
	}
	if l.probes != nil {
		if err := l.probes.inherit(ctx); err != nil {
			return "", fmt.Errorf("reading the node's probe rule: %w", err)
		}
	}
	// The plugin's socket also carries the operator's questions, which this phase can answer.
	return phaseWaiting, l.listenForPlugin()
}

// standBy ends when this agent can do as much as the other, or when the other has gone.
func (l *lifecycle) standBy(ctx context.Context) (next phase) {
	_ = wait.PollUntilContextCancel(ctx, otherAgentPoll, false, func(context.Context) (bool, error) {
		return l.cache.HasListed() || !l.otherAgentHasNode(), nil
	})
	return phaseStarting
}

func (l *lifecycle) healFromRecords(ctx context.Context) (next phase, err error) {
	l.resync()
	select {
	case <-l.cache.Listed():
		if l.otherAgentHasNode() {
			return phaseDisplaced, nil
		}
		return phaseServing, l.takeNode(ctx)
	case <-l.phase.displaced:
		return phaseDisplaced, nil
	case <-ctx.Done():
		return phaseLeaving, nil
	}
}

// takeNode learns every pod's sandbox before it lets ztunnel in or writes the probe rule, since each of
// those would drop the pods that it was not told of.
func (l *lifecycle) takeNode(ctx context.Context) error {
	if err := errors.Join(l.reconciler.findSandboxes(ctx), ctx.Err()); err != nil {
		return err
	}
	if l.probes != nil {
		if err := l.listenForZtunnel(); err != nil {
			return err
		}
	}
	if l.phase.getSocket() == nil {
		if err := l.listenForPlugin(); err != nil {
			return err
		}
	}
	if l.probes != nil {
		l.probes.disinherit(ctx)
		l.probes.heal(ctx)
	}
	return nil
}

// serve puts the plugin into the chain only now that its requests can be answered.
func (l *lifecycle) serve(ctx context.Context) (next phase) {
	l.resync()
	l.nodeWorkers.run(l.install)
	if l.machine.CanGate(l.set.NRI) {
		l.nodeWorkers.run(l.gate.Run)
	}
	if l.set.Untaint != settings.Off {
		l.nodeWorkers.run(l.untaint)
	}
	if l.probes == nil && l.hostRule != nil {
		l.nodeWorkers.run(l.removeProbeRule)
	}
	for {
		select {
		case <-ctx.Done():
			return phaseLeaving
		case <-l.phase.displaced:
			if l.otherAgentHasNode() {
				return phaseDisplaced
			}
			// The other agent has gone again, and some syncs may have been skipped.
			l.resync()
		}
	}
}

func (l *lifecycle) awaitOtherAgent(ctx context.Context) (next phase) {
	l.log.Info("another agent has taken over this node, so this one waits")
	l.nodeWorkers.reset()
	l.pluginServer.reset()
	l.phase.setSocket(nil)
	// ztunnel dials the other agent only once this connection has closed, and that agent can protect a pod's
	// rules only once this one has let go of them.
	l.ztunnelServer.reset()
	_ = wait.PollUntilContextCancel(ctx, otherAgentPoll, true, func(ctx context.Context) (bool, error) {
		// This is repeated for a pod whose sync had not ended the last time.
		l.dropState(ctx)
		return !l.otherAgentHasNode(), nil
	})
	return phaseStarting
}

func (l *lifecycle) otherAgentHasNode() bool {
	if socket := l.phase.getSocket(); socket != nil {
		return socket.Displaced()
	}
	return netns.IsListening(agentapi.SocketPath(l.set.RunDir))
}

// resync has every pod and the probe rule checked, since the queue drops what comes in other phases.
func (l *lifecycle) resync() {
	l.queue.wakeAll(l.reconciler.allUIDs())
	l.queue.wakeProbeRule()
}

func (l *lifecycle) listenForPlugin() error {
	socket, err := netns.Listen(l.log, "unix", agentapi.SocketPath(l.set.RunDir))
	if err != nil {
		return fmt.Errorf("listening for the plugin: %w", err)
	}
	l.phase.setSocket(socket)
	l.pluginServer.run(func(ctx context.Context) { socket.Serve(ctx, l.server.handle) })
	l.nodeWorkers.run(l.reporter.keepHistory)
	if l.probes != nil {
		l.nodeWorkers.run(l.healProbeRule)
	}
	return nil
}

func (l *lifecycle) listenForZtunnel() error {
	socket, err := netns.Listen(l.log, "unixpacket", l.set.ZtunnelSocket)
	if err != nil {
		return fmt.Errorf("listening for ztunnel: %w", err)
	}
	l.ztunnelServer.run(func(ctx context.Context) {
		socket.Serve(ctx, func(ctx context.Context, conn *net.UnixConn, _ time.Time) { l.ztunnel.Handle(ctx, conn) })
	})
	return nil
}

// stop ends every goroutine, and closes what the pods hold. Their rules and records stay.
func (l *lifecycle) stop() {
	for _, g := range []*group{l.nodeWorkers, l.workers, l.pluginServer, l.ztunnelServer, l.background} {
		g.stop()
	}
	l.dropState(context.Background())
}

// dropState closes all that the agent holds for the node and its pods. Their rules stay in the kernel. The probe rule
// is closed first, so that dropping the pods takes none of their addresses out of it.
func (l *lifecycle) dropState(ctx context.Context) {
	if l.hostRule != nil {
		l.hostRule.Close()
	}
	l.reconciler.dropPods(ctx)
}

// A group is goroutines that stop together.
type group struct {
	parent, ctx context.Context
	cancel      context.CancelFunc
	running     sync.WaitGroup
}

func newGroup(parent context.Context) *group {
	ctx, cancel := context.WithCancel(parent)
	return &group{parent: parent, ctx: ctx, cancel: cancel}
}

func (g *group) run(work func(context.Context)) {
	ctx := g.ctx
	g.running.Go(func() { work(ctx) })
}

func (g *group) stop() {
	g.cancel()
	g.running.Wait()
}

// reset stops the goroutines, and makes the group ready for new ones.
func (g *group) reset() {
	g.stop()
	g.ctx, g.cancel = context.WithCancel(g.parent)
}
