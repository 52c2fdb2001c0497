package redirect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// On EKS, a pod with security groups in strict mode sits behind a branch interface, and the node
// reaches it through the VPC, where the probe address is lost. Two routing rules keep probes local.

const (
	branchPriority = 512
	// branchProtocol marks those rules as ours. AWS removes its own before we hear that a pod has
	// gone, and the mark lets us find ours afterwards, across restarts too.
	branchProtocol = 115
)

// A branchRule is a routing rule that matches either a destination or an incoming interface.
type branchRule struct {
	family          int
	to              netip.Addr
	from            string
	table, priority int
}

func (b branchRule) netlink(protocol uint8) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.IifName, r.Table, r.Priority, r.Protocol = b.family, b.from, b.table, b.priority, protocol
	if b.to.IsValid() {
		r.Dst = ipNet(b.to, b.to.BitLen())
	}
	return r
}

// BehindBranchENI returns those of the addresses that AWS routes in strict mode.
func (h *Host) BehindBranchENI(addrs []netip.Addr) (found []netip.Addr, err error) {
	err = inside(h.NS, func(k *kernel) error {
		rules, err := k.policyRules()
		if err != nil {
			return err
		}
		wanted, err := k.branchRules(rules, addrs)
		for b := range wanted {
			if b.to.IsValid() {
				found = append(found, b.to)
			}
		}
		return err
	})
	return found, err
}

// branchRules looks for AWS's layout: a rule "iif V lookup T", and in T a host route to a pod by V.
func (k *kernel) branchRules(rules []netlink.Rule, pods []netip.Addr) (map[branchRule]bool, error) {
	wanted := map[branchRule]bool{}
	rules = slices.DeleteFunc(slices.Clone(rules), func(r netlink.Rule) bool {
		return r.IifName == "" || r.Table == unix.RT_TABLE_MAIN || r.Table == unix.RT_TABLE_LOCAL
	})
	if len(rules) == 0 {
		return wanted, nil
	}
	routes, err := k.routes(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return nil, err
	}
	for _, r := range rules {
		for _, route := range routes {
			if route.Table != r.Table || route.Family != r.Family || route.Dst == nil {
				continue
			}
			pod := addrOf(route.Dst.IP)
			if ones, _ := route.Dst.Mask.Size(); ones != pod.BitLen() || !slices.Contains(pods, pod) {
				continue
			}
			if link, err := k.route.LinkByIndex(route.LinkIndex); err == nil && link.Attrs().Name == r.IifName {
				wanted[branchRule{r.Family, pod, "", r.Table, branchPriority}] = true
				wanted[branchRule{r.Family, netip.Addr{}, r.IifName, unix.RT_TABLE_LOCAL, max(r.Priority-1, 0)}] = true
			}
		}
	}
	return wanted, nil
}

func (h *Host) syncBranchRoutes(k *kernel, pods []netip.Addr) (changed bool, err error) {
	if !h.BranchENI {
		return false, nil
	}
	rules, err := k.policyRules()
	if err != nil {
		return false, err
	}
	wanted, err := k.branchRules(rules, pods)
	if err != nil {
		return false, err
	}
	present := map[branchRule]bool{}
	var removals []func() error
	for _, r := range rules {
		b := branchRule{family: r.Family, from: r.IifName, table: r.Table, priority: r.Priority}
		if r.Dst != nil {
			b.to = addrOf(r.Dst.IP)
		}
		switch ours := r.Protocol == branchProtocol; {
		case ours && wanted[b]:
			present[b] = true
		case ours || wanted[b]:
			// An unmarked twin is Istio's. It stands first, so it is the one that a deletion finds.
			removals = append(removals, func() error { return k.route.RuleDel(b.netlink(r.Protocol)) })
		}
	}
	for b := range wanted {
		if !present[b] {
			changed, err = true, errors.Join(err, k.route.RuleAdd(b.netlink(branchProtocol)))
		}
	}
	if err == nil {
		err = run(removals)
	}
	if err != nil {
		return false, fmt.Errorf("probe routes for branch interfaces: %w", err)
	}
	return changed || len(removals) > 0, nil
}
