package routing

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/rules"
)

const (
	// We take the first free table from here. The sbr plugin counts up from 100.
	firstTable = 1337
	tableCount = 256
	// usualPriority is ahead of the rules of the common VPN clients. It is not lower, since a rule that is
	// added with no priority gets that of the first rule less one, and at 0 their order would be lost.
	usualPriority = 90
	// lastPriority is the last before the main table's rule.
	lastPriority = 32765
)

// An istioPolicy is where Istio, and our first release, put a mode's routing.
type istioPolicy struct {
	mark, mask      uint32
	table, priority int
}

var istioPolicies = []istioPolicy{
	{rules.ReplyMark, rules.AmbientMask, 100, 32764},
	{rules.TProxyMark, rules.AllBits, 133, lastPriority},
}

// A rule is a routing rule, as far as it concerns us.
type rule struct {
	priority   int
	mark, mask uint32
	// table is 0 for a rule that looks in none.
	table int
	// skipTo is the priority that the rule goes to, or 0.
	skipTo int
	// from is the incoming interface. The pod's own packets come from lo.
	from   string
	invert bool
	// narrow says that it tests addresses, ports or the like too.
	narrow bool
}

// A table is what one routing table holds.
type table struct {
	// deliversLocally says that it has our route, and hasOthers that it has any other.
	deliversLocally, hasOthers bool
}

// A state is the routing of one family. Its tables are those that we or Istio may use.
type state struct {
	rules  []rule
	tables map[int]table
}

func inOurRange(id int) bool { return id >= firstTable && id < firstTable+tableCount }

func mayUse(id int) bool {
	return inOurRange(id) || slices.ContainsFunc(istioPolicies, func(p istioPolicy) bool { return p.table == id })
}

// isMesh reports whether we or Istio added the rule.
func (r rule) isMesh() bool {
	if r.invert || r.narrow {
		return false
	}
	return slices.ContainsFunc(istioPolicies, func(p istioPolicy) bool {
		delivers := r.mark == p.mark && r.from == "" && (r.table == p.table || inOurRange(r.table))
		return delivers || r.mark == p.mark|rules.ArrivalBit && r.table == 0
	})
}

// mayTake reports whether a rule of the pod's could take a packet with this mark.
func (r rule) mayTake(mark uint32) bool {
	if r.isMesh() || r.table == unix.RT_TABLE_LOCAL {
		return false
	}
	return r.invert || (mark^r.mark)&r.mask&^rules.ArrivalBit == 0
}

// Layout says whose tables and priorities to use.
type Layout uint8

// The layouts.
const (
	Ours Layout = iota
	// Istios is for handing a pod back.
	Istios
)

// changes is what to do in one family, in this order.
type changes struct {
	drift        rules.Drift
	addRoutes    []int
	addRules     []rule
	removeRules  []rule
	removeRoutes []int
}

// changesFor returns the changes that give the state this policy, or none if it is zero.
func (s state) changesFor(p rules.Policy, layout Layout) (c changes, err error) {
	var want []rule
	if p != (rules.Policy{}) {
		id, found := s.tableFor(p)
		if !found {
			return c, errors.New("the pod has no free routing table")
		}
		want = rulesFor(p, id, s.priorityFor(p))
		c.drift = s.drift(p, id)
		if layout == Istios {
			want = s.forIstio(p, want)
		}
	}
	for _, r := range want {
		if r.table != 0 && !s.tables[r.table].deliversLocally {
			c.addRoutes = append(c.addRoutes, r.table)
		}
		if !slices.Contains(s.rules, r) {
			c.addRules = append(c.addRules, r)
		}
	}
	for _, r := range s.rules {
		if !r.isMesh() || slices.Contains(want, r) {
			continue
		}
		c.removeRules = append(c.removeRules, r)
		stillUsed := slices.ContainsFunc(want, func(w rule) bool { return w.table == r.table }) || s.podMarksInto(r.table)
		if s.tables[r.table].deliversLocally && !stillUsed && !slices.Contains(c.removeRoutes, r.table) {
			c.removeRoutes = append(c.removeRoutes, r.table)
		}
	}
	return c, nil
}

