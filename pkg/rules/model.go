package rules

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
)

// Family is IPv4 or IPv6, by netfilter's numbers, which are also Linux's address families.
type Family uint8

// The families.
const (
	IPv4 Family = 2
	IPv6 Family = 10
)

// FamilyOf returns an address's family.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

func (f Family) String() string {
	if f == IPv4 {
		return "IPv4"
	}
	return "IPv6"
}

// Everything returns the range of all the family's addresses.
func (f Family) Everything() netip.Prefix {
	if f == IPv4 {
		return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	}
	return netip.PrefixFrom(netip.IPv6Unspecified(), 0)
}

// A Stack is the families that rules are written for.
type Stack uint8

// The stacks.
const (
	IPv4Only Stack = iota
	DualStack
)

// Families lists the stack's families.
func (s Stack) Families() []Family {
	if s == DualStack {
		return []Family{IPv4, IPv6}
	}
	return []Family{IPv4}
}

// Format is the version of what we store in the kernel. A change to the rules of an existing Capture
// needs a new one, so that the old rules of running pods count as Outdated and not as Changed.
type Format uint8

// The formats.
const (
	// Format1 has NAT at the usual priority, and a digest of each rule's words in its comment.
	Format1 Format = 1
	// Format2 has NAT first, rules for guests, and a digest of what the kernel is given.
	Format2 Format = 2
	// Format3 marks only the connections that ztunnel opens, and not those that it accepts.
	Format3 Format = 3

	Current = Format3
)

// Table and Hook name the two halves of a Slot, as iptables does.
type (
	Table string
	Hook  string
)

// The tables and hooks that we use.
const (
	Raw    Table = "raw"
	Mangle Table = "mangle"
	NAT    Table = "nat"

	Prerouting  Hook = "prerouting"
	Output      Hook = "output"
	Postrouting Hook = "postrouting"
)

// A Slot is a place on a packet's path.
type Slot struct {
	Table Table
	Hook  Hook
}

// The slots.
var (
	RawIn     = Slot{Raw, Prerouting}
	RawOut    = Slot{Raw, Output}
	MangleIn  = Slot{Mangle, Prerouting}
	MangleOut = Slot{Mangle, Output}
	NATIn     = Slot{NAT, Prerouting}
	NATOut    = Slot{NAT, Output}
	NATPost   = Slot{NAT, Postrouting}

	Slots  = []Slot{RawIn, RawOut, MangleIn, MangleOut, NATIn, NATOut, NATPost}
	Tables = []Table{Raw, Mangle, NAT}
)

// Scope says whose network namespace a Set is for.
type Scope uint8

// The scopes.
const (
	InPod Scope = iota
	OnHost
)

// A Set is all that we want in one network namespace.
type Set struct {
	Format Format
	Scope  Scope
	Rules  []Rule
	// Alias says that AliasIPv6 is on lo.
	Alias bool
	// Members are the addresses that the host's rule starts with. They change without the rules.
	Members []netip.Addr

	rendered sync.Map
}

// InFormat returns the same rules, to be rendered in that format.
func (s *Set) InFormat(format Format) *Set {
	if format == s.Format {
		return s
	}
	return &Set{Format: format, Scope: s.Scope, Rules: s.Rules, Alias: s.Alias, Members: s.Members}
}

// Rendered returns render(s), which it calls only once for each type of result. The Set must be
// complete by then. Most pods of a node share a few Sets, so their rules are rendered just once.
func Rendered[T any](s *Set, render func(*Set) T) T {
	key := (*T)(nil)
	known, found := s.rendered.Load(key)
	if !found {
		known, _ = s.rendered.LoadOrStore(key, render(s))
	}
	return known.(T)
}

// AliasIPv6 is the source of Envoy's connections to the application.
var AliasIPv6 = netip.AddrFrom16([16]byte{15: 6})

// A Policy routes the packets that have a mark to the pod itself, whatever their destination.
type Policy struct {
	Mark, Mask uint32
	// ArrivalMark, if set, is the form of Mark that packets from outside get. With the sysctl
	// src_valid_mark, the kernel looks up such a packet's source with its mark, and drops the packet if
	// the answer is "local". A mark of their own lets that lookup step around the policy.
	ArrivalMark uint32
}

// PolicyOf returns the policy that a capture's rules need, which is zero if they need none.
func PolicyOf(c Capture) Policy {
	switch {
	case c.Sidecar != nil && c.Sidecar.TProxy:
		return Policy{Mark: TProxyMark, Mask: AllBits &^ ArrivalBit, ArrivalMark: TProxyMark | ArrivalBit}
	case c.Ambient != nil && len(c.Ambient.VirtualInterfaces) > 0:
		return Policy{Mark: ReplyMark, Mask: AmbientMask, ArrivalMark: ReplyMark | ArrivalBit}
	case c.Ambient != nil:
		// ArrivalMark costs two more routing rules, which a pod that names no guests is spared.
		return Policy{Mark: ReplyMark, Mask: AmbientMask}
	}
	return Policy{}
}

// A Rule acts on the packets of one family, in one slot, that meet all its conditions.
type Rule struct {
	Slot   Slot
	Family Family
	Conds  []Cond
	Action Action
	// Why names the annotation, setting or fact behind the rule. It is never a user's text.
	Why string
}

