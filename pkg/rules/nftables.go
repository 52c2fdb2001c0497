package rules

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// FirstNATPriority is the earliest that the kernel allows a NAT chain. The first translation of a
// connection is final, so other programs' rules cannot take it from ours.
const FirstNATPriority = -199

// An NftTable is a Set laid out for nftables, in family inet.
type NftTable struct {
	Name   string
	Sets   []*NftSet
	Chains []NftChain
}

// An NftSet holds a list that is too long for one comparison, or the host's members.
type NftSet struct {
	Name string
	// Type is nft's name for the type of the elements.
	Type string
	// List has the elements. If its Field is EnrolledPod, they change without the table.
	List Cond
}

// An NftChain is a base chain.
type NftChain struct {
	Name, Type string
	Hook       Hook
	Priority   int32
	Rules      []NftRule
}

// An NftRule is a rule in a table.
type NftRule struct {
	Rule
	// BothFamilies says that the rule does not test for its Family.
	BothFamilies bool
	// Sets has, for each condition, the set that it looks in, or nil.
	Sets          []*NftSet
	Text, Comment string
}

// NftTableName returns the name of our table.
func (s Scope) NftTableName() string {
	if s == OnHost {
		return "istio-cni-host"
	}
	return "istio-cni"
}

// NftChainName returns the name of a slot's chain in our table.
func (s Slot) NftChainName() string { return string(s.Table) + "-" + string(s.Hook) }

// NftTable lays the set out as a table.
func (s *Set) NftTable() *NftTable {
	t := &NftTable{Name: s.Scope.NftTableName()}
	for _, slot := range Slots {
		chain := nftChain(slot, s.Format)
		chain.Rules = interleave(s.In(slot, IPv4), s.In(slot, IPv6), s.Format)
		for i := range chain.Rules {
			t.spell(s, &chain.Rules[i])
		}
		if len(chain.Rules) > 0 {
			t.Chains = append(t.Chains, chain)
		}
	}
	return t
}

func nftChain(slot Slot, format Format) NftChain {
	c := NftChain{Name: slot.NftChainName(), Type: "filter", Hook: slot.Hook}
	switch {
	case slot.Table == Raw:
		c.Priority = -300
	case slot == MangleIn:
		c.Priority = -150
	case slot == MangleOut:
		c.Type, c.Priority = "route", -150
	case format == Format1 && slot != NATPost:
		c.Type, c.Priority = "nat", -100
	default:
		c.Type, c.Priority = "nat", FirstNATPriority
	}
	return c
}

// interleave keeps the order of each family's rules, and writes once those that both have. The kernel's
// time for a new pod grows with the number of rules.
func interleave(ipv4, ipv6 []Rule, format Format) (all []NftRule) {
	appendEach := func(list []Rule) {
		for _, r := range list {
			all = append(all, NftRule{Rule: r})
		}
	}
	for _, r := range ipv4 {
		twin := slices.IndexFunc(ipv6, r.isTwin)
		shared := twin >= 0 && format >= Format2
		if shared {
			appendEach(ipv6[:twin])
			ipv6 = ipv6[twin+1:]
		}
		all = append(all, NftRule{Rule: r, BothFamilies: shared})
	}
	appendEach(ipv6)
	return all
}

// isTwin reports whether two rules differ in nothing but their family, and need not know it.
func (r Rule) isTwin(other Rule) bool {
	same := func(a, b Cond) bool {
		testsAddress := a.Field == Source || a.Field == Destination || a.Field == EnrolledPod
		return !testsAddress && a.Field == b.Field && a.Negated == b.Negated && a.Value == b.Value && a.Mask == b.Mask &&
			slices.Equal(a.Interfaces, b.Interfaces) && slices.Equal(a.Ports, b.Ports)
	}
	namesFamily := r.Action.Verb == TProxy || r.Action.Verb == SourceNAT
	return !namesFamily && r.Action == other.Action && r.Why == other.Why && slices.EqualFunc(r.Conds, other.Conds, same)
}

// spell gives a rule its sets, its text and its comment.
func (t *NftTable) spell(s *Set, r *NftRule) {
	var parts []string
	if !r.BothFamilies {
		parts = append(parts, "meta nfproto "+strings.ToLower(r.Family.String()))
	}
	r.Sets = make([]*NftSet, len(r.Conds))
	for i, c := range r.Conds {
		switch {
		case c.Field == EnrolledPod:
			r.Sets[i] = t.memberSet(r.Family, s.Members)
		case c.Len() > 1:
			r.Sets[i] = t.listSet(c, r.Family)
		}
		parts = append(parts, c.nft(r.Family, r.Sets[i]))
	}
	r.Text = strings.Join(append(parts, r.Action.nft(r.Family)), " ")
	// The digest need not cover the elements of sets, which are read back one by one.
	r.Comment = comment(r.Rule, s.Format, r.Text)
}

func (t *NftTable) memberSet(f Family, members []netip.Addr) *NftSet {
	if at := slices.IndexFunc(t.Sets, func(s *NftSet) bool { return s.Name == NftMemberSet(f) }); at >= 0 {
		return t.Sets[at]
	}
	list := Cond{Field: EnrolledPod, Prefixes: disjoint(hosts(members))}.forFamily(f)
	set := &NftSet{Name: NftMemberSet(f), Type: nftAddressType(f), List: list}
	t.Sets = append(t.Sets, set)
	return set
}

