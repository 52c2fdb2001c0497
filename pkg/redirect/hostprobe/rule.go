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
	h.watch.Disarm()
	err = h.NS.Do(func() (err error) {
		drift, err = h.syncAll(ctx, backend)
		return err
	})
	isArmed := h.watch.Arm(h.Watcher, h.OnChange, h.syncer.Feed(), h.ruleFeed)
	h.watched.Store(isArmed && backend == rules.Nftables && h.syncer.Feed() != nil)
	if err != nil {
		return drift, fmt.Errorf("the node's probe rule: %w", err)
	}
	return drift, nil
}

func (h *Host) configure(backend rules.Backend) {
	h.syncer.Configure(netfilter.Config{
		NS: h.NS, Scope: rules.OnHost, Backend: backend, CrossIPv6: h.crossIPv6,
		LockFile: h.LockFile, IgnorePortID: h.editorPortID,
	})
}

// syncAll puts the rule, its sets and the routes of branch interfaces right.
func (h *Host) syncAll(ctx context.Context, backend rules.Backend) (rules.Drift, error) {
	stack := h.wantedStack()
	if stack != h.stack {
		h.stack = stack
		h.syncer.Invalidate()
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
	result, err := h.syncer.Sync(ctx, h.target(stack), netfilter.Apply)
	if err != nil {
		return result.Drift, err
	}
	if backend == rules.Nftables {
		if membersChanged, err = h.settleNftables(result); err != nil {
			return result.Drift, err
		}
	}
	routesChanged, err := h.watchAndSyncBranches()
	switch {
	case result.Drift != rules.InPlace:
		return result.Drift, err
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
func (h *Host) settleNftables(result netfilter.Result) (changed bool, err error) {
	// The kernel frees a deleted rule's hold on an ipset a moment later; then the next call gets it.
	if result.Wrote || !h.ipsetsGone {
		h.ipsetsGone = destroyIpsets()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !result.Read && !h.behind {
		return false, nil
	}
	changed, err = h.syncMembers()
	h.behind = err != nil
	return changed, err
}

func (h *Host) watchAndSyncBranches() (changed bool, err error) {
	h.ruleFeed.Drain()
	if h.ruleFeed == nil && h.BranchENI && h.Watcher != nil {
		// AWS adds routing rules when it starts to use branch interfaces, so this feed reports that too.
		if h.ruleFeed, err = netfilter.Subscribe(netfilter.RoutingRulesTopic); err != nil {
			return false, err
		}
	}
	return h.lockedSync(h.syncBranches)
}

func (h *Host) remove(ctx context.Context) error {
	h.configure(h.Backend)
	h.syncer.Invalidate()
	defer h.syncer.Invalidate()
	result, err := h.syncer.Sync(ctx, netfilter.Target{}, netfilter.Apply)
	if err != nil {
		return err
	}
	// There may be no next call, so this one waits for the kernel to let go of the ipsets.
	h.ipsetsGone = destroyIpsets()
	for tries := 0; !h.ipsetsGone && result.Wrote && tries < 50; tries++ {
		time.Sleep(10 * time.Millisecond)
		h.ipsetsGone = destroyIpsets()
	}
	if !h.BranchENI {
		return nil
	}
	return pruneBranchRules(nil)
}
