package routing

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
)

const socketTimeout = 5 * time.Second

// Dial opens a netlink handle, whose lists are read again if the kernel interrupts them.
func Dial() (netlinksafe.Handle, error) {
	handle, err := netlinksafe.NewHandle(unix.NETLINK_ROUTE)
	if err == nil {
		err = handle.SetSocketTimeout(socketTimeout)
	}
	if err != nil {
		handle.Close()
		return netlinksafe.Handle{}, fmt.Errorf("connecting to rtnetlink: %w", err)
	}
	return handle, nil
}

// A Router reads and writes the routing. It opens a socket when it needs one, and must be closed.
type Router struct {
	handle netlinksafe.Handle
	// Writes counts the changes made. Each brings at least one notification.
	Writes int
}

func (r *Router) dial() (err error) {
	if r.handle.Handle == nil {
		r.handle, err = Dial()
	}
	return err
}

// Close closes the socket.
func (r *Router) Close() { r.handle.Close() }

func lo() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loIndex, Name: "lo"}}
}

// RaiseLoopback sets lo up. It also waits for any change to the links that is under way.
func (r *Router) RaiseLoopback() error {
	if err := r.dial(); err != nil {
		return err
	}
	if err := r.handle.LinkSetUp(lo()); err != nil {
		return fmt.Errorf("setting lo up: %w", err)
	}
	return nil
}

func ruleOf(r netlink.Rule) rule {
	converted := rule{
		priority: r.Priority, mark: r.Mark, table: r.Table, skipTo: max(r.Goto, 0), from: r.IifName, invert: r.Invert,
		narrow: r.Src != nil || r.Dst != nil || r.OifName != "" || r.Tos != 0 || r.IPProto != 0 ||
			r.Sport != nil || r.Dport != nil || r.UIDRange != nil || r.SuppressPrefixlen >= 0,
	}
	if r.Mask != nil {
		converted.mask = *r.Mask
	}
	return converted
}

func (r rule) netlink(f rules.Family) *netlink.Rule {
	converted := netlink.NewRule()
	converted.Family, converted.Priority, converted.Table = int(f), r.priority, r.table
	converted.Mark, converted.Mask, converted.IifName = r.mark, &r.mask, r.from
	switch {
	case r.skipTo != 0:
		converted.Goto = r.skipTo
	case r.table == 0:
		converted.Type = unix.FR_ACT_NOP
	}
	return converted
}

func localRoute(f rules.Family, id int) *netlink.Route {
	return &netlink.Route{
		Table: id, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, LinkIndex: loIndex, Dst: IPNet(f.Everything()),
	}
}

func isLocalRoute(route netlink.Route) bool {
	if route.Type != unix.RTN_LOCAL || route.LinkIndex != loIndex || route.Dst == nil {
		return false
	}
	bits, _ := route.Dst.Mask.Size()
	return bits == 0
}

// eachRoute streams the routes of all tables, of which a pod can have any number. A change that
// interrupts the list brings a notification, which has it read again.
func (r *Router) eachRoute(visit func(netlink.Route) bool) error {
	err := r.handle.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE, visit)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("listing routes: %w", err)
	}
	return nil
}

// A reading is all that is read of one family.
type reading struct {
	state
	probe *probeState
}

func (r *Router) readRules() (map[rules.Family]*reading, error) {
	if err := r.dial(); err != nil {
		return nil, err
	}
	listed, err := r.handle.RuleList(netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("listing routing rules: %w", err)
	}
	states := map[rules.Family]*reading{}
	for _, f := range rules.DualStack.Families() {
		states[f] = &reading{state{tables: map[int]table{}}, newProbeState()}
	}
	for _, one := range listed {
		if s := states[rules.Family(one.Family)]; s != nil && !s.probe.noteRule(one) {
			s.rules = append(s.rules, ruleOf(one))
		}
	}
	return states, nil
}

