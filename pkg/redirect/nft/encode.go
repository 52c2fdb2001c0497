package nft

import (
	"encoding/binary"
	"errors"
	"hash/maphash"
	"slices"

	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

const (
	policyAccept = 1
	// A message's elements share a 16-bit length.
	elementsPerMessage = 1000
)

// An encoded is a rule set as the kernel is given it, and what is needed to recognise it again.
type encoded struct {
	// contents fills an empty table.
	contents Batch
	chains   []encodedChain
	sets     []encodedSet
	err      error
}

type encodedChain struct {
	name  string
	want  Chain
	rules []encodedRule
}

type encodedRule struct {
	exprs  nlsock.Attrs
	digest string
}

type encodedSet struct {
	name string
	// fixed is false for the host's members, which are not compared.
	fixed    bool
	elements checksum
}

// A checksum stands for a set's elements, in any order.
type checksum struct {
	count int
	sum   uint64
}

var seed = maphash.MakeSeed()

func (c *checksum) add(key []byte, flags uint32) {
	c.count++
	c.sum += maphash.Bytes(seed, key) * uint64(2*flags+1)
}

func encode(set *rules.Set) *encoded {
	table, e := set.NftTable(), &encoded{}
	for i, s := range table.Sets {
		e.addSet(table.Name, s, uint32(i+1))
	}
	for _, c := range table.Chains {
		e.addChain(table.Name, c)
	}
	return e
}

// keyOf returns nft's number for a type of key, and the key's length.
func keyOf(typeName string) (number, length uint32) {
	switch typeName {
	case "ipv4_addr":
		return 7, 4
	case "ipv6_addr":
		return 8, 16
	case "inet_service":
		return 13, 2
	default:
		return 41, unix.IFNAMSIZ
	}
}

func (e *encoded) addSet(table string, s *rules.NftSet, id uint32) {
	// Only nft reads the byte order, in order to print the keys.
	const nativeOrder, bigEndian = 1, 2
	flags, order := uint32(0), uint32(bigEndian)
	if s.Interval() {
		flags = unix.NFT_SET_INTERVAL
	}
	if s.Type == "ifname" {
		order = nativeOrder
	}
	keyType, keyLength := keyOf(s.Type)
	e.contents.add(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, inet,
		nlsock.String(unix.NFTA_SET_TABLE, table),
		nlsock.String(unix.NFTA_SET_NAME, s.Name),
		nlsock.Uint32(unix.NFTA_SET_FLAGS, flags),
		nlsock.Uint32(unix.NFTA_SET_KEY_TYPE, keyType),
		nlsock.Uint32(unix.NFTA_SET_KEY_LEN, keyLength),
		nlsock.Uint32(unix.NFTA_SET_ID, id),
		nlsock.Attr(unix.NFTA_SET_USERDATA,
			userdata.Append(nil, userdata.NFTNL_UDATA_SET_KEYBYTEORDER, binary.NativeEndian.AppendUint32(nil, order))))

	all := elements(s)
	e.contents.editSet(unix.NFT_MSG_NEWSETELEM, table, s.Name, all)
	known := encodedSet{name: s.Name, fixed: s.List.Field != rules.EnrolledPod}
	for _, el := range all {
		known.elements.add(el.key, el.flags)
	}
	e.sets = append(e.sets, known)
}

// editSet reuses its buffers, since a pod's lists can have 40,000 elements.
func (b *Batch) editSet(kind uint16, table, set string, all []element) {
	const usualElementSize = 24
	*b = slices.Grow(*b, usualElementSize*len(all))
	var value, fields, list []byte
	for chunk := range slices.Chunk(all, elementsPerMessage) {
		list = list[:0]
		for _, el := range chunk {
			value = nlsock.AppendAttr(value[:0], unix.NFTA_DATA_VALUE, el.key)
			fields = nlsock.AppendAttr(fields[:0], unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED, value)
			if el.flags != 0 {
				value = binary.BigEndian.AppendUint32(value[:0], el.flags)
				fields = nlsock.AppendAttr(fields, unix.NFTA_SET_ELEM_FLAGS, value)
			}
			list = nlsock.AppendAttr(list, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, fields)
		}
		b.add(kind, 0, inet,
			nlsock.String(unix.NFTA_SET_ELEM_LIST_TABLE, table),
			nlsock.String(unix.NFTA_SET_ELEM_LIST_SET, set),
			nlsock.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
	}
}

func hookNumber(hook rules.Hook) uint32 {
	switch hook {
	case rules.Prerouting:
		return unix.NF_INET_PRE_ROUTING
	case rules.Output:
		return unix.NF_INET_LOCAL_OUT
	default:
		return unix.NF_INET_POST_ROUTING
	}
}

func (e *encoded) addChain(table string, c rules.NftChain) {
	known := encodedChain{name: c.Name, want: Chain{
		Exists: true, Uses: len(c.Rules), Accepts: true, kind: c.Type, hook: hookNumber(c.Hook), priority: c.Priority,
	}}
	e.contents.add(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, inet,
		nlsock.String(unix.NFTA_CHAIN_TABLE, table),
		nlsock.String(unix.NFTA_CHAIN_NAME, c.Name),
		nlsock.String(unix.NFTA_CHAIN_TYPE, c.Type),
		nlsock.Nested(unix.NFTA_CHAIN_HOOK,
			nlsock.Uint32(unix.NFTA_HOOK_HOOKNUM, known.want.hook),
			nlsock.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(c.Priority))))
	for _, r := range c.Rules {
		var exprs []byte
		for _, x := range expressions(r) {
			data, err := marshal(x)
			e.err = errors.Join(e.err, err)
			exprs = append(exprs, nlsock.Nested(unix.NFTA_LIST_ELEM, data)...)
		}
		e.contents.add(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, inet,
			nlsock.String(unix.NFTA_RULE_TABLE, table),
			nlsock.String(unix.NFTA_RULE_CHAIN, c.Name),
			nlsock.Nested(unix.NFTA_RULE_EXPRESSIONS, exprs),
			nlsock.Attr(unix.NFTA_RULE_USERDATA, userdata.AppendString(nil, userdata.TypeComment, r.Comment)))
		known.rules = append(known.rules, encodedRule{exprs, rules.DigestOf(r.Comment)})
	}
	e.chains = append(e.chains, known)
}
