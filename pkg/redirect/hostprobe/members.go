package hostprobe

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// A memberStore holds the addresses that the rule covers, in a set for each family. The calling
// thread must be in the host's namespace. A set that is missing gives fs.ErrNotExist.
type memberStore interface {
	Members(f rules.Family) ([]netip.Addr, error)
	// EditMembers does not mind an address that is there already, or gone already.
	EditMembers(f rules.Family, add, remove []netip.Addr) error
}

// ipsets is the memberStore of iptables. It needs no program and no lock.
type ipsets struct{}

func (ipsets) Members(f rules.Family) (members []netip.Addr, err error) {
	set, err := netlink.IpsetList(rules.IpsetName(f))
	if err != nil {
		return nil, fmt.Errorf("ipset %s: %w", rules.IpsetName(f), err)
	}
	for _, entry := range set.Entries {
		members = append(members, routing.AddrOf(entry.IP))
	}
	return members, nil
}

func (ipsets) EditMembers(f rules.Family, add, remove []netip.Addr) (err error) {
	name := rules.IpsetName(f)
	for _, addr := range add {
		err = errors.Join(err, netlink.IpsetAdd(name, &netlink.IPSetEntry{IP: addr.AsSlice(), Replace: true}))
	}
	for _, addr := range remove {
		err = errors.Join(err, netlink.IpsetDel(name, &netlink.IPSetEntry{IP: addr.AsSlice(), Replace: true}))
	}
	if err != nil {
		return fmt.Errorf("ipset %s: %w", name, err)
	}
	return nil
}

func createIpset(f rules.Family) error {
	// Istio expects to be able to add comments, should it come back.
	options := netlink.IpsetCreateOptions{Family: uint8(f), Comments: true, Replace: true}
	if err := netlink.IpsetCreate(rules.IpsetName(f), "hash:ip", options); err != nil {
		return fmt.Errorf("ipset %s: %w", rules.IpsetName(f), err)
	}
	return nil
}

// destroyIpsets reports whether the sets are gone.
func destroyIpsets() bool {
	gone := true
	for _, f := range rules.DualStack.Families() {
		err := netlink.IpsetDestroy(rules.IpsetName(f))
		gone = gone && (err == nil || isAbsent(err))
	}
	return gone
}

// isAbsent is true of a missing set, and of a kernel without that kind of set.
func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT)
}

func ofFamily(f rules.Family, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return rules.FamilyOf(a) != f })
}

// difference returns what to add to have, and what to remove from it, to get want.
func difference(have, want []netip.Addr) (add, remove []netip.Addr) {
	extra := map[netip.Addr]bool{}
	for _, addr := range have {
		extra[addr] = true
	}
	for _, addr := range want {
		if !extra[addr] {
			add = append(add, addr)
		}
		delete(extra, addr)
	}
	for addr := range extra {
		remove = append(remove, addr)
	}
	return add, remove
}

// eachSet calls visit with each set that exists, in any back end.
func eachSet(host *netns.NS, visit func(store memberStore, f rules.Family, members []netip.Addr) error) error {
	return host.Do(func() (failures error) {
		conn := nft.NewConn()
		defer conn.Close()
		for _, store := range []memberStore{conn, ipsets{}} {
			for _, f := range rules.DualStack.Families() {
				members, err := store.Members(f)
				if err == nil {
					err = visit(store, f, members)
				}
				if !isAbsent(err) {
					failures = errors.Join(failures, err)
				}
			}
		}
		return failures
	})
}

// Members returns what the sets hold now, in any back end.
func Members(_ context.Context, host *netns.NS) (all []netip.Addr, err error) {
	err = eachSet(host, func(_ memberStore, _ rules.Family, members []netip.Addr) error {
		all = append(all, members...)
		return nil
	})
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all), err
}

// Forget drops addresses from the sets, in any back end, and their routes for branch interfaces. It
// runs no program. It is for when no agent is left to do so.
func Forget(_ context.Context, host *netns.NS, addrs []netip.Addr) error {
	var rest []netip.Addr
	err := eachSet(host, func(store memberStore, f rules.Family, members []netip.Addr) error {
		var gone []netip.Addr
		for _, addr := range members {
			if slices.Contains(addrs, addr) {
				gone = append(gone, addr)
			} else {
				rest = append(rest, addr)
			}
		}
		return store.EditMembers(f, nil, gone)
	})
	if err != nil {
		return err
	}
	return host.Do(func() error { return pruneBranchRules(rest) })
}

// InKernel returns the addresses that the rule covers now, in any back end, whoever put them there.
func (h *Host) InKernel(ctx context.Context) ([]netip.Addr, error) {
	all, err := Members(ctx, h.NS)
	if err != nil {
		return nil, err
	}
	err = h.NS.Do(func() error {
		conn := nft.NewConn()
		defer conn.Close()
		for _, f := range rules.DualStack.Families() {
			members, err := conn.IstioMembers(f)
			if err != nil && !isAbsent(err) {
				return err
			}
			all = append(all, members...)
		}
		return nil
	})
	return all, err
}
