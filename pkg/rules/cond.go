package rules

import (
	"cmp"
	"net/netip"
	"slices"
)

// A Field is what a condition tests.
type Field uint8

// The fields. Those from InInterface to DestinationPort are tested against a list.
const (
	Protocol Field = iota
	InInterface
	OutInterface
	Source
	Destination
	SourcePort
	DestinationPort
	SocketUID
	SocketGID
	PacketMark
	ConnMark
	ConnState
	ConnDirection
	LocalSocket
	EnrolledPod
)

// A Cond tests one field: against a list (sorted, with no overlaps), or against Value and Mask.
type Cond struct {
	Field       Field
	Negated     bool
	Interfaces  []Interface
	Prefixes    []netip.Prefix
	Ports       []PortRange
	Value, Mask uint32
}

// A Negatable is a condition whose opposite every back end can test. A list of interfaces is none,
// since an iptables rule can name only one.
type Negatable struct{ Cond }

// A Condition is a Cond or a Negatable.
type Condition interface{ cond() Cond }

func (c Cond) cond() Cond { return c }

// AllBits is the mask of a whole mark.
const AllBits = ^uint32(0)

const (
	protocolTCP = 6
	protocolUDP = 17

	// These are the kernel's bits for a connection's state.
	stateInvalid     = 1
	stateEstablished = 2 | 4 // or related

	directionOriginal = 0
)

// The conditions that take no argument.
var (
	TCP         = Cond{Field: Protocol, Value: protocolTCP}
	UDP         = Cond{Field: Protocol, Value: protocolUDP}
	Established = Cond{Field: ConnState, Value: stateEstablished}
	Invalid     = Cond{Field: ConnState, Value: stateInvalid}
	FromLo      = Negatable{Cond{Field: InInterface, Interfaces: []Interface{{"lo"}}}}
	OverLo      = Negatable{Cond{Field: OutInterface, Interfaces: []Interface{{"lo"}}}}

	// fromClient holds for the packets of the end that opened the connection. No rule tests for the other end.
	fromClient      = Cond{Field: ConnDirection, Value: directionOriginal}
	fromLocalSocket = Cond{Field: LocalSocket}
	toEnrolledPod   = Cond{Field: EnrolledPod}
)

// Not is the opposite of a condition.
func Not(n Negatable) Cond {
	n.Negated = true
	return n.Cond
}

// ByUID tests the user of the sending socket.
func ByUID(id uint32) Negatable { return Negatable{Cond{Field: SocketUID, Value: id}} }

// ByGID tests the group of the sending socket.
func ByGID(id uint32) Negatable { return Negatable{Cond{Field: SocketGID, Value: id}} }

// Marked tests the packet's mark.
func Marked(value, mask uint32) Negatable {
	return Negatable{Cond{Field: PacketMark, Value: value, Mask: mask}}
}

// ConnMarked tests the connection's mark.
func ConnMarked(value, mask uint32) Negatable {
	return Negatable{Cond{Field: ConnMark, Value: value, Mask: mask}}
}

// ArrivesOn tests the incoming interface.
func ArrivesOn(names []Interface) Cond { return Cond{Field: InInterface, Interfaces: unique(names)} }

// LeavesBy tests the outgoing interface.
func LeavesBy(names []Interface) Cond { return Cond{Field: OutInterface, Interfaces: unique(names)} }

// FromRanges tests the source address.
func FromRanges(ranges []netip.Prefix) Negatable {
	return Negatable{Cond{Field: Source, Prefixes: disjoint(ranges)}}
}

// ToRanges tests the destination address.
func ToRanges(ranges []netip.Prefix) Negatable {
	return Negatable{Cond{Field: Destination, Prefixes: disjoint(ranges)}}
}

// FromPorts tests the source port.
func FromPorts(ports []PortRange) Negatable {
	return Negatable{Cond{Field: SourcePort, Ports: merged(ports)}}
}

// ToPorts tests the destination port.
func ToPorts(ports []PortRange) Negatable {
	return Negatable{Cond{Field: DestinationPort, Ports: merged(ports)}}
}

func fromAddr(addrs ...netip.Addr) Negatable { return FromRanges(hosts(addrs)) }
func toAddr(addrs ...netip.Addr) Negatable   { return ToRanges(hosts(addrs)) }
func fromPort(port uint16) Negatable         { return FromPorts([]PortRange{{port, port}}) }

func toPort(ports ...uint16) Negatable {
	ranges := make([]PortRange, len(ports))
	for i, port := range ports {
		ranges[i] = PortRange{port, port}
	}
	return ToPorts(ranges)
}

func toLocalhost() Negatable {
	return toAddr(netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback())
}

func hosts(addrs []netip.Addr) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, addr := range addrs {
		if addr.IsValid() {
			prefixes = append(prefixes, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return prefixes
}

func unique(names []Interface) []Interface {
	sorted := slices.Clone(names)
	slices.SortFunc(sorted, func(a, b Interface) int { return cmp.Compare(a.name, b.name) })
	return slices.Compact(sorted)
}

// disjoint drops the ranges that lie within others, which the kernel's interval sets refuse.
func disjoint(ranges []netip.Prefix) []netip.Prefix {
	sorted := make([]netip.Prefix, len(ranges))
	for i, p := range ranges {
		sorted[i] = p.Masked()
	}
	slices.SortFunc(sorted, netip.Prefix.Compare)
	kept := sorted[:0]
	for _, p := range sorted {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(p) {
			kept = append(kept, p)
		}
	}
	return kept
}

func merged(ports []PortRange) []PortRange {
	sorted := slices.Clone(ports)
	slices.SortFunc(sorted, func(a, b PortRange) int { return cmp.Compare(a.First, b.First) })
	kept := sorted[:0]
	for _, r := range sorted {
		last := len(kept) - 1
		if last >= 0 && int(r.First) <= int(kept[last].Last)+1 {
			kept[last].Last = max(kept[last].Last, r.Last)
		} else {
			kept = append(kept, r)
		}
	}
	return kept
}

// forFamily drops the other family's addresses. In a sorted list, IPv4 comes first.
func (c Cond) forFamily(f Family) Cond {
	firstIPv6 := slices.IndexFunc(c.Prefixes, func(p netip.Prefix) bool { return p.Addr().Is6() })
	if firstIPv6 < 0 {
		firstIPv6 = len(c.Prefixes)
	}
	if f == IPv4 {
		c.Prefixes = c.Prefixes[:firstIPv6]
	} else {
		c.Prefixes = c.Prefixes[firstIPv6:]
	}
	return c
}

// constant reports whether the condition gives one answer for all packets, and which.
func (c Cond) constant() (holds, constant bool) {
	isList := c.Field >= InInterface && c.Field <= DestinationPort
	switch {
	case isList && c.Len() == 0:
		return c.Negated, true
	case len(c.Prefixes) == 1 && c.Prefixes[0].Bits() == 0:
		return !c.Negated, true
	}
	return false, false
}

// Len returns the length of the condition's list.
func (c Cond) Len() int { return len(c.Interfaces) + len(c.Prefixes) + len(c.Ports) }

// items spells the members of the list.
func (c Cond) items() []string {
	items := make([]string, 0, c.Len())
	for _, name := range c.Interfaces {
		items = append(items, name.String())
	}
	for _, r := range c.Ports {
		items = append(items, r.String())
	}
	for _, p := range c.Prefixes {
		if p.IsSingleIP() {
			items = append(items, p.Addr().String())
		} else {
			items = append(items, p.String())
		}
	}
	return items
}