// rulesFor lists a goto's target first, so that it is added first.
func rulesFor(p rules.Policy, id, priority int) []rule {
	deliver := rule{priority: priority, mark: p.Mark, mask: p.Mask, table: id}
	if p.ArrivalMark == 0 {
		return []rule{deliver}
	}
	// The kernel's lookup of a packet's source comes from lo, and is sent past the table. The packet is not.
	landing := rule{priority: priority + 1, mark: p.ArrivalMark, mask: rules.AllBits}
	skip := rule{priority: priority - 1, mark: p.ArrivalMark, mask: rules.AllBits, from: "lo", skipTo: priority + 1}
	return []rule{landing, skip, deliver}
}

// podUses reports whether a table has routes of the pod's, or a rule of the pod's looks in it.
func (s state) podUses(id int) bool {
	looks := func(r rule) bool { return r.table == id && !r.isMesh() }
	return s.tables[id].hasOthers || slices.ContainsFunc(s.rules, looks)
}

// podMarksInto reports whether the pod has a transparent proxy of its own that needs the table's local route.
func (s state) podMarksInto(id int) bool {
	return slices.ContainsFunc(s.rules, func(r rule) bool { return r.table == id && r.mask != 0 && !r.isMesh() })
}

// tableFor keeps the table that is in use, unless the pod has begun to use it too.
func (s state) tableFor(p rules.Policy) (id int, found bool) {
	for _, r := range s.rules {
		if r.isMesh() && r.mark == p.Mark && inOurRange(r.table) && !s.podUses(r.table) {
			return r.table, true
		}
	}
	for id := firstTable; inOurRange(id); id++ {
		if !s.podUses(id) {
			return id, true
		}
	}
	return 0, false
}

// firstRival returns the priority of the pod's first rule that could take our packets.
func (s state) firstRival(p rules.Policy) int {
	first := lastPriority + 1
	for _, r := range s.rules {
		if r.mayTake(p.Mark) {
			first = min(first, r.priority)
		}
	}
	return first
}

// priorityFor goes ahead of the pod's rules where there is room, and returns when they have gone.
func (s state) priorityFor(p rules.Policy) int {
	if p.ArrivalMark == 0 {
		return min(usualPriority, max(s.firstRival(p)-1, 0))
	}
	return min(usualPriority, max(s.firstRival(p)-2, 1))
}

// drift says how well the policy works now. The table is the one that it should use.
func (s state) drift(p rules.Policy, id int) rules.Drift {
	drift := rules.Routes
	latest := max(s.firstRival(p)-1, s.priorityFor(p))
	isMissing := func(r rule) bool { return !slices.Contains(s.rules, r) }
	for _, r := range s.rules {
		if !r.isMesh() || r.mark != p.Mark || !s.tables[r.table].deliversLocally {
			continue
		}
		if !inOurRange(r.table) {
			drift = rules.Outdated
			continue
		}
		if slices.ContainsFunc(rulesFor(p, r.table, r.priority), isMissing) {
			continue
		}
		if r.table == id && r.priority <= latest {
			return rules.InPlace
		}
		// It is whole, and has to make way for the pod's routing.
		drift = rules.Outdated
	}
	return drift
}

func (s state) hasRuleFor(mark uint32) bool {
	return slices.ContainsFunc(s.rules, func(r rule) bool { return r.isMesh() && r.mark == mark })
}

// works reports whether packets with the mark are delivered locally, in any layout.
func (s state) works(mark uint32) bool {
	return slices.ContainsFunc(s.rules, func(r rule) bool {
		return r.isMesh() && r.mark == mark && s.tables[r.table].deliversLocally
	})
}

// forIstio returns Istio's rule, and ours too where Istio's alone would break the pod. Ours does no harm
// once Istio has removed the packet rules, since nothing is marked then.
func (s state) forIstio(p rules.Policy, ours []rule) []rule {
	at := slices.IndexFunc(istioPolicies, func(i istioPolicy) bool { return i.mark == p.Mark })
	istio := istioPolicies[at]
	istios := rule{priority: istio.priority, mark: istio.mark, mask: istio.mask, table: istio.table}
	switch {
	case s.podUses(istio.table):
		return ours
	case s.firstRival(p) <= istio.priority || p.Mask != istio.mask:
		return append(ours, istios)
	}
	return []rule{istios}
}
