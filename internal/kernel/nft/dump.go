package nft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/nlsock"
)

// Dump describes all of the namespace's chains and rules, until w fails. It needs no nft program,
// and so gives each rule as its comment and the names of its expressions.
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
			a.String(unix.NFTA_RULE_CHAIN), strings.Join(expressionNames(a), " "), commentOf(a))
		return err
	}
	return errors.Join(err,
		s.Conn.list(unix.NFT_MSG_GETCHAIN, unix.NFPROTO_UNSPEC, printChain),
		s.Conn.list(unix.NFT_MSG_GETRULE, unix.NFPROTO_UNSPEC, printRule))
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
