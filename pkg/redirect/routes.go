package redirect

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const loIndex = 1

var lo = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loIndex, Name: "lo"}}

// A network is what a namespace's addresses tell us.
type network struct {
	addrs  []netip.Addr // routable, and not on lo
	ipv6   bool         // any IPv6 address at all
	loIPv6 bool         // ::1, without which lo takes no IPv6 route
	alias  bool         // ::6
}

// networkOf describes a usual pod with these addresses, which has ::1 and a link-local address too.
func networkOf(addrs []netip.Addr) network { return network{addrs: addrs, ipv6: true} }

func (k *kernel) network() (n network, err error) {
	list, err := consistent(func() ([]netlink.Addr, error) { return k.route.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return n, fmt.Errorf("listing addresses: %w", err)
	}
	for _, a := range list {
		addr := addrOf(a.IP)
		n.ipv6 = n.ipv6 || addr.Is6()
		n.loIPv6 = n.loIPv6 || addr == netip.IPv6Loopback()
		n.alias = n.alias || addr == aliasIPv6
		if a.LinkIndex != loIndex && addr.IsGlobalUnicast() {
			n.addrs = append(n.addrs, addr)
		}
	}
	return n, nil
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func ipNet(addr netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(bits, addr.BitLen())}
}

// A policy sends marked packets to a routing table that delivers everything locally.
type policy struct {
	mark, mask      uint32
	table, priority int
}

// These are Istio's numbers, so its routing is adopted as it stands.
var (
	ambientPolicy = &policy{replyMark, ambientMask, 100, 32764}
	tproxyPolicy  = &policy{tproxyMark, allBits, 133, -1}
)

func (f family) af() int { return pick(f, unix.AF_INET, unix.AF_INET6) }

func (p *policy) rule(f family) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Mark, r.Mask, r.Table, r.Priority = f.af(), p.mark, &p.mask, p.table, p.priority
	return r
}

func (p *policy) route(f family) *netlink.Route {
	return &netlink.Route{Table: p.table, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, LinkIndex: loIndex,
		Dst: ipNet(pick(f, netip.IPv4Unspecified(), netip.IPv6Unspecified()), 0)}
}

func (p *policy) in(rules []netlink.Rule, f family) bool {
	return slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Family == f.af() && r.Mark == p.mark && r.Table == p.table })
}

func (k *kernel) policyRules() ([]netlink.Rule, error) {
	rules, err := consistent(func() ([]netlink.Rule, error) { return k.route.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("listing routing rules: %w", err)
	}
	return rules, nil
}

func (k *kernel) routes(af int, like *netlink.Route, by uint64) ([]netlink.Route, error) {
	routes, err := consistent(func() ([]netlink.Route, error) { return k.route.RouteListFiltered(af, like, by) })
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	return routes, nil
}

// missingRouting returns a step for each address, route and routing rule that is wanted and absent.
func (k *kernel) missingRouting(p *policy, alias, v6 bool, n network) (steps []func() error, err error) {
	if alias && n.loIPv6 && !n.alias {
		steps = append(steps, func() error {
			return k.route.AddrReplace(lo, &netlink.Addr{IPNet: ipNet(aliasIPv6, 128), Flags: unix.IFA_F_NODAD})
		})
	}
	if p == nil {
		return steps, nil
	}
	rules, err := k.policyRules()
	if err != nil {
		return nil, err
	}
	for _, f := range familiesWith(v6 && n.loIPv6) {
		var routes []netlink.Route
		if p.in(rules, f) {
			if routes, err = k.routes(f.af(), p.route(f), netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE); err != nil {
				return nil, err
			}
		} else {
			steps = append(steps, func() error { return k.route.RuleAdd(p.rule(f)) })
		}
		if len(routes) == 0 {
			steps = append(steps, func() error { return k.route.RouteReplace(p.route(f)) })
		}
	}
	return steps, nil
}

// pruneRouting removes the routing of the modes that rs does not use.
func (k *kernel) pruneRouting(rs *ruleset, n network) error {
	rules, err := k.policyRules()
	for _, p := range []*policy{ambientPolicy, tproxyPolicy} {
		for _, f := range familiesWith(true) {
			if p.in(rules, f) && (p != rs.policy || !rs.has(f)) {
				if failure := k.route.RouteDel(p.route(f)); !errors.Is(failure, unix.ESRCH) {
					err = errors.Join(err, failure)
				}
				err = errors.Join(err, k.route.RuleDel(p.rule(f)))
			}
		}
	}
	if n.alias && !rs.alias {
		err = errors.Join(err, k.route.AddrDel(lo, &netlink.Addr{IPNet: ipNet(aliasIPv6, 128)}))
	}
	if err != nil {
		return fmt.Errorf("removing policy routes: %w", err)
	}
	return nil
}
