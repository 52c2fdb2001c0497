package redirect

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

type family uint8

const (
	ipv4 family = unix.NFPROTO_IPV4
	ipv6 family = unix.NFPROTO_IPV6
)

func familiesWith(v6 bool) []family {
	if v6 {
		return []family{ipv4, ipv6}
	}
	return []family{ipv4}
}

func familyOf(a netip.Addr) family { return choose(a.Is4(), ipv4, ipv6) }

// pick returns the value that goes with the family.
func pick[T any](f family, v4, v6 T) T { return choose(f == ipv4, v4, v6) }

func choose[T any](cond bool, yes, no T) T {
	if cond {
		return yes
	}
	return no
}

// A slot is a place on a packet's path, named as iptables names it.
type slot struct{ table, hook string }

var (
	rawIn     = slot{"raw", "prerouting"}
	rawOut    = slot{"raw", "output"}
	mangleIn  = slot{"mangle", "prerouting"}
	mangleOut = slot{"mangle", "output"}
	natIn     = slot{"nat", "prerouting"}
	natOut    = slot{"nat", "output"}
	natPost   = slot{"nat", "postrouting"}

	slots = []slot{rawIn, rawOut, mangleIn, mangleOut, natIn, natOut, natPost}
)

// A ruleset is all that we want in one network namespace.
type ruleset struct {
	rules []rule
	// policy, if set, delivers packets with a mark locally.
	policy *policy
	// alias puts ::6 on lo, as the source of Envoy's connections to the application.
	alias bool

	// host marks the node's own ruleset; members are the addresses that toEnrolledPod matches.
	host    bool
	members []netip.Addr
}

// A rule acts on the packets of one family, in one slot, that meet all its conditions.
type rule struct {
	slot   slot
	family family
	conds  []cond
	action action
	// why names the annotation, setting or fact behind the rule. It is never a user's text.
	why string
}

// tag is the rule's comment in the kernel.
func (r rule) tag() string {
	digest := sha256.Sum256([]byte(r.words()))
	return fmt.Sprintf("%s #%x", r.why, digest[:6])
}

// in returns a slot's rules for the kernel. Rules that pass at the end of a chain change nothing
// and are there only for Trace to quote.
func (rs *ruleset) in(s slot, f family) []rule {
	var rules []rule
	for _, r := range rs.rules {
		if r.slot == s && r.family == f {
			rules = append(rules, r)
		}
	}
	for len(rules) > 0 && rules[len(rules)-1].action.verb == pass {
		rules = rules[:len(rules)-1]
	}
	return rules
}

func (rs *ruleset) has(f family) bool {
	return slices.ContainsFunc(rs.rules, func(r rule) bool { return r.family == f })
}

type verb uint8

const (
	pass verb = iota
	drop
	redirectTo  // value is a local port
	tproxyTo    // likewise, keeping the destination; sets tproxyMark
	sourceNAT   // to addr
	setMark     // this verb and those below carry on with the next rule
	setConnMark // the bits in mask
	restoreMark // from the connection
	setZone
)

type action struct {
	verb        verb
	value, mask uint32
	addr        netip.Addr
}

type field uint8

const (
	protocol field = iota
	inInterface
	outInterface
	source
	destination
	sourcePort
	destinationPort
	socketUID
	socketGID
	packetMark
	connMark
	connState
	localSocket
	enrolledPod
)

// A cond tests one field: against a list (sorted, with no overlaps), or against value and mask.
type cond struct {
	field       field
	negated     bool
	interfaces  []Interface
	prefixes    []netip.Prefix
	ports       []PortRange
	value, mask uint32
}

const (
	allBits = ^uint32(0)

	// These are the kernel's bits for a connection's state.
	stateInvalid     = 1
	stateEstablished = 2 | 4 // or related
)

var (
	tcp             = cond{field: protocol, value: unix.IPPROTO_TCP}
	udp             = cond{field: protocol, value: unix.IPPROTO_UDP}
	established     = cond{field: connState, value: stateEstablished}
	invalid         = cond{field: connState, value: stateInvalid}
	fromLocalSocket = cond{field: localSocket}
	toEnrolledPod   = cond{field: enrolledPod}
	fromLo          = arrivesOn([]Interface{named("lo")})
	overLo          = leavesBy([]Interface{named("lo")})
	toLocalhost     = toAddr(netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback())
)

