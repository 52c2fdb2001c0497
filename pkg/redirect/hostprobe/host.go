// Package hostprobe keeps the node's rule that gives the kubelet's connections to ambient pods the probe
// address as their source, which the pods let in uncaptured.
package hostprobe

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/rules"
)

// Host keeps the rule, and the addresses that it covers. It is safe for concurrent use, and must be closed.
type Host struct {
	NS      *netns.NS
	Backend rules.Backend
	Probe   rules.ProbeSource
	IPv6    bool
	// Users may probe, besides root, which always may.
	Users []uint32
	// LockFile is the node's xtables.lock, which kube-proxy takes too.
	LockFile string
	// BranchENI allows the probe routes for EKS pods with security groups, on a node that has such pods.
	BranchENI bool
	// Watcher, if set, calls OnChange when somebody else changes the node's rules: once, until the
	// next Apply. OnChange must not block.
	Watcher  *netfilter.Watcher
	OnChange func()

	// ruleMu guards the rule and what follows it here. Its holder may wait for iptables, and for mu.
	ruleMu   sync.Mutex
	syncer   netfilter.Syncer
	stack    rules.Stack
	ruleFeed *netfilter.Feed
	watch    netfilter.Watch
	// crossIPv6 is as in netfilter.Config.
	crossIPv6 bool
	// ipsetsGone says that no ipset is left from another back end.
	ipsetsGone bool
	watched    atomic.Bool

	// mu guards the members and what follows it here. Its holder waits for nothing but netlink.
	mu    sync.Mutex
	byPod map[string][]netip.Addr
	// claims counts the pods that hold each address. A new pod can have it before the old one is forgotten.
	claims map[netip.Addr]int
	// inUse is the back end whose sets Set edits. It is empty until the first Apply, when the list is
	// still incomplete and Set only collects it.
	inUse    rules.Backend
	families []rules.Family
	// behind says that an edit failed, so the sets may lack what Set was told.
	behind bool
	// handedBack says that the rule covers every user, as Istio's does.
	handedBack bool
	// editor writes the nftables sets. Its writes do not wake the watcher.
	editor       *nft.Conn
	editorPortID uint32
}

// Set replaces one pod's addresses. With none, it forgets the pod. It waits for no lock of another
// program's, and for no other goroutine's Apply.
func (h *Host) Set(ctx context.Context, pod string, addrs []netip.Addr) error {
	inUse, err := h.edit(pod, addrs)
	if err == nil {
		return nil
	}
	if inUse != rules.Nftables {
		return fmt.Errorf("the node's probe rule: %w", err)
	}
	// The sets have gone with the table. An Apply that is under way restores them, or wakes the next.
	if !h.ruleMu.TryLock() {
		return nil
	}
	defer h.ruleMu.Unlock()
	_, err = h.apply(ctx, inUse)
	return err
}

func (h *Host) edit(pod string, addrs []netip.Addr) (inUse rules.Backend, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	add, remove := h.claim(pod, addrs)
	if h.inUse == "" || len(add)+len(remove) == 0 && (!h.behind || len(addrs) == 0) {
		return h.inUse, nil
	}
	err = h.NS.Do(func() (err error) {
		for _, f := range h.families {
			err = errors.Join(err, h.store().EditMembers(f, ofFamily(f, add), ofFamily(f, remove)))
		}
		if err != nil || h.behind {
			_, err = h.syncMembers()
		}
		if err == nil {
			_, err = h.syncBranches()
		}
		return err
	})
	h.behind = err != nil
	return h.inUse, err
}

