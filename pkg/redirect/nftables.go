package redirect

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	netlinkTimeout = 5 * time.Second
	// A batch is one write, and each of its messages is answered. With the default buffers, a long
	// list would be refused, or installed and then reported as failed.
	netlinkBuffer = 8 << 20
	// A message's elements share a 16-bit length.
	elementsPerMessage = 1000
)

// upstreamTables are the tables of Istio's own CNI component, in family inet.
var upstreamTables = []string{
	"istio-proxy-nat", "istio-proxy-mangle", "istio-proxy-raw",
	"istio-ambient-nat", "istio-ambient-mangle", "istio-ambient-raw",
}

// An nftConn talks to nf_tables in the namespace where it was opened. After a failed batch its
// socket may hold stale answers, so it must be closed.
type nftConn struct {
	*nftables.Conn
	socket *netlink.Conn
}

func dialNftables() (*nftConn, error) {
	c := &nftConn{}
	var err error
	c.Conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		return socket.SetDeadline(time.Now().Add(netlinkTimeout))
	}))
	if err != nil {
		return nil, fmt.Errorf("connecting to nftables: %w", err)
	}
	return c, nil
}

func (c *nftConn) close() {
	if c != nil {
		_ = c.CloseLasting()
	}
}

func (c *nftConn) commit() error {
	err := errors.Join(c.socket.SetDeadline(time.Now().Add(netlinkTimeout)), c.socket.SetReadBuffer(netlinkBuffer), c.socket.SetWriteBuffer(netlinkBuffer))
	if err = cmp.Or(err, c.Flush()); err != nil {
		return fmt.Errorf("writing to nftables: %w", err)
	}
	return nil
}

// get asks for one object. The library lacks the generation, and hides ENOENT for a chain.
func (c *nftConn) get(kind int, f nftables.TableFamily, attrs ...netlink.Attribute) ([]netlink.Message, error) {
	data, err := netlink.MarshalAttributes(attrs)
	if err = cmp.Or(err, c.socket.SetDeadline(time.Now().Add(netlinkTimeout))); err != nil {
		return nil, err
	}
	return c.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request},
		Data:   append([]byte{byte(f), unix.NFNETLINK_V0, 0, 0}, data...),
	})
}

// generation counts the namespace's nftables commits, those of iptables-nft too. It starts at 1.
func (c *nftConn) generation() (uint32, error) {
	replies, err := c.get(unix.NFT_MSG_GETGEN, 0)
	if err != nil {
		return 0, fmt.Errorf("reading nftables: %w", err)
	}
	for _, reply := range replies {
		attrs, _ := netlink.UnmarshalAttributes(reply.Data[4:])
		for _, attr := range attrs {
			if attr.Type == unix.NFTA_GEN_ID {
				return binary.BigEndian.Uint32(attr.Data), nil
			}
		}
	}
	return 0, errors.New("reading nftables: the kernel gave no generation")
}

// hasChain asks by name, since a node can hold too many of kube-proxy's chains to list.
func (c *nftConn) hasChain(t *nftables.Table, name string) (bool, error) {
	_, err := c.get(unix.NFT_MSG_GETCHAIN, t.Family,
		netlink.Attribute{Type: unix.NFTA_CHAIN_TABLE, Data: []byte(t.Name + "\x00")},
		netlink.Attribute{Type: unix.NFTA_CHAIN_NAME, Data: []byte(name + "\x00")})
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

func (t *nftTable) chain(s slot) *nftables.Chain {
	c := &nftables.Chain{Table: &t.Table, Name: s.table + "-" + s.hook, Type: nftables.ChainTypeFilter}
	c.Hooknum = choose(s.hook == "output", nftables.ChainHookOutput, nftables.ChainHookPrerouting)
	switch s {
	case rawIn, rawOut:
		c.Priority = nftables.ChainPriorityRaw
	case mangleIn:
		c.Priority = nftables.ChainPriorityMangle
	case mangleOut:
		c.Type, c.Priority = nftables.ChainTypeRoute, nftables.ChainPriorityMangle
	case natIn, natOut:
		c.Type, c.Priority = nftables.ChainTypeNAT, nftables.ChainPriorityNATDest
	case natPost:
		// The kernel allows no NAT chain before -199, so other programs' rules come after ours.
		c.Type, c.Hooknum, c.Priority = nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(-199)
	}
	return c
}

// write replaces the table in one batch. A new pod gets additions alone, since closing the socket
// after a deletion waits for an RCU grace period.
func (c *nftConn) write(t *nftTable, exists bool) error {
	if exists {
		c.DelTable(&t.Table)
	}
	c.AddTable(&t.Table)
	for _, set := range t.sets {
		if err := c.AddSet(&set.Set, nil); err != nil {
			return err
		}
		for elements := range slices.Chunk(set.elements, elementsPerMessage) {
			if err := c.SetAddElements(&set.Set, elements); err != nil {
				return err
			}
		}
	}
	for _, s := range slots {
		if len(t.chains[s]) == 0 {
			continue
		}
		chain := c.AddChain(t.chain(s))
		for _, r := range t.chains[s] {
			c.AddRule(&nftables.Rule{Table: &t.Table, Chain: chain, Exprs: r.exprs, UserData: r.comment()})
		}
	}
	return c.commit()
}

func (r nftRule) comment() []byte { return userdata.AppendString(nil, userdata.TypeComment, r.tag) }

// matches reports whether the kernel's table, which exists, is t.
func (c *nftConn) matches(t *nftTable) (bool, error) {
	for _, s := range slots {
		if ok, err := c.chainMatches(t.chain(s), t.chains[s]); !ok {
			return false, err
		}
	}
	order := func(a, b nftables.SetElement) int {
		return cmp.Or(bytes.Compare(a.Key, b.Key), choose(a.IntervalEnd, 0, 1)-choose(b.IntervalEnd, 0, 1))
	}
	// The sets exist, since the rules refer to them.
	for _, set := range t.sets {
		have, err := c.GetSetElements(&set.Set)
		if err != nil || slices.CompareFunc(slices.SortedFunc(slices.Values(have), order), slices.SortedFunc(slices.Values(set.elements), order), order) != 0 {
			return false, err
		}
	}
	return true, nil
}

func (c *nftConn) chainMatches(want *nftables.Chain, rules []nftRule) (bool, error) {
	exists, err := c.hasChain(want.Table, want.Name)
	if err != nil || !exists || len(rules) == 0 {
		return err == nil && !exists && len(rules) == 0, err
	}
	have, err := c.ListChain(want.Table, want.Name)
	if err != nil || have.Hooknum == nil || *have.Hooknum != *want.Hooknum || *have.Priority != *want.Priority ||
		have.Type != want.Type || *have.Policy != nftables.ChainPolicyAccept {
		return false, err
	}
	found, err := c.GetRules(want.Table, want)
	return err == nil && slices.EqualFunc(found, rules, func(a *nftables.Rule, b nftRule) bool { return bytes.Equal(a.UserData, b.comment()) }), err
}

func (c *nftConn) deleteTables(tables []*nftables.Table) error {
	for _, t := range tables {
		c.DelTable(t)
	}
	return c.commit()
}