func (r *Router) read(probe rules.ProbeSource) (map[rules.Family]*reading, error) {
	states, err := r.readRules()
	if err != nil {
		return nil, err
	}
	return states, r.eachRoute(func(route netlink.Route) bool {
		s := states[rules.Family(route.Family)]
		if s == nil {
			return true
		}
		s.probe.noteRoute(route, probe.Of(rules.Family(route.Family)))
		if mayUse(route.Table) {
			t, isOurs := s.tables[route.Table], isLocalRoute(route)
			s.tables[route.Table] = table{t.deliversLocally || isOurs, t.hasOthers || !isOurs}
		}
		return true
	})
}

// Want is the routing that a pod's rules need.
type Want struct {
	Policy rules.Policy
	Alias  bool
	Stack  rules.Stack
	Layout Layout
	// Probe, if set, holds the addresses that must lead back to the node, whose namespace is Host.
	Probe rules.ProbeSource
	Host  *netns.NS
	// LoWasDown says that lo has been down since the routing was last right. The kernel then drops the
	// IPv6 route and the alias by itself, so their absence is Outdated and no fault.
	LoWasDown bool
}

// A Diff lists the changes that lead to the wanted routing. Pass it to Add before the packet rules are
// written, and to Remove afterwards.
type Diff struct {
	// Drift is InPlace, Outdated or Routes.
	Drift rules.Drift

	families              map[rules.Family]changes
	probes                []probeChanges
	addAlias, removeAlias bool
}

// Search says whether Diff reads the routing when none is wanted, to find what another mode has left.
type Search uint8

// The kinds of search.
const (
	OnlyWanted Search = iota
	Leftovers
)

// Diff compares the routing with what is wanted.
func (r *Router) Diff(want Want, n Network, search Search) (d Diff, err error) {
	d.addAlias = want.Alias && n.LoIPv6 && !n.Alias
	d.removeAlias = !want.Alias && n.Alias
	if d.addAlias {
		d.Drift = rules.Routes
		if want.LoWasDown {
			d.Drift = rules.Outdated
		}
	}
	if want.Policy == (rules.Policy{}) && search == OnlyWanted {
		return d, nil
	}
	states, err := r.read(want.Probe)
	if err != nil {
		return d, err
	}
	d.families = map[rules.Family]changes{}
	for f, s := range states {
		if c := r.probeChanges(&s.state, s.probe, want.Probe.Of(f), n, want.Host); !c.empty() {
			// It follows the pod's own routes, and capture does not depend on it.
			d.probes, d.Drift = append(d.probes, c), cmp.Or(d.Drift, rules.Outdated)
		}
		policy := want.Policy
		if f == rules.IPv6 {
			if !n.LoIPv6 && policy != (rules.Policy{}) {
				// IPv6 is off. A rule that is there stays, for when it comes back.
				continue
			}
			// src_valid_mark is for IPv4 alone.
			policy.ArrivalMark = 0
			if want.Stack == rules.IPv4Only {
				policy = rules.Policy{}
			}
		}
		c, err := s.changesFor(policy, want.Layout)
		if err != nil {
			return d, err
		}
		if f == rules.IPv6 && want.LoWasDown && c.drift == rules.Routes && s.hasRuleFor(policy.Mark) {
			c.drift = rules.Outdated
		}
		d.families[f] = c
		if d.Drift != rules.Routes && c.drift != rules.InPlace {
			d.Drift = c.drift
		}
	}
	return d, nil
}

// Empty reports whether there is nothing to change.
func (d Diff) Empty() bool {
	for _, c := range d.families {
		if len(c.addRoutes)+len(c.addRules)+len(c.removeRules)+len(c.removeRoutes) > 0 {
			return false
		}
	}
	return len(d.probes) == 0 && !d.addAlias && !d.removeAlias
}

// ChangesAddresses reports whether the diff makes the Network that it was made for out of date.
func (d Diff) ChangesAddresses() bool { return d.addAlias || d.removeAlias }

func aliasAddr() *netlink.Addr {
	return &netlink.Addr{IPNet: IPNet(netip.PrefixFrom(rules.AliasIPv6, 128)), Flags: unix.IFA_F_NODAD}
}