// claim notes a pod's addresses, and returns those that have gained their first pod or lost their last.
func (h *Host) claim(pod string, addrs []netip.Addr) (add, remove []netip.Addr) {
	if h.byPod == nil {
		h.byPod, h.claims = map[string][]netip.Addr{}, map[netip.Addr]int{}
	}
	for _, addr := range addrs {
		h.claims[addr]++
		if h.claims[addr] == 1 {
			add = append(add, addr)
		}
	}
	for _, addr := range h.byPod[pod] {
		h.claims[addr]--
		if h.claims[addr] == 0 {
			remove = append(remove, addr)
			delete(h.claims, addr)
		}
	}
	h.byPod[pod] = slices.Clone(addrs)
	if len(addrs) == 0 {
		delete(h.byPod, pod)
	}
	return add, remove
}

func (h *Host) members() []netip.Addr { return slices.Collect(maps.Keys(h.claims)) }

func (h *Host) store() memberStore {
	if h.inUse == rules.Nftables {
		return h.editor
	}
	return ipsets{}
}

// syncMembers makes the sets hold exactly the claims. It makes ipsets that are missing.
func (h *Host) syncMembers() (changed bool, err error) {
	for _, f := range h.families {
		have, err := h.store().Members(f)
		if errors.Is(err, fs.ErrNotExist) && h.inUse != rules.Nftables {
			changed, err = true, createIpset(f)
		}
		if err != nil {
			return changed, err
		}
		add, remove := difference(have, ofFamily(f, h.members()))
		changed = changed || len(add)+len(remove) > 0
		if err := h.store().EditMembers(f, add, remove); err != nil {
			return changed, err
		}
	}
	return changed, nil
}

func (h *Host) syncBranches() (changed bool, err error) {
	if !h.BranchENI || !usesBranchENIs() {
		return false, nil
	}
	return syncBranchRules(h.members())
}

// Empty reports that no pod has an address.
func (h *Host) Empty() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.claims) == 0
}

// Watched reports whether OnChange is called for every change. The kernel reports none for ipsets.
func (h *Host) Watched() bool { return h.watched.Load() }

// Apply makes the rule cover exactly the addresses given to Set, and returns what it had to put right.
func (h *Host) Apply(ctx context.Context) (rules.Drift, error) {
	h.ruleMu.Lock()
	defer h.ruleMu.Unlock()
	return h.apply(ctx, h.Backend)
}

// HandBack moves the rule, with no gap, to those flavours of iptables, where it has the form that Istio knows.
func (h *Host) HandBack(ctx context.Context, flavours rules.Flavours) error {
	h.ruleMu.Lock()
	defer h.ruleMu.Unlock()
	h.Backend, h.crossIPv6 = flavours.IPv4, flavours.IPv6 != flavours.IPv4
	h.mu.Lock()
	h.handedBack = true
	h.mu.Unlock()
	h.syncer.Invalidate()
	_, err := h.apply(ctx, h.Backend)
	return err
}

// Remove takes out the rule, its sets and its routes.
func (h *Host) Remove(ctx context.Context) error {
	h.ruleMu.Lock()
	defer h.ruleMu.Unlock()
	h.mu.Lock()
	h.inUse = ""
	h.mu.Unlock()
	h.watch.Disarm()
	return h.NS.Do(func() error { return h.remove(ctx) })
}

// Close closes the Host's sockets. The rules stay.
func (h *Host) Close() {
	h.ruleMu.Lock()
	defer h.ruleMu.Unlock()
	h.watch.Close()
	h.syncer.Close()
	h.ruleFeed.Close()
	h.ruleFeed = nil
	h.watched.Store(false)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.editor != nil {
		h.editor.Close()
	}
	h.inUse, h.editor, h.editorPortID = "", nil, 0
}

// wantedStack must be called in the host's namespace.
func (h *Host) wantedStack() rules.Stack {
	if h.IPv6 && hasIPv6() {
		return rules.DualStack
	}
	return rules.IPv4Only
}

// hasIPv6 reads no more than a byte, since under IPVS a node has thousands of addresses.
func hasIPv6() bool {
	addresses, err := os.Open("/proc/thread-self/net/if_inet6")
	if err != nil {
		return false
	}
	defer func() { _ = addresses.Close() }()
	n, _ := addresses.Read(make([]byte, 1))
	return n > 0
}
