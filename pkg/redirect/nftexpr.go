package redirect

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file alone knows registers and byte order. Addresses and ports are big-endian; marks, ids,
// states and zones are native.

const reg = 1

func native32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func port16(v uint16) []byte   { return binary.BigEndian.AppendUint16(nil, v) }

func paddedInterface(i Interface) []byte {
	return append([]byte(i.String()), make([]byte, unix.IFNAMSIZ-len(i.String()))...)
}

// An nftSet is a list that is too long for one comparison.
type nftSet struct {
	nftables.Set
	elements []nftables.SetElement
	items    []string
}

// An nftRule is a rule for the kernel, and the same as nft spells it.
type nftRule struct {
	exprs []expr.Any
	text  []string
	tag   string
}

func (r *nftRule) add(text string, exprs ...expr.Any) {
	r.text, r.exprs = append(r.text, text), append(r.exprs, exprs...)
}

// An nftTable is a ruleset compiled for nftables.
type nftTable struct {
	nftables.Table
	sets   []*nftSet
	chains map[slot][]nftRule
}

func nftTableOf(host bool) nftables.Table {
	return nftables.Table{Name: choose(host, "istio-cni-host", "istio-cni"), Family: nftables.TableFamilyINet}
}

func compile(rs *ruleset) *nftTable {
	t := &nftTable{Table: nftTableOf(rs.host), chains: map[slot][]nftRule{}}
	for _, s := range slots {
		for _, r := range slices.Concat(rs.in(s, ipv4), rs.in(s, ipv6)) {
			out := nftRule{tag: r.tag()}
			out.add("meta nfproto "+pick(r.family, "ipv4", "ipv6"), meta(expr.MetaKeyNFPROTO), compare(expr.CmpOpEq, []byte{byte(r.family)}))
			for _, m := range r.conds {
				t.match(&out, m, r.family, rs.members)
			}
			out.act(r.action, r.family)
			t.chains[s] = append(t.chains[s], out)
		}
	}
	return t
}

func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: reg} }
func ct(key expr.CtKey) expr.Any     { return &expr.Ct{Key: key, Register: reg} }
func value(data []byte) expr.Any     { return &expr.Immediate{Register: reg, Data: data} }

func compare(op expr.CmpOp, data []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: reg, Data: data}
}

func bitwise(and, xor uint32) expr.Any {
	return &expr.Bitwise{SourceRegister: reg, DestRegister: reg, Len: 4, Mask: native32(and), Xor: native32(xor)}
}

func payload(base expr.PayloadBase, offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: reg, Base: base, Offset: offset, Len: length}
}

func (t *nftTable) match(r *nftRule, m cond, f family, members []netip.Addr) {
	op, is := choose(m.negated, expr.CmpOpNeq, expr.CmpOpEq), choose(m.negated, " != ", " ")
	ip, addrLen := pick(f, "ip", "ip6"), pick[uint32](f, 4, 16)
	daddr := payload(expr.PayloadBaseNetworkHeader, pick[uint32](f, 16, 24), addrLen)
	list := func(name string, load expr.Any) {
		spans, items := m.spans(), m.nftItems()
		switch {
		case len(spans) > 1:
			set := t.listSet(m, f)
			r.add(name+is+"@"+set.Name, load, &expr.Lookup{SourceRegister: reg, SetName: set.Name, SetID: set.ID, Invert: m.negated})
		case slices.Equal(spans[0].first, spans[0].last):
			r.add(name+is+items[0], load, compare(op, spans[0].first))
		default:
			r.add(name+is+items[0], load, &expr.Range{Op: op, Register: reg, FromData: spans[0].first, ToData: spans[0].last})
		}
	}
	mark := func(name string, load expr.Any) {
		if m.mask == allBits {
			r.add(fmt.Sprintf("%s%s%#x", name, is, m.value), load, compare(op, native32(m.value)))
			return
		}
		r.add(fmt.Sprintf("%s & %#x %s %#x", name, m.mask, choose(m.negated, "!=", "=="), m.value), load, bitwise(m.mask, 0), compare(op, native32(m.value)))
	}
	switch m.field {
	case protocol:
		r.add("meta l4proto "+m.protocolName(), meta(expr.MetaKeyL4PROTO), compare(op, []byte{byte(m.value)}))
	case inInterface:
		list("iifname", meta(expr.MetaKeyIIFNAME))
	case outInterface:
		list("oifname", meta(expr.MetaKeyOIFNAME))
	case source:
		list(ip+" saddr", payload(expr.PayloadBaseNetworkHeader, pick[uint32](f, 12, 8), addrLen))
	case destination:
		list(ip+" daddr", daddr)
	case sourcePort:
		list("th sport", payload(expr.PayloadBaseTransportHeader, 0, 2))
	case destinationPort:
		list("th dport", payload(expr.PayloadBaseTransportHeader, 2, 2))
	case socketUID:
		r.add(fmt.Sprint("meta skuid", is, m.value), meta(expr.MetaKeySKUID), compare(op, native32(m.value)))
	case socketGID:
		r.add(fmt.Sprint("meta skgid", is, m.value), meta(expr.MetaKeySKGID), compare(op, native32(m.value)))
	case packetMark:
		mark("meta mark", meta(expr.MetaKeyMARK))
	case connMark:
		mark("ct mark", ct(expr.CtKeyMARK))
	case connState:
		r.add("ct state "+m.stateNames(), ct(expr.CtKeySTATE), bitwise(m.value, 0), compare(expr.CmpOpNeq, native32(0)))
	case localSocket:
		// Any test of the uid fails for a packet with no socket, and this one holds for all others.
		r.add("meta skuid >= 0", meta(expr.MetaKeySKUID), compare(expr.CmpOpGte, native32(0)))
	case enrolledPod:
		set := t.addSet(memberSet(f, members))
		r.add(ip+" daddr @"+set.Name, daddr, &expr.Lookup{SourceRegister: reg, SetName: set.Name, SetID: set.ID})
	}
}

