package redirect

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/internal/pure/annotation"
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
	// Port is the proxy's port, or 0 if the connection goes to its target.
	Port uint16 `json:"port"`
	// Rule is the deciding rule in words, if there is one.
	Rule string `json:"rule,omitempty"`
	// Why is the annotation, variable or fact behind it.
	Why string `json:"why"`
}

// Trace walks the rules of a pod with these addresses as the kernel would, given a listening proxy.
func (c Capture) Trace(addrs []netip.Addr, conn Connection) Verdict {
	rs, to := c.rules(networkOf(addrs)), conn.To.Addr()
	switch {
	case c == Capture{}:
		return Verdict{Why: "the pod is not in the mesh"}
	case !rs.has(familyOf(to)):
		return Verdict{Why: choose(c.Sidecar != nil, annotation.ProxyDualStack, "AMBIENT_IPV6")}
	}
	withinPod := !conn.Inbound && (to.IsLoopback() || slices.Contains(addrs, to) || rs.alias && to == aliasIPv6)
	if conn.Interface == "" {
		conn.Interface = choose(withinPod, "lo", "eth0")
	}
	p := packet{Connection: conn}
	verdict := Verdict{Why: choose(conn.UDP, whyOnlyTCP, "no rule captures it")}
	path := []slot{mangleOut, natOut}
	if conn.Inbound {
		path = []slot{mangleIn, natIn}
	} else if withinPod {
		// It comes in again over lo, where NAT has had its turn.
		path = append(path, mangleIn)
	}
	for _, s := range path {
		r, found := p.walk(rs, s)
		switch {
		case found && r.action.verb != pass:
			return Verdict{uint16(r.action.value), r.words(), r.why}
		case found && (conn.Inbound || s == natOut):
			verdict = Verdict{0, r.words(), r.why}
		}
	}
	return verdict
}

type packet struct {
	Connection
	connMark uint32
}

// walk returns the rule that ends the packet's way through a slot.
func (p *packet) walk(rs *ruleset, s slot) (rule, bool) {
	for _, r := range rs.rules {
		if r.slot != s || r.family != familyOf(p.To.Addr()) || slices.ContainsFunc(r.conds, func(m cond) bool { return p.meets(m) == m.negated }) {
			continue
		}
		switch a := r.action; a.verb {
		case setMark:
			p.Mark = a.value
		case setConnMark:
			p.connMark = p.connMark&^a.mask | a.value
		case restoreMark:
			p.Mark = p.connMark
		default:
			return r, true
		}
	}
	return rule{}, false
}

func (p *packet) meets(m cond) bool {
	switch m.field {
	case protocol:
		return p.UDP == (m.value == unix.IPPROTO_UDP)
	case inInterface, outInterface:
		return slices.Contains(m.interfaces, Interface{p.Interface})
	case source, destination:
		addr := choose(m.field == source, p.From, p.To.Addr())
		return slices.ContainsFunc(m.prefixes, func(r netip.Prefix) bool { return r.Contains(addr) })
	case destinationPort:
		return slices.ContainsFunc(m.ports, func(r PortRange) bool { return r.First <= p.To.Port() && p.To.Port() <= r.Last })
	case socketUID:
		return p.UID == m.value
	case socketGID:
		return p.GID == m.value
	case packetMark:
		return p.Mark&m.mask == m.value
	case connMark:
		return p.connMark&m.mask == m.value
	default:
		// A first packet is neither established nor invalid, and the other fields are not on its path.
		return false
	}
}
