package routing

// The node's probes come from an address that only a default route leads back to. If that route is a tunnel's
// or a second network's, the answers are lost. Such a pod gets a routing rule for that one address, and a
// table whose one route leads to the node.

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
)

const (
	// The probe route goes into the first free table from here.
	firstProbeTable = firstTable + tableCount
	// probeProtocol marks the probe route and its rule as ours.
	probeProtocol = 115
)

func isProbeTable(id int) bool { return id >= firstProbeTable && id < firstProbeTable+tableCount }

// A hop is where a route leads. Without a gateway, the destination is on the link.
type hop struct {
	link    int
	gateway netip.Addr
}

// hopsOf returns at least one hop.
func hopsOf(route netlink.Route) (hops []hop) {
	paths := route.MultiPath
	if len(paths) == 0 {
		paths = []*netlink.NexthopInfo{{LinkIndex: route.LinkIndex, Gw: route.Gw, Via: route.Via}}
	}
	for _, path := range paths {
		gateway := path.Gw
		if other, ok := path.Via.(*netlink.Via); ok {
			gateway = other.Addr
		}
		hops = append(hops, hop{path.LinkIndex, AddrOf(gateway)})
	}
	return hops
}

type probeRoute struct {
	to    netip.Addr
	table int
	hop
}

func (p probeRoute) netlink() *netlink.Route {
	route := &netlink.Route{Table: p.table, Protocol: probeProtocol, Dst: hostNet(p.to), LinkIndex: p.link}
	switch {
	case !p.gateway.IsValid():
		route.Scope = netlink.SCOPE_LINK
	case p.gateway.Is4() == p.to.Is4():
		// The pod may have removed its route to the gateway too.
		route.Gw, route.Flags = p.gateway.AsSlice(), unix.RTNH_F_ONLINK
	default:
		route.Via = &netlink.Via{AddrFamily: int(rules.FamilyOf(p.gateway)), Addr: p.gateway.AsSlice()}
	}
	return route
}

type probeRule struct {
	to              netip.Addr
	table, priority int
}

func (p probeRule) netlink() *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family, rule.Priority, rule.Table = int(rules.FamilyOf(p.to)), p.priority, p.table
	rule.Dst, rule.Protocol = hostNet(p.to), probeProtocol
	return rule
}

// A probeState is what one family's routing holds for the probe address.
type probeState struct {
	// routes and rules are ours.
	routes []probeRoute
	rules  []probeRule
	// hops has, for each link, the pod's most specific route that covers the address, and bits its length.
	hops map[int]hop
	bits map[int]int
	// podTables holds the tables of our range in which the pod has routes.
	podTables map[int]bool
	// mayRefuse says that a rule of the pod's looks in no table, as a VPN's kill switch does.
	mayRefuse bool
}

func newProbeState() *probeState {
	return &probeState{hops: map[int]hop{}, bits: map[int]int{}, podTables: map[int]bool{}}
}

// noteRule reports whether the rule is ours.
func (s *probeState) noteRule(r netlink.Rule) bool {
	isOurs := r.Protocol == probeProtocol && isProbeTable(r.Table) && r.Dst != nil
	if isOurs {
		s.rules = append(s.rules, probeRule{AddrOf(r.Dst.IP), r.Table, r.Priority})
	}
	s.mayRefuse = s.mayRefuse || r.Table == 0 && ruleOf(r).mayTake(0)
	return isOurs
}

func (s *probeState) noteRoute(route netlink.Route, probe netip.Addr) {
	if route.Dst == nil {
		return
	}
	if isProbeTable(route.Table) {
		if route.Protocol == probeProtocol {
			s.routes = append(s.routes, probeRoute{AddrOf(route.Dst.IP), route.Table, hopsOf(route)[0]})
			return
		}
		s.podTables[route.Table] = true
	}
	if route.Type == unix.RTN_LOCAL || !probe.IsValid() || !route.Dst.Contains(probe.AsSlice()) {
		return
	}
	bits, _ := route.Dst.Mask.Size()
	for _, next := range hopsOf(route) {
		if _, known := s.hops[next.link]; !known || bits > s.bits[next.link] {
			s.hops[next.link], s.bits[next.link] = next, bits
		}
	}
}

// leadsOnlyBy reports that the pod has a route to the probe address, none by another link, and no rule against it.
func (s *probeState) leadsOnlyBy(link int) bool {
	_, found := s.hops[link]
	return found && len(s.hops) == 1 && !s.mayRefuse
}

