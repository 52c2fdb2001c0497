package redirect

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/netns"
)

// Host keeps the node's rule that gives its own connections to ambient pods the probe address as
// their source, which the pods let in uncaptured.
type Host struct {
	NS      *netns.NS
	Backend Backend
	Probe   ProbeSource
	IPv6    bool
	// LockFile is the node's xtables.lock, which kube-proxy takes too.
	LockFile string
	// BranchENI turns on the probe routes for EKS pods with security groups.
	BranchENI bool

	mu    sync.Mutex
	byPod map[string][]netip.Addr
	// claims counts the pods that hold each address. A new pod can have it before the old one is forgotten.
	claims map[netip.Addr]int
	// live is set by the first Apply. Until then the list is incomplete, and Set only collects it.
	live bool
	// behind says that a write failed, so the kernel may lack what Set was told.
	behind bool
	proof  *hostProof
	kernel kernel
}

type hostProof struct {
	stamp    stamp
	families int
	members  []netip.Addr
}

func (h *Host) rules(families []family, members []netip.Addr) *ruleset {
	rs := &ruleset{host: true, members: members}
	for _, f := range families {
		chain{rs, natPost, f}.add("health probes of ambient pods", action{verb: sourceNAT, addr: probeOf(h.Probe, f)}, tcp, fromLocalSocket, toEnrolledPod)
	}
	return rs
}

func (h *Host) members() []netip.Addr {
	return slices.SortedFunc(maps.Keys(h.claims), netip.Addr.Compare)
}

// Set replaces one pod's addresses. With none, it forgets the pod.
func (h *Host) Set(ctx context.Context, pod string, addrs []netip.Addr) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byPod == nil {
		h.byPod, h.claims = map[string][]netip.Addr{}, map[netip.Addr]int{}
	}
	var add, remove []netip.Addr
	for _, addr := range addrs {
		if h.claims[addr]++; h.claims[addr] == 1 {
			add = append(add, addr)
		}
	}
	for _, addr := range h.byPod[pod] {
		if h.claims[addr]--; h.claims[addr] == 0 {
			remove = append(remove, addr)
			delete(h.claims, addr)
		}
	}
	if h.byPod[pod] = addrs; len(addrs) == 0 {
		delete(h.byPod, pod)
	}
	if !h.live || len(addrs)+len(remove) == 0 || !h.behind && h.update(add, remove) == nil {
		return nil
	}
	_, err := h.apply(ctx)
	return err
}

// Empty reports that no pod has an address.
func (h *Host) Empty() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.claims) == 0
}

// Apply makes the rule cover exactly the addresses given to Set, and returns what it had to put right.
func (h *Host) Apply(ctx context.Context) (Drift, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.apply(ctx)
}

func (h *Host) apply(ctx context.Context) (drift Drift, err error) {
	err = h.kernel.do(h.NS, func() error {
		// Under IPVS a node has thousands of addresses, and they change too often to list over netlink.
		ipv6Addresses, _ := os.ReadFile("/proc/thread-self/net/if_inet6")
		drift, err = h.converge(ctx, familiesWith(h.IPv6 && len(ipv6Addresses) > 0), h.members())
		return err
	})
	if h.live, h.behind = true, err != nil; err != nil {
		return drift, fmt.Errorf("the node's probe rule: %w", err)
	}
	return drift, nil
}

// Remove takes out the rule, its sets and its routes.
func (h *Host) Remove(ctx context.Context) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.live = false
	return h.kernel.do(h.NS, func() error {
		_, err := h.converge(ctx, nil, nil)
		return err
	})
}

