package nft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
)

// Dump describes all of the namespace's chains and rules, until w fails. It needs no nft program,
// and so gives each rule as its expressions, in the kernel's terms, and its comment.
func (s *Store) Dump(_ context.Context, w io.Writer) error {
	table, err := s.Conn.Table(inet, s.Scope.NftTableName())
	if err != nil {
		return err
	}
	if table.Exists {
		_, err = fmt.Fprintf(w, "table inet %s: flags %#x, %d chains and sets\n",
			s.Scope.NftTableName(), table.flags, table.Objects)
	}
	printChain := func(f Family, a nlsock.Attrs) error {
		c := chainOf(a)
		_, err := fmt.Fprintf(w, "chain %s %q %q: type %q, hook %d, priority %d, %d uses\n", familyName(f),
			a.String(unix.NFTA_CHAIN_TABLE), a.String(unix.NFTA_CHAIN_NAME), c.kind, c.hook, c.priority, c.Uses)
		return err
	}
	printRule := func(f Family, a nlsock.Attrs) error {
		_, err := fmt.Fprintf(w, "rule %s %q %q: %s %q\n", familyName(f), a.String(unix.NFTA_RULE_TABLE),
			a.String(unix.NFTA_RULE_CHAIN), describeRule(a), commentOf(a))
		return err
	}
	// Our sets come last, since they may take all the room.
	return errors.Join(err,
		s.Conn.list(unix.NFT_MSG_GETCHAIN, unix.NFPROTO_UNSPEC, printChain),
		s.Conn.list(unix.NFT_MSG_GETRULE, unix.NFPROTO_UNSPEC, printRule),
		s.dumpSets(w, table))
}

// dumpSets prints the keys in our table's sets. An interval ends before the key that is marked as its end.
func (s *Store) dumpSets(w io.Writer, table Table) error {
	if !table.Exists {
		return nil
	}
	var names []string
	collect := func(_ Family, a nlsock.Attrs) error {
		if len(names) == maxListed {
			return nlsock.ErrTooMany
		}
		names = append(names, a.String(unix.NFTA_SET_NAME))
		return nil
	}
	err := s.Conn.list(unix.NFT_MSG_GETSET, inet, collect, nlsock.String(unix.NFTA_SET_TABLE, s.Scope.NftTableName()))
	for i := 0; err == nil && i < len(names); i++ {
		err = s.Conn.listElements(s.Scope.NftTableName(), names[i], func(key []byte, flags uint32) error {
			_, err := fmt.Fprintf(w, "set %q: %x, end %t\n", names[i], key, flags&unix.NFT_SET_ELEM_INTERVAL_END != 0)
			return err
		})
	}
	return err
}

func describeRule(rule nlsock.Attrs) string {
	var all []string
	for _, x := range split(rule.Get(unix.NFTA_RULE_EXPRESSIONS)) {
		name := x.String(unix.NFTA_EXPR_NAME)
		all = append(all, "["+name+arguments(name, x.Get(unix.NFTA_EXPR_DATA))+"]")
	}
	return strings.Join(all, " ")
}

// arguments describes those of the expressions that we write. Values are bytes in hexadecimal.
func arguments(name string, a nlsock.Attrs) string {
	value := func(kind uint16) []byte { return a.Get(kind).Get(unix.NFTA_DATA_VALUE) }
	switch name {
	case "meta":
		return fmt.Sprint(" key ", a.Number(unix.NFTA_META_KEY))
	case "ct":
		return fmt.Sprint(" key ", a.Number(unix.NFTA_CT_KEY))
	case "payload":
		return fmt.Sprintf(" base %d offset %d", a.Number(unix.NFTA_PAYLOAD_BASE), a.Number(unix.NFTA_PAYLOAD_OFFSET))
	case "cmp":
		return fmt.Sprintf(" op %d %x", a.Number(unix.NFTA_CMP_OP), value(unix.NFTA_CMP_DATA))
	case "range":
		return fmt.Sprintf(" op %d %x-%x",
			a.Number(unix.NFTA_RANGE_OP), value(unix.NFTA_RANGE_FROM_DATA), value(unix.NFTA_RANGE_TO_DATA))
	case "bitwise":
		return fmt.Sprintf(" and %x xor %x", value(unix.NFTA_BITWISE_MASK), value(unix.NFTA_BITWISE_XOR))
	case "lookup":
		return fmt.Sprintf(" %q flags %d", a.String(unix.NFTA_LOOKUP_SET), a.Number(unix.NFTA_LOOKUP_FLAGS))
	case "immediate":
		if verdict := a.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT); verdict != nil {
			return fmt.Sprint(" verdict ", int32(verdict.Number(unix.NFTA_VERDICT_CODE)))
		}
		return fmt.Sprintf(" %x", value(unix.NFTA_IMMEDIATE_DATA))
	}
	return ""
}

func familyName(f Family) string {
	switch f {
	case inet:
		return "inet"
	case unix.NFPROTO_IPV4:
		return "ip"
	case unix.NFPROTO_IPV6:
		return "ip6"
	}
	return fmt.Sprint("family-", f)
}