// probeChanges is what to do in one family.
type probeChanges struct {
	addRoutes, removeRoutes []probeRoute
	addRules, removeRules   []probeRule
}

func (c probeChanges) empty() bool {
	return len(c.addRoutes)+len(c.removeRoutes)+len(c.addRules)+len(c.removeRules) == 0
}

// probeChanges returns the changes that give the family the probe route that it needs, if any.
func (r *Router) probeChanges(s *state, own *probeState, probe netip.Addr, n Network, host *netns.NS) probeChanges {
	c := probeChanges{removeRoutes: own.routes, removeRules: own.rules}
	next, needed := r.hopToNode(own, probe, n, host)
	if !needed {
		return c
	}
	for id := firstProbeTable; isProbeTable(id); id++ {
		if own.podTables[id] || s.podUses(id) {
			continue
		}
		route, rule := probeRoute{probe, id, next}, probeRule{probe, id, s.priorityFor(rules.Policy{})}
		if !slices.Contains(own.routes, route) {
			c.addRoutes = []probeRoute{route}
		}
		if !slices.Contains(own.rules, rule) {
			c.addRules = []probeRule{rule}
		}
		// Adding the route replaces one to the same address in that table.
		isReplaced := func(old probeRoute) bool { return old.to == probe && old.table == id }
		c.removeRoutes = slices.DeleteFunc(slices.Clone(own.routes), isReplaced)
		c.removeRules = slices.DeleteFunc(slices.Clone(own.rules), func(old probeRule) bool { return old == rule })
		break
	}
	return c
}

// hopToNode returns the way to the node, unless the pod's own routes take the probe address there.
func (r *Router) hopToNode(s *probeState, probe netip.Addr, n Network, host *netns.NS) (next hop, needed bool) {
	if !probe.IsValid() || len(n.links) == 0 {
		return hop{}, false
	}
	// A pod with one network, as nearly every pod is, costs no request to the kernel.
	link := n.links[0]
	if slices.ContainsFunc(n.links, func(other int) bool { return other != link }) {
		if primary, err := r.handle.LinkByName(rules.PrimaryInterface); err == nil {
			link = primary.Attrs().Index
		}
	}
	own := n.addrOn(link, rules.FamilyOf(probe))
	if !own.IsValid() || s.leadsOnlyBy(link) {
		return hop{}, false
	}
	if next, found := s.hops[link]; found {
		return next, true
	}

	// The pod has lost its first default route. Answers go the way that they would go outside the mesh.
	node := sourceOn(host, own)
	if !node.IsValid() {
		// What was found earlier is better than nothing.
		if len(s.routes) > 0 && s.routes[0].link == link {
			return s.routes[0].hop, true
		}
		return hop{}, false
	}
	routes, err := r.handle.RouteGetWithOptions(node.AsSlice(), &netlink.RouteGetOptions{OifIndex: link})
	if err == nil && len(routes) > 0 {
		if next := hopsOf(routes[0])[0]; next.link == link && next.gateway.IsValid() {
			return next, true
		}
	}
	return hop{link, node}, true
}

// sourceOn returns the address from which the host reaches a pod, or the zero value.
func sourceOn(host *netns.NS, pod netip.Addr) (source netip.Addr) {
	if host == nil {
		return source
	}
	var onHost Router
	defer onHost.Close()
	if host.Do(onHost.dial) != nil {
		return source
	}
	if routes, err := onHost.handle.RouteGet(pod.AsSlice()); err == nil && len(routes) > 0 {
		source = AddrOf(routes[0].Src)
	}
	return source
}

func (r *Router) addProbeRoute(c probeChanges) (err error) {
	for _, route := range c.addRoutes {
		// The kernel refuses it while the link is down. That must not fail the pod's capture, and the
		// link's next change brings another attempt.
		if r.handle.RouteReplace(route.netlink()) == nil {
			r.Writes++
		}
	}
	for _, rule := range c.addRules {
		err = errors.Join(err, r.count(r.handle.RuleAdd(rule.netlink())))
	}
	return err
}

func (r *Router) removeProbeRoute(c probeChanges) (err error) {
	for _, rule := range c.removeRules {
		err = errors.Join(err, r.count(r.handle.RuleDel(rule.netlink())))
	}
	for _, route := range c.removeRoutes {
		anyHop := &netlink.Route{
			Table: route.table, Protocol: probeProtocol, Dst: hostNet(route.to), Scope: netlink.SCOPE_NOWHERE,
		}
		err = errors.Join(err, r.count(r.handle.RouteDel(anyHop)))
	}
	return err
}
