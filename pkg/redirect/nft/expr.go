package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

// This file alone knows registers and byte order. Addresses and ports are big-endian; marks, ids,
// states and zones are native.

const reg = 1

func native32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func native16(v uint32) []byte { return binary.NativeEndian.AppendUint16(nil, uint16(v)) }
func port16(v uint16) []byte   { return binary.BigEndian.AppendUint16(nil, v) }

func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: reg} }
func ct(key expr.CtKey) expr.Any     { return &expr.Ct{Key: key, Register: reg} }
func value(data []byte) expr.Any     { return &expr.Immediate{Register: reg, Data: data} }

func storeCt(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, SourceRegister: true, Register: reg} }

func compare(op expr.CmpOp, data []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: reg, Data: data}
}

func bitwise(and, xor uint32) expr.Any {
	return &expr.Bitwise{SourceRegister: reg, DestRegister: reg, Len: 4, Mask: native32(and), Xor: native32(xor)}
}

func payload(base expr.PayloadBase, offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: reg, Base: base, Offset: offset, Len: length}
}

func expressions(r rules.NftRule) []expr.Any {
	var all []expr.Any
	if !r.BothFamilies {
		all = append(all, meta(expr.MetaKeyNFPROTO), compare(expr.CmpOpEq, []byte{byte(r.Family)}))
	}
	for i, c := range r.Conds {
		all = append(all, load(c.Field, r.Family))
		all = append(all, test(c, r.Sets[i])...)
	}
	return append(all, act(r.Action, r.Family)...)
}

// load puts a field into the register.
func load(field rules.Field, f rules.Family) expr.Any {
	sourceOffset, addrLen := uint32(12), uint32(4)
	if f == rules.IPv6 {
		sourceOffset, addrLen = 8, 16
	}
	switch field {
	case rules.Protocol:
		return meta(expr.MetaKeyL4PROTO)
	case rules.InInterface:
		return meta(expr.MetaKeyIIFNAME)
	case rules.OutInterface:
		return meta(expr.MetaKeyOIFNAME)
	case rules.Source:
		return payload(expr.PayloadBaseNetworkHeader, sourceOffset, addrLen)
	case rules.Destination, rules.EnrolledPod:
		return payload(expr.PayloadBaseNetworkHeader, sourceOffset+addrLen, addrLen)
	case rules.SourcePort:
		return payload(expr.PayloadBaseTransportHeader, 0, 2)
	case rules.DestinationPort:
		return payload(expr.PayloadBaseTransportHeader, 2, 2)
	case rules.SocketUID, rules.LocalSocket:
		return meta(expr.MetaKeySKUID)
	case rules.SocketGID:
		return meta(expr.MetaKeySKGID)
	case rules.PacketMark:
		return meta(expr.MetaKeyMARK)
	case rules.ConnMark:
		return ct(expr.CtKeyMARK)
	case rules.ConnDirection:
		return ct(expr.CtKeyDIRECTION)
	default:
		return ct(expr.CtKeySTATE)
	}
}

// test ends the rule unless the register meets the condition.
func test(c rules.Cond, set *rules.NftSet) []expr.Any {
	op := expr.CmpOpEq
	if c.Negated {
		op = expr.CmpOpNeq
	}
	isMark := c.Field == rules.PacketMark || c.Field == rules.ConnMark
	switch {
	case set != nil:
		return []expr.Any{&expr.Lookup{SourceRegister: reg, SetName: set.Name, Invert: c.Negated}}
	case c.Len() == 1:
		only := spans(c)[0]
		if slices.Equal(only.first, only.last) {
			return []expr.Any{compare(op, only.first)}
		}
		return []expr.Any{&expr.Range{Op: op, Register: reg, FromData: only.first, ToData: only.last}}
	case c.Field == rules.Protocol, c.Field == rules.ConnDirection:
		return []expr.Any{compare(op, []byte{byte(c.Value)})}
	case c.Field == rules.ConnState:
		return []expr.Any{bitwise(c.Value, 0), compare(expr.CmpOpNeq, native32(0))}
	case c.Field == rules.LocalSocket:
		// Any test of the uid fails for a packet with no socket, and this one holds for all others.
		return []expr.Any{compare(expr.CmpOpGte, native32(0))}
	case isMark && c.Mask != rules.AllBits:
		return []expr.Any{bitwise(c.Mask, 0), compare(op, native32(c.Value))}
	default:
		return []expr.Any{compare(op, native32(c.Value))}
	}
}

