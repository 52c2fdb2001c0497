// Package nft is the nftables back end. It keeps a rule set in one table, replaced whole in one batch.
//
// google/nftables encodes the expressions. Its Conn is not used: it cannot set a table's flags, asks
// for an echo of every rule, fails on rules that it cannot decode, and reads any list whole.
package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

// Family is the family of a table.
type Family = uint8

const inet Family = unix.NFPROTO_INET

// A Conn talks to nf_tables, in the namespace of the thread that first uses it after a Close.
// Objects are asked for by name, since a namespace can hold too many to list.
type Conn struct{ socket nlsock.Socket }

// NewConn returns a Conn, which has no socket yet.
func NewConn() *Conn { return &Conn{nlsock.Socket{Protocol: unix.NETLINK_NETFILTER}} }

// Close closes the socket, without waiting.
func (c *Conn) Close() { c.socket.Release() }

// PortID returns the number that the notifications of this Conn's writes carry.
func (c *Conn) PortID() (uint32, error) { return c.socket.PortID() }

func appendMessage(to []byte, kind, flags uint16, f Family, attrs ...[]byte) []byte {
	parts := append([][]byte{{f, unix.NFNETLINK_V0, 0, 0}}, attrs...)
	return nlsock.Append(to, unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, parts...)
}

// get reads one object, and reports whether it exists.
func (c *Conn) get(kind uint16, f Family, read func(nlsock.Attrs), attrs ...[]byte) (bool, error) {
	err := c.socket.Read(appendMessage(nil, kind, 0, f, attrs...), func(body []byte) error {
		read(body[4:])
		return nil
	})
	switch {
	case errors.Is(err, unix.ENOENT):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("reading nftables: %w", err)
	}
	return true, nil
}

// list reads objects until read fails. A list that somebody changes meanwhile may be wrong, but then
// a notification says so.
func (c *Conn) list(kind uint16, f Family, read func(Family, nlsock.Attrs) error, attrs ...[]byte) error {
	err := c.socket.Read(appendMessage(nil, kind, unix.NLM_F_DUMP, f, attrs...), func(body []byte) error {
		return read(body[0], body[4:])
	})
	if err != nil {
		return fmt.Errorf("reading nftables: %w", err)
	}
	return nil
}

// Generation counts the namespace's commits, those of iptables-nft too. It starts at 1.
func (c *Conn) Generation() (generation uint32, err error) {
	_, err = c.get(unix.NFT_MSG_GETGEN, 0, func(a nlsock.Attrs) { generation = a.Number(unix.NFTA_GEN_ID) })
	return generation, err
}

// The flags of a table. Owner came with Linux 5.12, and persist with 6.9.
const (
	flagDormant = 1
	flagOwner   = 2
	flagPersist = 4

	attrTableOwner = 7
)

// A Table is what the kernel says of one. Its zero value is one that does not exist.
type Table struct {
	Exists bool
	// Objects counts its chains, sets and the like.
	Objects int

	flags, owner uint32
}

// Dormant reports whether the table is switched off.
func (t Table) Dormant() bool { return t.flags&flagDormant != 0 }

// Table asks for a table.
func (c *Conn) Table(f Family, name string) (t Table, err error) {
	read := func(a nlsock.Attrs) {
		t.Objects = int(a.Number(unix.NFTA_TABLE_USE))
		t.flags, t.owner = a.Number(unix.NFTA_TABLE_FLAGS), a.Number(attrTableOwner)
	}
	exists, err := c.get(unix.NFT_MSG_GETTABLE, f, read, nlsock.String(unix.NFTA_TABLE_NAME, name))
	t.Exists = exists
	return t, err
}

// A Chain is what the kernel says of one. Its zero value is one that does not exist.
type Chain struct {
	Exists bool
	// Uses counts its rules, and the jumps to it.
	Uses int
	// Accepts says that it is a base chain whose policy is to accept.
	Accepts bool

	kind     string
	hook     uint32
	priority int32
}

func chainOf(a nlsock.Attrs) Chain {
	hook := a.Get(unix.NFTA_CHAIN_HOOK)
	return Chain{
		Exists:   true,
		Uses:     int(a.Number(unix.NFTA_CHAIN_USE)),
		Accepts:  a.Number(unix.NFTA_CHAIN_POLICY) == policyAccept,
		kind:     a.String(unix.NFTA_CHAIN_TYPE),
		hook:     hook.Number(unix.NFTA_HOOK_HOOKNUM),
		priority: int32(hook.Number(unix.NFTA_HOOK_PRIORITY)),
	}
}

// Chain asks for a chain.
func (c *Conn) Chain(f Family, table, name string) (chain Chain, err error) {
	_, err = c.get(unix.NFT_MSG_GETCHAIN, f, func(a nlsock.Attrs) { chain = chainOf(a) },
		nlsock.String(unix.NFTA_CHAIN_TABLE, table), nlsock.String(unix.NFTA_CHAIN_NAME, name))
	return chain, err
}

