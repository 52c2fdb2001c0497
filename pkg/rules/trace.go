package rules

import (
	"net/netip"
	"slices"
)

// Connection is the first packet of a connection into or out of a pod.
type Connection struct {
	Inbound bool
	UDP     bool
	To      netip.AddrPort
	// From matters only if it is a probe address or Envoy's passthrough address.
	From netip.Addr
	// Interface is the one it arrives on or leaves by. It defaults to eth0, or lo within the pod.
	Interface string
	// UID, GID and Mark describe the socket of an outbound connection.
	UID, GID, Mark uint32
}

// Verdict says where a connection lands.
type Verdict struct {
	// Port is the proxy's port, ResetPort, or 0 if the connection goes to its target.
	Port uint16 `json:"port"`
	// Rule is the deciding rule in words, if there is one.
	Rule string `json:"rule,omitempty"`
	// Why is the annotation, variable or fact behind it.
	Why string `json:"why"`
}

// Trace walks the rules of a pod with these addresses as the kernel would, given a listening proxy.
func (c Capture) Trace(addrs []netip.Addr, conn Connection) Verdict {
	set := c.usual(addrs)
	switch {
	case c == Capture{}:
		return Verdict{Why: "the pod is not in the mesh"}
	case !set.Has(FamilyOf(conn.To.Addr())):
		return Verdict{Why: c.ipv6Setting()}
	}
	r, found := set.Decider(addrs, Packet{Connection: conn})
	switch {
	case found:
		return Verdict{Port: r.Action.Port, Rule: r.words(), Why: r.Why}
	case conn.UDP:
		return Verdict{Why: whyOnlyTCP}
	}
	return Verdict{Why: "no rule captures it"}
}

// A Packet is a Connection with all else that a rule can test.
type Packet struct {
	Connection
	// FromPort is 0 for a port that no rule names.
	FromPort uint16
	connMark uint32
}

// Decider returns the rule that decides where a packet lands, in a pod with these addresses.
func (s *Set) Decider(addrs []netip.Addr, p Packet) (decider Rule, found bool) {
	to := p.To.Addr()
	isOwn := to.IsLoopback() || slices.Contains(addrs, to) || s.Alias && to == AliasIPv6
	path, link := []Slot{MangleOut, NATOut}, "eth0"
	switch {
	case p.Inbound:
		path = []Slot{MangleIn, NATIn}
	case isOwn:
		// It comes in again over lo, where NAT has had its turn.
		path, link = append(path, MangleIn), "lo"
	}
	if p.Interface == "" {
		p.Interface = link
	}
	for _, slot := range path {
		r, ends := p.walk(s, slot)
		switch {
		case ends && r.Action.Verb != Pass:
			return r, true
		case ends && (p.Inbound || slot == NATOut):
			decider, found = r, true
		}
	}
	return decider, found
}

// walk returns the rule that ends the packet's way through a slot.
func (p *Packet) walk(set *Set, slot Slot) (Rule, bool) {
	fails := func(c Cond) bool { return p.meets(c) == c.Negated }
	for _, r := range set.Rules {
		if r.Slot != slot || r.Family != FamilyOf(p.To.Addr()) || slices.ContainsFunc(r.Conds, fails) {
			continue
		}
		switch r.Action.Verb {
		case SetMark:
			p.Mark = r.Action.Value
		case SetConnMark:
			p.connMark = p.connMark&^r.Action.Mask | r.Action.Value
		case RestoreMark:
			p.Mark = p.connMark
		default:
			return r, true
		}
	}
	return Rule{}, false
}

func (p *Packet) meets(c Cond) bool {
	switch c.Field {
	case Protocol:
		return p.UDP == (c.Value == protocolUDP)
	case InInterface, OutInterface:
		return slices.ContainsFunc(c.Interfaces, func(i Interface) bool { return i.matches(p.Interface) })
	case Source:
		return slices.ContainsFunc(c.Prefixes, func(r netip.Prefix) bool { return r.Contains(p.From) })
	case Destination:
		return slices.ContainsFunc(c.Prefixes, func(r netip.Prefix) bool { return r.Contains(p.To.Addr()) })
	case SourcePort:
		return slices.ContainsFunc(c.Ports, func(r PortRange) bool { return r.contains(p.FromPort) })
	case DestinationPort:
		return slices.ContainsFunc(c.Ports, func(r PortRange) bool { return r.contains(p.To.Port()) })
	case SocketUID:
		return p.UID == c.Value
	case SocketGID:
		return p.GID == c.Value
	case PacketMark:
		return p.Mark&c.Mask == c.Value
	case ConnMark:
		return p.connMark&c.Mask == c.Value
	case ConnDirection:
		return true
	default:
		// A first packet is neither established nor invalid, and the other fields are the host's.
		return false
	}
}
