package nodeagent

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/nodeagent/decide"
)

// lastSyncTimeout is how long a sync may outlast the signal, so that it leaves nothing half done.
const lastSyncTimeout = 500 * time.Millisecond

// startWorkers starts the goroutines that run in every phase.
func (l *lifecycle) startWorkers() error {
	servers, err := l.server.listenHTTP()
	for _, serve := range servers {
		l.background.run(serve)
	}
	if err != nil {
		return err
	}
	l.background.run(l.cache.Run)
	l.background.run(l.kernel.watch)
	l.background.run(l.reporter.sendEvents)
	l.background.run(l.reconciler.sendPatches)

	l.workers.run(l.syncPods)
	l.workers.run(l.sweep)
	l.workers.run(l.reconciler.scanProcesses)
	l.workers.run(l.reconciler.readRuntimeClasses)
	l.workers.run(l.tryBackend)
	return nil
}

func (l *lifecycle) syncPods(ctx context.Context) {
	syncCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lastSyncTimeout, cancel) })()
	l.queue.run(ctx, func(uid string, isUrgent bool) {
		if !isUrgent {
			// Beside the resync of a restart, ztunnel would wait twice as long for its snapshot.
			l.ztunnel.AwaitSnapshots(ctx)
		}
		if l.phase.hasNode() {
			l.reconciler.sync(syncCtx, uid)
		}
	})
}

func (l *lifecycle) sweep(ctx context.Context) {
	l.queue.sweep(ctx, func(round uint32) []string {
		if !l.phase.hasNode() {
			return nil
		}
		return l.reconciler.dueUIDs(round)
	})
}

// healProbeRule has a goroutine of its own, since it may have to wait for the node's xtables lock.
func (l *lifecycle) healProbeRule(ctx context.Context) {
	var limiter decide.RateLimiter
	for l.queue.awaitProbeRule(ctx) {
		if !l.phase.hasNode() {
			continue
		}
		began := time.Now()
		l.probes.heal(ctx)
		// kube-proxy can change the node's rules without end.
		sleep(ctx, limiter.Synced(began, time.Since(began)))
	}
}

// removeProbeRule cleans up after an earlier agent that had ambient mode on.
func (l *lifecycle) removeProbeRule(ctx context.Context) {
	defer l.hostRule.Close()
	if err := l.hostRule.Remove(ctx); err != nil && ctx.Err() == nil {
		l.log.Warn("cannot remove the node's probe rule", "error", err)
	}
}

// tryBackend tries until the back end works, since modules can be loaded at any time.
func (l *lifecycle) tryBackend(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, sweepInterval, true, func(ctx context.Context) (bool, error) {
		err := l.kernel.tryBackend(ctx)
		if isFirst := l.health.backendErr.Swap(&err) == nil; isFirst && err != nil {
			l.log.Error("the agent is not ready", "error", err)
		}
		return err == nil, nil
	})
}

// install keeps the node's files in place. Two installers would overwrite each other without end.
func (l *lifecycle) install(ctx context.Context) {
	defer l.installer.Close()
	var polling sync.WaitGroup
	defer polling.Wait()
	// The runtime's version decides whether the plugin's entry goes into a drop-in file, so it is read first.
	pause := l.daemonSet.poll(ctx)
	polling.Go(func() {
		for sleep(ctx, pause) {
			pause = l.daemonSet.poll(ctx)
		}
	})
	for ctx.Err() == nil {
		if l.phase.hasNode() {
			for _, result := range l.installer.Sync(l.daemonSet.installHost()) {
				l.metrics.installs.WithLabelValues(string(result)).Inc()
			}
		}
		l.installer.Wait(ctx)
	}
}

// sleep reports whether the time passed before ctx was done.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