func (r *nftRule) act(a action, f family) {
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	storeMark := &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: reg}
	storeCt := func(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, SourceRegister: true, Register: reg} }
	switch a.verb {
	case pass:
		r.add("accept", accept)
	case drop:
		r.add("drop", &expr.Verdict{Kind: expr.VerdictDrop})
	case redirectTo:
		r.add(fmt.Sprint("redirect to :", a.value), value(port16(uint16(a.value))), &expr.Redir{RegisterProtoMin: reg})
	case tproxyTo:
		r.add(fmt.Sprintf("tproxy %s to :%d meta mark set %#x accept", pick(f, "ip", "ip6"), a.value, tproxyMark),
			value(port16(uint16(a.value))), &expr.TProxy{Family: byte(f), TableFamily: byte(f), RegPort: reg},
			value(native32(tproxyMark)), storeMark, accept)
	case sourceNAT:
		r.add(fmt.Sprintf("snat %s to %s", pick(f, "ip", "ip6"), a.addr),
			value(a.addr.AsSlice()), &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f), RegAddrMin: reg})
	case setMark:
		r.add(fmt.Sprintf("meta mark set %#x", a.value), value(native32(a.value)), storeMark)
	case setConnMark:
		if a.mask == allBits {
			r.add(fmt.Sprintf("ct mark set %#x", a.value), value(native32(a.value)), storeCt(expr.CtKeyMARK))
			return
		}
		r.add(fmt.Sprintf("ct mark set ct mark & %#x | %#x", ^a.mask, a.value), ct(expr.CtKeyMARK), bitwise(^a.mask, a.value), storeCt(expr.CtKeyMARK))
	case restoreMark:
		r.add("meta mark set ct mark", ct(expr.CtKeyMARK), storeMark)
	case setZone:
		r.add(fmt.Sprint("ct zone set ", a.value), value(binary.NativeEndian.AppendUint16(nil, uint16(a.value))), storeCt(expr.CtKeyZONE))
	}
}

type span struct{ first, last []byte }

func (m cond) spans() []span {
	return slices.Concat(
		each(m.interfaces, func(i Interface) span { return span{paddedInterface(i), paddedInterface(i)} }),
		each(m.ports, func(r PortRange) span { return span{port16(r.First), port16(r.Last)} }),
		each(m.prefixes, func(p netip.Prefix) span {
			last := p.Addr().AsSlice()
			for bit := p.Bits(); bit < len(last)*8; bit++ {
				last[bit/8] |= 0x80 >> (bit % 8)
			}
			return span{p.Addr().AsSlice(), last}
		}))
}

func (m cond) nftItems() []string {
	if len(m.interfaces) > 0 {
		return each(m.items(), strconv.Quote)
	}
	return m.items()
}

// listSet returns the set that holds a condition's list. Equal lists share one.
func (t *nftTable) listSet(m cond, f family) *nftSet {
	set := &nftSet{items: m.nftItems()}
	kind := "interfaces"
	switch {
	case len(m.ports) > 0:
		kind, set.KeyType, set.Interval = "ports", nftables.TypeInetService, true
	case len(m.prefixes) > 0:
		kind, set.KeyType, set.Interval = "ranges", pick(f, nftables.TypeIPAddr, nftables.TypeIP6Addr), true
	default:
		set.KeyType, set.KeyByteOrder = nftables.TypeIFName, binaryutil.NativeEndian
	}
	for _, known := range t.sets {
		if known.KeyType.Name == set.KeyType.Name && slices.Equal(known.items, set.items) {
			return known
		}
	}
	set.Name = fmt.Sprint(kind, len(t.sets)+1)
	for _, s := range m.spans() {
		set.elements = append(set.elements, nftables.SetElement{Key: s.first})
		// An interval ends before its end element. One that runs to the top has none.
		if end, ok := successor(s.last); ok && set.Interval {
			set.elements = append(set.elements, nftables.SetElement{Key: end, IntervalEnd: true})
		}
	}
	return t.addSet(set)
}

func memberSet(f family, members []netip.Addr) *nftSet {
	set := &nftSet{Set: nftables.Set{Name: pick(f, "probes4", "probes6"), KeyType: pick(f, nftables.TypeIPAddr, nftables.TypeIP6Addr)}}
	for _, addr := range members {
		if familyOf(addr) == f {
			set.elements, set.items = append(set.elements, nftables.SetElement{Key: addr.AsSlice()}), append(set.items, addr.String())
		}
	}
	return set
}

// addSet numbers sets itself, because the library's counter is an unguarded global.
func (t *nftTable) addSet(set *nftSet) *nftSet {
	t.sets = append(t.sets, set)
	set.Table, set.ID = &t.Table, uint32(len(t.sets))
	return set
}

func successor(key []byte) ([]byte, bool) {
	next := slices.Clone(key)
	for i := len(next) - 1; i >= 0; i-- {
		if next[i]++; next[i] != 0 {
			return next, true
		}
	}
	return nil, false
}
