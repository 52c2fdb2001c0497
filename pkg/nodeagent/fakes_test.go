package nodeagent

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
)

// A fakeNode stands in for all that the agent changes on its machine. It implements kernel.
type fakeNode struct {
	peer  *fakeZtunnel
	rule  *fakeHostRule
	files *fakeInstaller

	mu      sync.Mutex
	kernels map[netns.ID]*fakeKernel
}

func newFakeNode() *fakeNode {
	return &fakeNode{
		peer:    &fakeZtunnel{workloads: map[string]zds.Workload{}},
		rule:    &fakeHostRule{byPod: map[string][]netip.Addr{}},
		files:   &fakeInstaller{},
		kernels: map[netns.ID]*fakeKernel{},
	}
}

func (n *fakeNode) kernelOf(id netns.ID) *fakeKernel {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.kernels[id] == nil {
		n.kernels[id] = &fakeKernel{}
	}
	return n.kernels[id]
}

func (n *fakeNode) forPod(ns *netns.NS, _ func()) sandbox.Kernel { return n.kernelOf(ns.ID) }
func (n *fakeNode) watch(context.Context)                        {}
func (n *fakeNode) tryBackend(context.Context) error             { return nil }

func (n *fakeNode) istioFlavours(context.Context) rules.Flavours {
	return rules.Flavours{IPv4: rules.IptablesNft, IPv6: rules.IptablesNft}
}

// serves returns the container id of the sandbox that both ztunnel and the probe rule have, or "".
func (n *fakeNode) serves() string {
	ns := n.peer.all()[podUID].NS
	if ns == nil || n.rule.Empty() {
		return ""
	}
	return string(rune(ns.ID.Ino))
}

// A fakeKernel holds a capture, and compares it as the real one compares rules.
type fakeKernel struct {
	mu     sync.Mutex
	holds  rules.Capture
	broken error
	ownNAT bool
	// drift, if set, is what the next comparison finds.
	drift        rules.Drift
	handedBackTo rules.Backend
}

func (k *fakeKernel) rules() rules.Capture {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.holds
}

func (k *fakeKernel) flush() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.holds = rules.Capture{}
}

func (k *fakeKernel) Check(_ context.Context, c rules.Capture) (rules.Drift, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case reflect.DeepEqual(k.holds, c):
		return k.drift, nil
	case k.holds == rules.Capture{}:
		return rules.Missing, nil
	}
	return rules.Changed, nil
}

func (k *fakeKernel) Apply(ctx context.Context, c rules.Capture) (rules.Drift, error) {
	drift, _ := k.Check(ctx, c)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.broken == nil {
		k.holds, k.drift = c, rules.InPlace
	}
	return drift, k.broken
}

func (k *fakeKernel) Recall(rules.Capture) {}

func (k *fakeKernel) Remove(ctx context.Context) error {
	_, err := k.Apply(ctx, rules.Capture{})
	return err
}

func (k *fakeKernel) HandBack(_ context.Context, flavours rules.Flavours, _ rules.Capture) error {
	k.handedBackTo = flavours.IPv4
	return nil
}

func (k *fakeKernel) Captures(context.Context, rules.Capture) (bool, error) {
	return k.rules() != rules.Capture{}, nil
}

func (k *fakeKernel) State() (state redirect.State) {
	state.OwnNAT, state.Watched = k.ownNAT, true
	return state
}

func (k *fakeKernel) Addresses() ([]netip.Addr, error)     { return []netip.Addr{podAddr}, nil }
func (k *fakeKernel) HasAmbientRouting() (bool, error)     { return k.rules().Ambient != nil, nil }
func (k *fakeKernel) Dump(context.Context) (string, error) { return "the kernel's rules", nil }
func (k *fakeKernel) HasUplink() (bool, error)             { return true, nil }
func (k *fakeKernel) Close()                               {}

// A fakeZtunnel gives one answer to everything.
type fakeZtunnel struct {
	refusal     error
	connections atomic.Int32

	mu        sync.Mutex
	workloads map[string]zds.Workload
}

func (f *fakeZtunnel) all() map[string]zds.Workload {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.workloads)
}

func (f *fakeZtunnel) Set(w zds.Workload) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.workloads[w.UID] = w
}

func (f *fakeZtunnel) Remove(uid string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.workloads, uid)
}

func (f *fakeZtunnel) Handle(_ context.Context, conn *net.UnixConn) {
	f.connections.Add(1)
	defer f.connections.Add(-1)
	_, _ = conn.Read(make([]byte, 1))
}

func (f *fakeZtunnel) Connections() int                   { return int(f.connections.Load()) }
func (f *fakeZtunnel) Ready() bool                        { return !errors.Is(f.refusal, zds.ErrNoZtunnel) }
func (f *fakeZtunnel) Served(string) error                { return f.refusal }
func (f *fakeZtunnel) Wait(context.Context, string) error { return f.refusal }
func (f *fakeZtunnel) AwaitSnapshots(context.Context)     {}
func (f *fakeZtunnel) Drain(context.Context)              {}

// A fakeHostRule keeps the probe rule's addresses, and counts its writes.
type fakeHostRule struct {
	applies             atomic.Int32
	handedBack, removed atomic.Bool
	// inKernel is what an earlier agent has left in the rule.
	inKernel []netip.Addr

	mu    sync.Mutex
	byPod map[string][]netip.Addr
}

func (f *fakeHostRule) Set(_ context.Context, uid string, addrs []netip.Addr) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.byPod[uid] = addrs
	return nil
}

func (f *fakeHostRule) Empty() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(slices.Concat(slices.Collect(maps.Values(f.byPod))...)) == 0
}

func (f *fakeHostRule) Apply(context.Context) (rules.Drift, error) {
	f.applies.Add(1)
	return rules.InPlace, nil
}

func (f *fakeHostRule) HandBack(context.Context, rules.Flavours) error {
	f.handedBack.Store(true)
	return nil
}

func (f *fakeHostRule) Remove(context.Context) error {
	f.removed.Store(true)
	return nil
}

func (f *fakeHostRule) InKernel(context.Context) ([]netip.Addr, error)     { return f.inKernel, nil }
func (f *fakeHostRule) Dump(context.Context) (string, error)               { return "the probe rule", nil }
func (f *fakeHostRule) BehindBranchENI([]netip.Addr) ([]netip.Addr, error) { return nil, nil }
func (f *fakeHostRule) Close()                                             {}

// A fakeInstaller counts its passes.
type fakeInstaller struct {
	syncs                   atomic.Int32
	handedBack, uninstalled atomic.Bool
}

func (f *fakeInstaller) Sync(install.Host) []install.Result {
	f.syncs.Add(1)
	return []install.Result{install.Success}
}

func (f *fakeInstaller) State() (string, error) {
	if f.syncs.Load() == 0 {
		return "", errors.New("not installed")
	}
	return "10-pods.conflist", nil
}

func (f *fakeInstaller) HandBack() error {
	f.handedBack.Store(true)
	return nil
}

func (f *fakeInstaller) Uninstall() error {
	f.uninstalled.Store(true)
	return nil
}

func (f *fakeInstaller) Wait(ctx context.Context)    { sleep(ctx, 10*time.Millisecond) }
func (f *fakeInstaller) Close()                      {}
func (f *fakeInstaller) DropIn() agentapi.Guard      { return agentapi.Guard{Name: agentapi.GuardDropIn} }
func (f *fakeInstaller) Inspect() []agentapi.Finding { return nil }
func (f *fakeInstaller) Configs() map[string]string  { return nil }
