package nodeagent

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

// inherited stands for the pods whose addresses were in the rule before the agent could list them.
const inherited = "inherited"

// A probeRule keeps the node's rule for health probes in place. It has a goroutine of its own, since
// it may have to wait for the node's xtables lock.
type probeRule struct {
	*hostprobe.Host
	log     *slog.Logger
	metrics *metrics
	wanted  chan struct{}

	mu sync.Mutex
	// written says that the rule has been in place, so that any difference is somebody else's doing.
	written bool
	err     error
}

func (n *node) hostRule() *hostprobe.Host {
	users := slices.Clone(n.set.ProbeUIDs)
	if kubelet, found := sandbox.KubeletUID(settings.HostProc); found {
		users = append(users, kubelet)
	}
	return &hostprobe.Host{
		Users:     users,
		NS:        n.host,
		Backend:   n.backend,
		Probe:     n.set.Mesh.Probe,
		IPv6:      n.set.Mesh.IPv6,
		LockFile:  settings.HostXtablesLock,
		BranchENI: n.set.BranchENI,
		Watcher:   n.watcher,
	}
}

func newProbeRule(host *hostprobe.Host, log *slog.Logger, m *metrics) *probeRule {
	rule := &probeRule{Host: host, log: log, metrics: m, wanted: make(chan struct{}, 1)}
	host.OnChange = rule.wake
	return rule
}

func (r *probeRule) wake() {
	select {
	case r.wanted <- struct{}{}:
	default:
	}
}

// inherit keeps the addresses that the rule has now, until disinherit.
func (r *probeRule) inherit(ctx context.Context) error {
	members, err := hostprobe.Members(ctx, r.NS)
	if err != nil {
		return err
	}
	return r.Set(ctx, inherited, members)
}

func (r *probeRule) disinherit(ctx context.Context) {
	// The next Apply repeats a failed write.
	_ = r.Set(ctx, inherited, nil)
}

// run heals the rule whenever it is woken, unless the agent has stood down, until ctx is done.
func (r *probeRule) run(ctx context.Context, stoodDown func() bool) {
	var pace decide.Pace
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wanted:
		}
		if stoodDown() {
			continue
		}
		began := time.Now()
		r.heal(ctx)
		// kube-proxy can change the node's rules without end.
		sleep(ctx, pace.Looked(began, time.Since(began)))
	}
}

func (r *probeRule) heal(ctx context.Context) {
	drift, err := r.Apply(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err != nil && r.err == nil && ctx.Err() == nil:
		r.log.Error("health probes of ambient pods may fail", "error", err)
	case err == nil && r.written && drift != rules.InPlace:
		r.log.Warn("healed the node's probe rule", "drift", drift)
		r.metrics.countCause(causeHost)
	}
	r.written, r.err = r.written || err == nil, err
}

// problem says why the rule may not be in place.
func (r *probeRule) problem() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}