func act(a rules.Action, f rules.Family) []expr.Any {
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	storeMark := &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: reg}
	switch a.Verb {
	case rules.Pass:
		return []expr.Any{accept}
	case rules.Drop:
		return []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
	case rules.Redirect:
		return []expr.Any{value(port16(a.Port)), &expr.Redir{RegisterProtoMin: reg}}
	case rules.TProxy:
		tproxy := &expr.TProxy{Family: byte(f), TableFamily: byte(f), RegPort: reg}
		return []expr.Any{value(port16(a.Port)), tproxy, value(native32(a.Value)), storeMark, accept}
	case rules.SourceNAT:
		nat := &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f), RegAddrMin: reg}
		return []expr.Any{value(a.Addr.AsSlice()), nat}
	case rules.SetMark:
		return []expr.Any{value(native32(a.Value)), storeMark}
	case rules.SetConnMark:
		if a.Mask == rules.AllBits {
			return []expr.Any{value(native32(a.Value)), storeCt(expr.CtKeyMARK)}
		}
		return []expr.Any{ct(expr.CtKeyMARK), bitwise(^a.Mask, a.Value), storeCt(expr.CtKeyMARK)}
	case rules.RestoreMark:
		return []expr.Any{ct(expr.CtKeyMARK), storeMark}
	case rules.SetOwnZone:
		return []expr.Any{value(native16(a.Value)), storeOriginalZone{}}
	default:
		return []expr.Any{value(native16(a.Value)), storeCt(expr.CtKeyZONE)}
	}
}

// storeOriginalZone is "ct original zone set". The library leaves the direction out of a zone's expression.
type storeOriginalZone struct{ expr.Any }

func marshal(x expr.Any) ([]byte, error) {
	if _, isOurs := x.(storeOriginalZone); !isOurs {
		return expr.Marshal(inet, x)
	}
	const original = 0
	data := nlsock.Nested(unix.NFTA_EXPR_DATA,
		nlsock.Uint32(unix.NFTA_CT_KEY, uint32(expr.CtKeyZONE)),
		nlsock.Uint32(unix.NFTA_CT_SREG, reg),
		nlsock.Attr(unix.NFTA_CT_DIRECTION, []byte{original}))
	return append(nlsock.String(unix.NFTA_EXPR_NAME, "ct"), data...), nil
}

// A span is an item of a list, as the first and last key that it covers.
type span struct{ first, last []byte }

func spans(c rules.Cond) []span {
	all := make([]span, 0, c.Len())
	for _, name := range c.Interfaces {
		// A comparison covers as many bytes as it is given, so a wildcard is a name without its padding.
		stem, wildcard := name.Stem()
		key := []byte(stem)
		if !wildcard {
			key = append(key, make([]byte, unix.IFNAMSIZ-len(stem))...)
		}
		all = append(all, span{key, key})
	}
	for _, r := range c.Ports {
		all = append(all, span{port16(r.First), port16(r.Last)})
	}
	for _, p := range c.Prefixes {
		all = append(all, span{p.Addr().AsSlice(), lastAddress(p)})
	}
	return all
}

func lastAddress(p netip.Prefix) []byte {
	last := p.Addr().AsSlice()
	for bit := p.Bits(); bit < len(last)*8; bit++ {
		last[bit/8] |= 0x80 >> (bit % 8)
	}
	return last
}

// An element is a key of a set. In an interval set, the flag marks the first key after an interval.
type element struct {
	key   []byte
	flags uint32
}

func elements(set *rules.NftSet) []element {
	all := make([]element, 0, 2*set.List.Len())
	for _, s := range spans(set.List) {
		all = append(all, element{key: s.first})
		// An interval that runs to the top has no end.
		end, hasEnd := successor(s.last)
		if hasEnd && set.Interval() {
			all = append(all, element{end, unix.NFT_SET_ELEM_INTERVAL_END})
		}
	}
	return all
}

func successor(key []byte) ([]byte, bool) {
	next := slices.Clone(key)
	for i := len(next) - 1; i >= 0; i-- {
		next[i]++
		if next[i] != 0 {
			return next, true
		}
	}
	return nil, false
}