// count takes the result of a write. Somebody else may have done the same already.
func (r *Router) count(err error) error {
	r.Writes++
	for _, harmless := range []error{unix.EEXIST, unix.ENOENT, unix.ESRCH, unix.EADDRNOTAVAIL} {
		if errors.Is(err, harmless) {
			r.Writes += missedWrite
			return nil
		}
	}
	return err
}

// missedWrite puts the count beyond that of any notifications, so that the routing is read again.
const missedWrite = 1 << 10

// Add adds what is missing.
func (r *Router) Add(d Diff) (err error) {
	if d.Empty() {
		return nil
	}
	if err := r.dial(); err != nil {
		return err
	}
	if d.addAlias {
		err = r.count(r.handle.AddrAdd(lo(), aliasAddr()))
	}
	for f, c := range d.families {
		for _, id := range c.addRoutes {
			err = errors.Join(err, r.count(r.handle.RouteAdd(localRoute(f, id))))
		}
		for _, one := range c.addRules {
			err = errors.Join(err, r.count(r.handle.RuleAdd(one.netlink(f))))
		}
	}
	for _, c := range d.probes {
		err = errors.Join(err, r.addProbeRoute(c))
	}
	if err != nil {
		return fmt.Errorf("adding policy routes: %w", err)
	}
	return nil
}

// Remove removes what is not wanted.
func (r *Router) Remove(d Diff) (err error) {
	if d.Empty() {
		return nil
	}
	if err := r.dial(); err != nil {
		return err
	}
	for f, c := range d.families {
		// The route goes first, since only its rule shows that it is ours.
		for _, id := range c.removeRoutes {
			err = errors.Join(err, r.count(r.handle.RouteDel(localRoute(f, id))))
		}
		for _, one := range c.removeRules {
			err = errors.Join(err, r.count(r.handle.RuleDel(one.netlink(f))))
		}
	}
	for _, c := range d.probes {
		err = errors.Join(err, r.removeProbeRoute(c))
	}
	if d.removeAlias {
		err = errors.Join(err, r.count(r.handle.AddrDel(lo(), aliasAddr())))
	}
	if err != nil {
		return fmt.Errorf("removing policy routes: %w", err)
	}
	return nil
}

// HasRuleFor reports whether we or Istio have added an IPv4 routing rule for a mark.
func (r *Router) HasRuleFor(mark uint32) (bool, error) {
	states, err := r.readRules()
	if err != nil {
		return false, err
	}
	return states[rules.IPv4].hasRuleFor(mark), nil
}

// Delivers reports whether packets with a mark are delivered locally in each family, in any layout.
func (r *Router) Delivers(mark uint32, families []rules.Family) (bool, error) {
	states, err := r.read(rules.ProbeSource{})
	if err != nil {
		return false, err
	}
	return !slices.ContainsFunc(families, func(f rules.Family) bool { return !states[f].works(mark) }), nil
}

// InterfaceTo names the interface that leads to an address, or returns "". The source may be the zero value.
func (r *Router) InterfaceTo(to, source netip.Addr) string {
	if r.dial() != nil {
		return ""
	}
	routes, err := r.handle.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: source.AsSlice()})
	if err != nil || len(routes) == 0 {
		return ""
	}
	link, err := r.handle.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return ""
	}
	return link.Attrs().Name
}

// Dump prints the routing rules and the routes, but for those of the local table, until w fails.
func (r *Router) Dump(w io.Writer) error {
	states, err := r.readRules()
	if err != nil {
		return err
	}
	for _, f := range rules.DualStack.Families() {
		for _, one := range states[f].rules {
			if _, err := fmt.Fprintf(w, "%s rule %d: mark %#x/%#x iif %q not %t other tests %t, table %d goto %d\n",
				f, one.priority, one.mark, one.mask, one.from, one.invert, one.narrow, one.table, one.skipTo); err != nil {
				return err
			}
		}
	}
	var writeErr error
	err = r.eachRoute(func(route netlink.Route) bool {
		if route.Table != unix.RT_TABLE_LOCAL {
			_, writeErr = fmt.Fprintf(w, "route of type %d: %s\n", route.Type, route)
		}
		return writeErr == nil
	})
	return errors.Join(err, writeErr)
}