func not(c cond) cond                    { c.negated = true; return c }
func byUID(id uint32) cond               { return cond{field: socketUID, value: id} }
func byGID(id uint32) cond               { return cond{field: socketGID, value: id} }
func marked(value, mask uint32) cond     { return cond{field: packetMark, value: value, mask: mask} }
func connMarked(value, mask uint32) cond { return cond{field: connMark, value: value, mask: mask} }
func arrivesOn(names []Interface) cond   { return cond{field: inInterface, interfaces: unique(names)} }
func leavesBy(names []Interface) cond    { return cond{field: outInterface, interfaces: unique(names)} }
func fromAddr(addrs ...netip.Addr) cond  { return cond{field: source, prefixes: hosts(addrs)} }
func toAddr(addrs ...netip.Addr) cond    { return toRanges(hosts(addrs)) }
func toRanges(ranges []netip.Prefix) cond {
	return cond{field: destination, prefixes: disjoint(ranges)}
}
func fromPort(port uint16) cond      { return cond{field: sourcePort, ports: []PortRange{{port, port}}} }
func toPorts(ports []PortRange) cond { return cond{field: destinationPort, ports: merged(ports)} }

func toPort(ports ...uint16) cond {
	return toPorts(each(ports, func(p uint16) PortRange { return PortRange{p, p} }))
}

func hosts(addrs []netip.Addr) []netip.Prefix {
	return each(addrs, func(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) })
}

func each[T, U any](items []T, f func(T) U) []U {
	out := make([]U, len(items))
	for i, item := range items {
		out[i] = f(item)
	}
	return out
}

func unique(names []Interface) []Interface {
	return slices.Compact(slices.SortedFunc(slices.Values(names), func(a, b Interface) int { return cmp.Compare(a.String(), b.String()) }))
}

// disjoint drops the ranges that lie within others, which the kernel's interval sets refuse.
func disjoint(ranges []netip.Prefix) (out []netip.Prefix) {
	for _, p := range slices.SortedFunc(slices.Values(each(ranges, netip.Prefix.Masked)), netip.Prefix.Compare) {
		if len(out) == 0 || !out[len(out)-1].Overlaps(p) {
			out = append(out, p)
		}
	}
	return out
}

func merged(ports []PortRange) (out []PortRange) {
	for _, r := range slices.SortedFunc(slices.Values(ports), func(a, b PortRange) int { return cmp.Compare(a.First, b.First) }) {
		if last := len(out) - 1; last >= 0 && int(r.First) <= int(out[last].Last)+1 {
			out[last].Last = max(out[last].Last, r.Last)
		} else {
			out = append(out, r)
		}
	}
	return out
}

// A chain appends rules to one slot of a ruleset, for one family.
type chain struct {
	set    *ruleset
	slot   slot
	family family
}

func (c chain) pass(why string, conds ...cond) { c.add(why, action{verb: pass}, conds...) }

func (c chain) redirect(why string, port uint32, conds ...cond) {
	c.add(why, action{verb: redirectTo, value: port}, conds...)
}

// add keeps the addresses of the chain's family, and leaves out a rule whose list is empty.
func (c chain) add(why string, a action, conds ...cond) {
	r := rule{slot: c.slot, family: c.family, action: a, why: why}
	for _, m := range conds {
		m.prefixes = slices.DeleteFunc(slices.Clone(m.prefixes), func(p netip.Prefix) bool { return familyOf(p.Addr()) != c.family })
		isList := m.field >= inInterface && m.field <= destinationPort
		switch {
		case isList && m.size() == 0 && !m.negated:
			return
		case isList && m.size() == 0, len(m.prefixes) == 1 && m.prefixes[0].Bits() == 0 && !m.negated:
			// Every packet meets this one.
		default:
			r.conds = append(r.conds, m)
		}
	}
	c.set.rules = append(c.set.rules, r)
}

func (m cond) size() int { return len(m.interfaces) + len(m.prefixes) + len(m.ports) }

// items spells the members of a list.
func (m cond) items() []string {
	return slices.Concat(each(m.interfaces, Interface.String), each(m.ports, PortRange.String),
		each(m.prefixes, func(p netip.Prefix) string {
			if p.IsSingleIP() {
				return p.Addr().String()
			}
			return p.String()
		}))
}
