package hostprobe

import (
	"context"
	"fmt"
	"slices"
	"time"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/rules"
)

// The functions here need ruleMu.

func (h *Host) apply(ctx context.Context, backend rules.Backend) (drift rules.Drift, err error) {
	h.alarm.Silence()
	err = h.NS.Do(func() (err error) {
		drift, err = h.converge(ctx, backend)
		return err
	})
	isSet := h.alarm.Set(h.Watcher, h.OnChange, h.keeper.Feed(), h.ruleFeed)
	h.watched.Store(isSet && backend == rules.Nftables && h.keeper.Feed() != nil)
	if err != nil {
		return drift, fmt.Errorf("the node's probe rule: %w", err)
	}
	return drift, nil
}

func (h *Host) configure(backend rules.Backend) {
	h.keeper.Configure(netfilter.Config{
		NS: h.NS, Scope: rules.OnHost, Backend: backend, LockFile: h.LockFile, IgnorePortID: h.editorPortID,
	})
}

func (h *Host) converge(ctx context.Context, backend rules.Backend) (rules.Drift, error) {
	stack := h.wantedStack()
	if stack != h.stack {
		h.stack = stack
		h.keeper.Invalidate()
	}
	if err := h.use(backend, stack); err != nil {
		return "", err
	}
	h.configure(backend)

	// An iptables rule needs its ipsets first. An nftables table brings its sets with it.
	var membersChanged bool
	var err error
	if backend != rules.Nftables {
		if membersChanged, err = h.lockedSync(h.syncMembers); err != nil {
			return "", err
		}
	}
	outcome, err := h.keeper.Converge(ctx, h.target(stack), netfilter.Apply)
	if err != nil {
		return outcome.Drift, err
	}
	if backend == rules.Nftables {
		if membersChanged, err = h.settleNftables(outcome); err != nil {
			return outcome.Drift, err
		}
	}
	routesChanged, err := h.convergeBranches()
	switch {
	case outcome.Drift != rules.InPlace:
		return outcome.Drift, err
	case membersChanged:
		return rules.Changed, err
	case routesChanged:
		return rules.Routes, err
	}
	return rules.InPlace, err
}

// use has Set edit that back end's sets from now on.
func (h *Host) use(backend rules.Backend, stack rules.Stack) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if backend == rules.Nftables && h.editor == nil {
		editor := nft.NewConn()
		portID, err := editor.PortID()
		if err != nil {
			editor.Close()
			return fmt.Errorf("connecting to nftables: %w", err)
		}
		h.editor, h.editorPortID = editor, portID
	}
	h.inUse, h.families = backend, stack.Families()
	return nil
}

// target returns the node's rule, with the members as they are now.
func (h *Host) target(stack rules.Stack) netfilter.Target {
	h.mu.Lock()
	defer h.mu.Unlock()
	var users []uint32
	if !h.handedBack {
		users = h.users()
	}
	set := rules.BuildHost(h.Probe, users, stack, rules.Current)
	set.Members = h.members()
	return netfilter.Target{Set: set, Stack: stack}
}

func (h *Host) users() []uint32 {
	users := append([]uint32{0}, h.Users...)
	slices.Sort(users)
	return slices.Compact(users)
}

func (h *Host) lockedSync(sync func() (changed bool, err error)) (bool, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	changed, err := sync()
	h.behind = h.behind || err != nil
	return changed, err
}

// settleNftables brings the sets up to date, with what Set was told while the table was written too.
func (h *Host) settleNftables(outcome netfilter.Outcome) (changed bool, err error) {
	// The kernel frees a deleted rule's hold on an ipset a moment later; then the next call gets it.
	if outcome.Wrote || !h.ipsetsGone {
		h.ipsetsGone = destroyIpsets()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !outcome.Read && !h.behind {
		return false, nil
	}
	changed, err = h.syncMembers()
	h.behind = err != nil
	return changed, err
}

func (h *Host) convergeBranches() (changed bool, err error) {
	h.ruleFeed.Drain()
	if h.ruleFeed == nil && h.BranchENI && h.Watcher != nil {
		// AWS adds routing rules when it starts to use branch interfaces, so this hears of that too.
		if h.ruleFeed, err = netfilter.Subscribe(netfilter.RoutingRulesTopic); err != nil {
			return false, err
		}
	}
	return h.lockedSync(h.syncBranches)
}

func (h *Host) remove(ctx context.Context) error {
	h.configure(h.Backend)
	h.keeper.Invalidate()
	defer h.keeper.Invalidate()
	outcome, err := h.keeper.Converge(ctx, netfilter.Target{}, netfilter.Apply)
	if err != nil {
		return err
	}
	// There may be no next call, so this one waits for the kernel to let go of the ipsets.
	h.ipsetsGone = destroyIpsets()
	for tries := 0; !h.ipsetsGone && outcome.Wrote && tries < 50; tries++ {
		time.Sleep(10 * time.Millisecond)
		h.ipsetsGone = destroyIpsets()
	}
	if !h.BranchENI {
		return nil
	}
	return pruneBranchRules(nil)
}