func (h *Host) converge(ctx context.Context, families []family, members []netip.Addr) (drift Drift, err error) {
	k := &h.kernel
	k.host, k.lockFile = true, h.LockFile
	usesIpsets := h.Backend != Nftables && len(families) > 0
	if usesIpsets {
		for _, f := range families {
			if changed, err := syncIpset(f, members); err != nil {
				return "", fmt.Errorf("ipset %s: %w", ipsetName(f), err)
			} else if changed {
				drift = Changed
			}
		}
	}
	if changed, err := h.syncBranchRoutes(k, members); err != nil {
		return "", err
	} else if changed {
		drift = Routes
	}
	now := &hostProof{families: len(families), members: choose(usesIpsets, nil, members)}
	if now.stamp, err = k.readStamp(h.Backend); err != nil {
		return "", err
	}
	if old := h.proof; old != nil && old.stamp == now.stamp && old.families == now.families && slices.Equal(old.members, now.members) {
		return drift, nil
	}
	rulesDrift, steps, err := k.diff(ctx, h.Backend, h.rules(families, members))
	if err = errors.Join(err, run(steps)); err != nil {
		return rulesDrift, err
	}
	// The kernel frees a deleted rule's hold on an ipset a moment later; then the next round gets it.
	if gone := usesIpsets || destroyIpsets(); gone && rulesDrift == InPlace {
		h.proof = now
	}
	return choose(rulesDrift == InPlace, drift, rulesDrift), nil
}

// update adds and removes addresses without reading the rules.
func (h *Host) update(add, remove []netip.Addr) error {
	if len(add)+len(remove) == 0 {
		return nil
	}
	return h.kernel.do(h.NS, func() (err error) {
		if h.Backend == Nftables {
			err = h.updateSets(add, remove)
		}
		for _, addr := range slices.Concat(add, remove) {
			if h.Backend != Nftables && (addr.Is4() || h.IPv6) {
				err = errors.Join(err, editIpset(addr, slices.Contains(add, addr)))
			}
		}
		if err == nil && h.BranchENI {
			_, err = h.syncBranchRoutes(&h.kernel, h.members())
		}
		return err
	})
}

// updateSets uses the socket that the last apply opened.
func (h *Host) updateSets(add, remove []netip.Addr) (err error) {
	nft, t := h.kernel.nft, &nftTable{Table: nftTableOf(true)}
	if nft == nil {
		return net.ErrClosed
	}
	for _, f := range familiesWith(h.IPv6) {
		if set := t.addSet(memberSet(f, add)); len(set.elements) > 0 {
			err = errors.Join(err, nft.SetAddElements(&set.Set, set.elements))
		}
		if set := t.addSet(memberSet(f, remove)); len(set.elements) > 0 {
			err = errors.Join(err, nft.SetDeleteElements(&set.Set, set.elements))
		}
	}
	return errors.Join(err, nft.commit())
}

// Close closes the Host's sockets. The rules stay.
func (h *Host) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.kernel.close()
}

func editIpset(addr netip.Addr, add bool) error {
	edit := choose(add, netlink.IpsetAdd, netlink.IpsetDel)
	return edit(ipsetName(familyOf(addr)), &netlink.IPSetEntry{IP: addr.AsSlice(), Replace: true})
}

func syncIpset(f family, members []netip.Addr) (changed bool, err error) {
	set, err := netlink.IpsetList(ipsetName(f))
	if errors.Is(err, fs.ErrNotExist) {
		// Istio expects to be able to add comments, should it come back.
		changed, set = true, &netlink.IPSetResult{}
		err = netlink.IpsetCreate(ipsetName(f), "hash:ip", netlink.IpsetCreateOptions{Family: uint8(f), Comments: true, Replace: true})
	}
	if err != nil {
		return false, err
	}
	extra := map[netip.Addr]bool{}
	for _, entry := range set.Entries {
		extra[addrOf(entry.IP)] = true
	}
	for _, addr := range members {
		if familyOf(addr) == f && !extra[addr] {
			changed, err = true, errors.Join(err, editIpset(addr, true))
		}
		delete(extra, addr)
	}
	for addr := range extra {
		changed, err = true, errors.Join(err, editIpset(addr, false))
	}
	return changed, err
}

// destroyIpsets reports whether the sets are gone. A kernel without ipset answers EINVAL.
func destroyIpsets() (gone bool) {
	gone = true
	for _, f := range familiesWith(true) {
		err := netlink.IpsetDestroy(ipsetName(f))
		gone = gone && (err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL))
	}
	return gone
}