// In returns a slot's rules for the kernel. Rules that pass at the end of a chain change nothing
// and are there only for Trace to quote.
func (s *Set) In(slot Slot, f Family) []Rule {
	var found []Rule
	for _, r := range s.Rules {
		if r.Slot == slot && r.Family == f {
			found = append(found, r)
		}
	}
	for len(found) > 0 && found[len(found)-1].Action.Verb == Pass {
		found = found[:len(found)-1]
	}
	return found
}

// Has reports whether there are rules for a family.
func (s *Set) Has(f Family) bool {
	return slices.ContainsFunc(s.Rules, func(r Rule) bool { return r.Family == f })
}

// InboundSlot returns the slot whose rules send inbound connections to the proxy.
func (s *Set) InboundSlot() Slot {
	if slices.ContainsFunc(s.Rules, func(r Rule) bool { return r.Action.Verb == TProxy }) {
		return MangleIn
	}
	return NATIn
}

// NamesInterface reports whether a rule lists the interface, which is not lo.
func (s *Set) NamesInterface(name string) bool {
	for _, r := range s.Rules {
		for _, c := range r.Conds {
			if name != "lo" && slices.Contains(c.Interfaces, Interface{name}) {
				return true
			}
		}
	}
	return false
}

// DependsOnRoute reports whether a rule tests for an outgoing interface other than lo.
func (s *Set) DependsOnRoute() bool {
	for _, r := range s.Rules {
		for _, c := range r.Conds {
			if c.Field == OutInterface && !slices.Equal(c.Interfaces, OverLo.Interfaces) {
				return true
			}
		}
	}
	return false
}

// A Verb is what a rule does.
type Verb uint8

// The verbs. From SetMark on, the packet carries on with the next rule.
const (
	Pass Verb = iota
	Drop
	Redirect    // to the local Port
	TProxy      // likewise, keeping the destination; sets the packet's mark to Value
	SourceNAT   // to Addr
	SetMark     // to Value
	SetConnMark // the bits in Mask to Value
	RestoreMark // from the connection
	SetZone     // to Value
	SetOwnZone  // likewise, but the answers are looked for in the default zone
)

// An Action is a verb with its arguments.
type Action struct {
	Verb        Verb
	Port        uint16
	Value, Mask uint32
	Addr        netip.Addr
}

// A Chain appends rules to one slot of a Set, for one family.
type Chain struct {
	set    *Set
	slot   Slot
	family Family
}

// Chain returns the chain of a slot and family.
func (s *Set) Chain(slot Slot, f Family) Chain { return Chain{s, slot, f} }

// Pass adds a rule that lets packets go on to their target.
func (c Chain) Pass(why string, conds ...Condition) { c.Add(why, Action{Verb: Pass}, conds...) }

// Redirect adds a rule that sends connections to a local port.
func (c Chain) Redirect(why string, port uint16, conds ...Condition) {
	c.Add(why, Action{Verb: Redirect, Port: port}, conds...)
}

// Add adds a rule, unless no packet of the chain's family can meet it. A rule tests each field at
// most once, and tests the protocol before a port.
func (c Chain) Add(why string, a Action, conds ...Condition) {
	r := Rule{Slot: c.slot, Family: c.family, Action: a, Why: why}
	for _, condition := range conds {
		cond := condition.cond().forFamily(c.family)
		holds, constant := cond.constant()
		if constant && !holds {
			return
		}
		if !constant {
			r.Conds = append(r.Conds, cond)
		}
	}
	c.set.Rules = append(c.set.Rules, splitWildcards(r)...)
}

// splitWildcards gives each wildcard a rule of its own, since older kernels take none in a set.
// A packet may meet two of the rules, which does no harm: no action differs when it is repeated.
func splitWildcards(r Rule) []Rule {
	for i, cond := range r.Conds {
		var exact []Interface
		var lists [][]Interface
		for _, name := range cond.Interfaces {
			if _, wildcard := name.Stem(); wildcard {
				lists = append(lists, []Interface{name})
			} else {
				exact = append(exact, name)
			}
		}
		if len(lists) == 0 {
			continue
		}
		if len(exact) > 0 {
			lists = append(lists, exact)
		}
		split := make([]Rule, len(lists))
		for j, list := range lists {
			split[j] = r
			split[j].Conds = slices.Clone(r.Conds)
			split[j].Conds[i].Interfaces = list
		}
		return split
	}
	return []Rule{r}
}

// comment returns a rule's comment in the kernel: its reason, its format and a digest of body, which
// is what the kernel is given. Only what follows the # is ever compared.
func comment(r Rule, format Format, body string) string {
	if format == Format1 {
		digest := sha256.Sum256([]byte(r.words()))
		return fmt.Sprintf("%s #%x", r.Why, digest[:6])
	}
	digest := sha256.Sum256([]byte(body))
	return fmt.Sprintf("%s #%d:%x", r.Why, format, digest[:6])
}

// DigestOf returns the part of a comment that stands for the rule. It is empty if the comment is not ours.
func DigestOf(comment string) string {
	_, digest, _ := strings.Cut(comment, " #")
	return digest
}