// listSet returns the set that holds a condition's list. Equal lists share one.
func (t *NftTable) listSet(c Cond, f Family) *NftSet {
	for _, known := range t.Sets {
		if slices.Equal(known.List.Interfaces, c.Interfaces) && slices.Equal(known.List.Ports, c.Ports) &&
			slices.Equal(known.List.Prefixes, c.Prefixes) {
			return known
		}
	}
	kind, elementType := "interfaces", "ifname"
	switch {
	case len(c.Ports) > 0:
		kind, elementType = "ports", "inet_service"
	case len(c.Prefixes) > 0:
		kind, elementType = "ranges", nftAddressType(f)
	}
	set := &NftSet{Name: fmt.Sprint(kind, len(t.Sets)+1), Type: elementType, List: c}
	t.Sets = append(t.Sets, set)
	return set
}

// Interval reports whether the elements are ranges.
func (s *NftSet) Interval() bool { return s.List.Field != EnrolledPod && len(s.List.Interfaces) == 0 }

func nftAddressType(f Family) string { return strings.ToLower(f.String()) + "_addr" }

func nftFamily(f Family) string {
	if f == IPv4 {
		return "ip"
	}
	return "ip6"
}

func (c Cond) nftItems() []string {
	items := c.items()
	for i := range c.Interfaces {
		items[i] = `"` + strings.Replace(items[i], "+", "*", 1) + `"`
	}
	return items
}

func (c Cond) nft(f Family, set *NftSet) string {
	is, equals := " ", " == "
	if c.Negated {
		is, equals = " != ", " != "
	}
	var list string
	switch {
	case set != nil:
		list = is + "@" + set.Name
	case c.Len() == 1:
		list = is + c.nftItems()[0]
	}
	mark := func(name string) string {
		if c.Mask == AllBits {
			return fmt.Sprintf("%s%s%#x", name, is, c.Value)
		}
		return fmt.Sprintf("%s & %#x%s%#x", name, c.Mask, equals, c.Value)
	}
	switch c.Field {
	case Protocol:
		return "meta l4proto " + c.protocolName()
	case InInterface:
		return "iifname" + list
	case OutInterface:
		return "oifname" + list
	case Source:
		return nftFamily(f) + " saddr" + list
	case Destination, EnrolledPod:
		return nftFamily(f) + " daddr" + list
	case SourcePort:
		return "th sport" + list
	case DestinationPort:
		return "th dport" + list
	case SocketUID:
		return fmt.Sprint("meta skuid", is, c.Value)
	case SocketGID:
		return fmt.Sprint("meta skgid", is, c.Value)
	case PacketMark:
		return mark("meta mark")
	case ConnMark:
		return mark("ct mark")
	case ConnDirection:
		return "ct direction original"
	case ConnState:
		return "ct state " + c.stateNames()
	default:
		return "meta skuid >= 0"
	}
}

func (a Action) nft(f Family) string {
	switch a.Verb {
	case Pass:
		return "accept"
	case Drop:
		return "drop"
	case Redirect:
		return fmt.Sprint("redirect to :", a.Port)
	case TProxy:
		return fmt.Sprintf("tproxy %s to :%d meta mark set %#x accept", nftFamily(f), a.Port, a.Value)
	case SourceNAT:
		return fmt.Sprintf("snat %s to %s", nftFamily(f), a.Addr)
	case SetMark:
		return fmt.Sprintf("meta mark set %#x", a.Value)
	case SetConnMark:
		if a.Mask == AllBits {
			return fmt.Sprintf("ct mark set %#x", a.Value)
		}
		return fmt.Sprintf("ct mark set ct mark & %#x | %#x", ^a.Mask, a.Value)
	case RestoreMark:
		return "meta mark set ct mark"
	case SetOwnZone:
		return fmt.Sprint("ct original zone set ", a.Value)
	default:
		return fmt.Sprint("ct zone set ", a.Value)
	}
}

// Nftables spells the rules of a pod with these addresses as nft -f reads them.
func (c Capture) Nftables(addrs []netip.Addr) string { return c.usual(addrs).NftTable().String() }

// String spells the table as nft -f reads it.
func (t *NftTable) String() string {
	if len(t.Chains) == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "table inet %s {\n", t.Name)
	for _, set := range t.Sets {
		fmt.Fprintf(&b, "\tset %s {\n\t\ttype %s", set.Name, set.Type)
		if set.Interval() {
			b.WriteString("; flags interval")
		}
		fmt.Fprintf(&b, "\n\t\telements = { %s }\n\t}\n", strings.Join(set.List.nftItems(), ", "))
	}
	for _, c := range t.Chains {
		fmt.Fprintf(&b, "\tchain %s {\n\t\ttype %s hook %s priority %d\n", c.Name, c.Type, c.Hook, c.Priority)
		for _, r := range c.Rules {
			fmt.Fprintf(&b, "\t\t%s comment %q\n", r.Text, r.Comment)
		}
		b.WriteString("\t}\n")
	}
	return b.String() + "}\n"
}
