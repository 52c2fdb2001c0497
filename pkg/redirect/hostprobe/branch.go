package hostprobe

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/routing"
)

// On EKS, a pod with security groups in strict mode sits behind a branch interface, and the node
// reaches it through the VPC, where the probe address is lost. Two routing rules keep probes local.

const (
	branchPriority = 512
	// branchProtocol marks those rules as ours. AWS removes its own before we hear that a pod has
	// gone, and the mark lets us find ours afterwards, across restarts too.
	branchProtocol = 115
)

// usesBranchENIs reads the setting that AWS makes for such pods, which it may do at any time.
func usesBranchENIs() bool {
	setting, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_early_demux")
	return strings.TrimSpace(string(setting)) == "0"
}

// A branchRule is a routing rule that matches either a destination or an incoming interface.
type branchRule struct {
	family          int
	to              netip.Addr
	from            string
	table, priority int
}

func branchRuleOf(r netlink.Rule) branchRule {
	b := branchRule{family: r.Family, from: r.IifName, table: r.Table, priority: r.Priority}
	if r.Dst != nil {
		b.to = routing.AddrOf(r.Dst.IP)
	}
	return b
}

func (b branchRule) netlink(protocol uint8) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.IifName, r.Table, r.Priority, r.Protocol = b.family, b.from, b.table, b.priority, protocol
	if b.to.IsValid() {
		r.Dst = routing.IPNet(netip.PrefixFrom(b.to, b.to.BitLen()))
	}
	return r
}

// branches is the host's routing rules, and those of ours that some pods need.
type branches struct {
	handle netlinksafe.Handle
	have   []netlink.Rule
	wanted map[branchRule]bool
}

// withBranches reads the routing of the calling thread's namespace.
func withBranches(pods []netip.Addr, use func(branches) error) error {
	handle, err := routing.Dial()
	if err != nil {
		return err
	}
	defer handle.Close()
	b := branches{handle: handle, wanted: map[branchRule]bool{}}
	b.have, err = handle.RuleList(netlink.FAMILY_ALL)
	if err == nil {
		err = b.findWanted(pods)
	}
	if err == nil {
		err = use(b)
	}
	if err != nil {
		return fmt.Errorf("probe routes for branch interfaces: %w", err)
	}
	return nil
}

// findWanted looks for AWS's layout: a rule "iif V lookup T", and in T a host route to a pod by V.
func (b branches) findWanted(pods []netip.Addr) error {
	byInterface := slices.DeleteFunc(slices.Clone(b.have), func(r netlink.Rule) bool {
		return r.IifName == "" || r.Table == unix.RT_TABLE_MAIN || r.Table == unix.RT_TABLE_LOCAL
	})
	if len(byInterface) == 0 || len(pods) == 0 {
		return nil
	}
	routes, err := b.handle.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return err
	}
	for _, r := range byInterface {
		for _, route := range routes {
			if route.Table != r.Table || route.Family != r.Family || route.Dst == nil {
				continue
			}
			pod := routing.AddrOf(route.Dst.IP)
			bits, _ := route.Dst.Mask.Size()
			if bits != pod.BitLen() || !slices.Contains(pods, pod) {
				continue
			}
			link, err := b.handle.LinkByIndex(route.LinkIndex)
			if err == nil && link.Attrs().Name == r.IifName {
				b.wanted[branchRule{r.Family, pod, "", r.Table, branchPriority}] = true
				b.wanted[branchRule{r.Family, netip.Addr{}, r.IifName, unix.RT_TABLE_LOCAL, max(r.Priority-1, 0)}] = true
			}
		}
	}
	return nil
}

// BehindBranchENI returns those of the addresses that AWS routes in strict mode.
func (h *Host) BehindBranchENI(addrs []netip.Addr) (found []netip.Addr, err error) {
	err = h.NS.Do(func() error {
		return withBranches(addrs, func(b branches) error {
			for rule := range b.wanted {
				if rule.to.IsValid() {
					found = append(found, rule.to)
				}
			}
			return nil
		})
	})
	return found, err
}

// syncBranchRules gives exactly these pods their rules.
func syncBranchRules(pods []netip.Addr) (changed bool, err error) {
	err = withBranches(pods, func(b branches) error {
		present := map[branchRule]bool{}
		var removals []*netlink.Rule
		for _, r := range b.have {
			rule, ours := branchRuleOf(r), r.Protocol == branchProtocol
			switch {
			case ours && b.wanted[rule]:
				present[rule] = true
			case ours || b.wanted[rule]:
				// An unmarked twin is Istio's. It stands first, so it is the one that a deletion finds.
				removals = append(removals, rule.netlink(r.Protocol))
			}
		}
		changed = len(present) < len(b.wanted) || len(removals) > 0
		for rule := range b.wanted {
			if present[rule] {
				continue
			}
			if err := b.handle.RuleAdd(rule.netlink(branchProtocol)); err != nil {
				return err
			}
		}
		var failures error
		for _, r := range removals {
			failures = errors.Join(failures, b.handle.RuleDel(r))
		}
		return failures
	})
	return changed, err
}

// pruneBranchRules removes our rules that these pods do not need.
func pruneBranchRules(pods []netip.Addr) error {
	return withBranches(pods, func(b branches) (err error) {
		for _, r := range b.have {
			if rule := branchRuleOf(r); r.Protocol == branchProtocol && !b.wanted[rule] {
				err = errors.Join(err, b.handle.RuleDel(rule.netlink(branchProtocol)))
			}
		}
		return err
	})
}
