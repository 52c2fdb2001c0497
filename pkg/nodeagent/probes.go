package nodeagent

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"

	"istio-cni/pkg/rules"
)

// inherited stands for the pods whose addresses were in the probe rule before the agent could list them.
const inherited = "inherited"

// hostRule is what the agent needs of hostprobe.Host.
type hostRule interface {
	Set(ctx context.Context, uid string, addrs []netip.Addr) error
	InKernel(context.Context) ([]netip.Addr, error)
	Empty() bool
	Apply(context.Context) (rules.Drift, error)
	HandBack(ctx context.Context, flavours rules.Flavours) error
	Remove(context.Context) error
	Dump(context.Context) (string, error)
	BehindBranchENI([]netip.Addr) ([]netip.Addr, error)
	Close()
}

// A probeRule is the node's rule that lets the kubelet's probes past ztunnel, and what became of its last write.
type probeRule struct {
	hostRule
	log     *slog.Logger
	metrics *metrics

	mu sync.Mutex
	// wasWritten says that the rule has been in place, so that any difference is somebody else's doing.
	wasWritten bool
	err        error
}

// inherit keeps the addresses that the rule has now, until disinherit.
func (r *probeRule) inherit(ctx context.Context) error {
	members, err := r.InKernel(ctx)
	if err != nil {
		return err
	}
	return r.Set(ctx, inherited, members)
}

func (r *probeRule) disinherit(ctx context.Context) {
	// The next Apply repeats a failed write.
	_ = r.Set(ctx, inherited, nil)
}

func (r *probeRule) heal(ctx context.Context) {
	drift, err := r.Apply(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err != nil && r.err == nil && ctx.Err() == nil:
		r.log.Error("health probes of ambient pods may fail", "error", err)
	case err == nil && r.wasWritten && drift != rules.InPlace:
		r.log.Warn("healed the node's probe rule", "drift", drift)
		r.metrics.countRepair(causeHost)
	}
	r.wasWritten, r.err = r.wasWritten || err == nil, err
}

// Problem says why the rule may not be in place.
func (r *probeRule) Problem() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}