// HookedAt reports whether the chain gets the packets of that hook.
func (c Chain) HookedAt(hook rules.Hook) bool { return c.kind != "" && c.hook == hookNumber(hook) }

// Chains returns a table's chains by name.
func (c *Conn) Chains(f Family, table string) (map[string]Chain, error) {
	chains := map[string]Chain{}
	return chains, c.list(unix.NFT_MSG_GETCHAIN, f, func(_ Family, a nlsock.Attrs) error {
		if len(chains) == maxListed {
			return nlsock.ErrTooMany
		}
		if a.String(unix.NFTA_CHAIN_TABLE) == table {
			chains[a.String(unix.NFTA_CHAIN_NAME)] = chainOf(a)
		}
		return nil
	})
}

// A Jump says where a rule leads. To is empty for a rule that leads to no chain.
type Jump struct {
	To string
	// Always says that the rule tests nothing.
	Always bool
}

// EachJump calls visit for each rule of a chain, in order, whatever else the rule holds.
func (c *Conn) EachJump(f Family, table, chain string, visit func(Jump) error) error {
	return c.listRules(f, table, chain, func(rule nlsock.Attrs) error {
		jump := Jump{Always: true}
		for _, x := range split(rule.Get(unix.NFTA_RULE_EXPRESSIONS)) {
			name := x.String(unix.NFTA_EXPR_NAME)
			if name == "immediate" {
				verdict := x.Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
				jump.To = verdict.String(unix.NFTA_VERDICT_CHAIN)
			} else if name != "counter" {
				jump.Always = false
			}
		}
		return visit(jump)
	})
}

func (c *Conn) listRules(f Family, table, chain string, read func(nlsock.Attrs) error) error {
	return c.list(unix.NFT_MSG_GETRULE, f, func(_ Family, a nlsock.Attrs) error { return read(a) },
		nlsock.String(unix.NFTA_RULE_TABLE, table), nlsock.String(unix.NFTA_RULE_CHAIN, chain))
}

func (c *Conn) listElements(table, set string, read func(key []byte, flags uint32) error) error {
	readAll := func(_ Family, a nlsock.Attrs) error {
		for _, element := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			key := element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)
			if err := read(key, element.Number(unix.NFTA_SET_ELEM_FLAGS)); err != nil {
				return err
			}
		}
		return nil
	}
	return c.list(unix.NFT_MSG_GETSETELEM, inet, readAll,
		nlsock.String(unix.NFTA_SET_ELEM_LIST_TABLE, table), nlsock.String(unix.NFTA_SET_ELEM_LIST_SET, set))
}

// A Batch is changes that the kernel makes all at once, or not at all.
type Batch []byte

func (b *Batch) add(kind, flags uint16, f Family, attrs ...[]byte) {
	*b = appendMessage(*b, kind, flags, f, attrs...)
}

func (b *Batch) setTable(f Family, name string, how uint16, flags uint32) {
	b.add(unix.NFT_MSG_NEWTABLE, how, f,
		nlsock.String(unix.NFTA_TABLE_NAME, name), nlsock.Uint32(unix.NFTA_TABLE_FLAGS, flags))
}

// WakeTable switches a dormant table on.
func (b *Batch) WakeTable(f Family, name string) { b.setTable(f, name, 0, 0) }

// DeleteTable deletes a table, with all that is in it.
func (b *Batch) DeleteTable(f Family, name string) {
	b.add(unix.NFT_MSG_DELTABLE, 0, f, nlsock.String(unix.NFTA_TABLE_NAME, name))
}

// FlushChain deletes a chain's rules.
func (b *Batch) FlushChain(f Family, table, chain string) {
	b.add(unix.NFT_MSG_DELRULE, 0, f,
		nlsock.String(unix.NFTA_RULE_TABLE, table), nlsock.String(unix.NFTA_RULE_CHAIN, chain))
}

// DeleteChain deletes a chain that nothing jumps to, with its rules.
func (b *Batch) DeleteChain(f Family, table, chain string) {
	b.FlushChain(f, table, chain)
	b.add(unix.NFT_MSG_DELCHAIN, 0, f,
		nlsock.String(unix.NFTA_CHAIN_TABLE, table), nlsock.String(unix.NFTA_CHAIN_NAME, chain))
}

// Commit makes the changes of the batches, in one transaction.
func (c *Conn) Commit(batches ...Batch) error {
	header := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	size := 2 * (unix.NLMSG_HDRLEN + len(header))
	for _, b := range batches {
		size += len(b)
	}
	messages := nlsock.Append(make([]byte, 0, size), unix.NFNL_MSG_BATCH_BEGIN, 0, header)
	for _, b := range batches {
		messages = append(messages, b...)
	}
	if err := c.socket.Write(nlsock.Append(messages, unix.NFNL_MSG_BATCH_END, 0, header)); err != nil {
		return fmt.Errorf("writing to nftables: %w", err)
	}
	return nil
}
