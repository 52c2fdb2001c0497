package redirect

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/netns"
)

// A kernel reads and writes one namespace. Its sockets stay open between operations, since opening
// them costs more than a check does, and closing one after a deletion blocks for milliseconds.
type kernel struct {
	route *netlink.Handle
	// nft is nil until readStamp, and after it on a kernel without nf_tables.
	nft *nftConn
	// legacyIstio says which families' legacy tables held Istio's chains at the last readStamp.
	legacyIstio []family
	legacyInUse bool
	// host says that the namespace is the node's.
	host bool
	// lockFile is what legacy iptables locks. If it is empty, that is the namespace itself, so pods go in parallel.
	lockFile string
}

// do runs f on a thread inside ns, which must be the same each time.
func (k *kernel) do(ns *netns.NS, f func() error) error {
	err := ns.Do(func() (err error) {
		if k.route == nil {
			if k.route, err = netlink.NewHandle(unix.NETLINK_ROUTE); err == nil {
				err = k.route.SetSocketTimeout(netlinkTimeout)
			}
		}
		if err != nil {
			return fmt.Errorf("connecting to rtnetlink: %w", err)
		}
		return f()
	})
	if err != nil {
		// The sockets may hold stale answers.
		k.close()
	}
	return err
}

func (k *kernel) close() {
	if k.route != nil {
		k.route.Close()
	}
	k.nft.close()
	k.route, k.nft = nil, nil
}

// inside is for a single operation.
func inside(ns *netns.NS, f func(*kernel) error) error {
	var k kernel
	defer k.close()
	return k.do(ns, func() error { return f(&k) })
}

// A stamp changes whenever a namespace's packet rules do. It is far cheaper to read than they are.
type stamp struct {
	generation uint32
	legacy     uint32
}

// pristine reports that nobody has ever written a rule in the namespace.
func (s stamp) pristine() bool { return s.generation <= 1 && s.legacy == 0 }

func (k *kernel) readStamp(b Backend) (s stamp, err error) {
	k.legacyIstio = nil
	for _, f := range familiesWith(true) {
		tables, inUse, err := legacyTables(f)
		if err != nil {
			return s, err
		}
		if len(tables) > 0 {
			s.legacy = crc32.Update(s.legacy, crc32.IEEETable, tables)
		}
		if slices.ContainsFunc(k.markers(), func(chain string) bool { return bytes.Contains(tables, []byte(chain+"\x00")) }) {
			k.legacyIstio = append(k.legacyIstio, f)
		}
		k.legacyInUse = k.legacyInUse || inUse
	}
	if k.nft == nil {
		k.nft, err = dialNftables()
	}
	if err == nil {
		s.generation, err = k.nft.generation()
	}
	if err != nil {
		if b != IptablesLegacy {
			return s, err
		}
		k.nft.close()
		k.nft = nil
	}
	return s, nil
}

// A survey says where a namespace holds rules of ours or of Istio's.
type survey struct {
	ours     *nftables.Table
	upstream []*nftables.Table
	xtables  []xtables
}

// markers returns chains of which every table that we or Istio write with iptables has one.
func (k *kernel) markers() []string {
	return choose(k.host, []string{"ISTIO_POSTRT"}, []string{"ISTIO_OUTPUT", "ISTIO_PRERT", "ISTIO_INBOUND", "ISTIO_DROP"})
}

func (k *kernel) survey() (s survey, err error) {
	s.xtables = each(k.legacyIstio, func(f family) xtables { return xtables{IptablesLegacy, f} })
	if k.nft == nil {
		return s, nil
	}
	tables, err := k.nft.ListTables()
	if err != nil {
		return s, fmt.Errorf("listing nftables: %w", err)
	}
	for _, t := range tables {
		inet, x := t.Family == nftables.TableFamilyINet, xtables{IptablesNft, family(t.Family)}
		switch {
		case inet && t.Name == nftTableOf(k.host).Name:
			s.ours = t
		case inet && slices.Contains(upstreamTables, t.Name):
			s.upstream = append(s.upstream, t)
		case (x.family == ipv4 || x.family == ipv6) && slices.Contains(iptablesTables, t.Name):
			for _, name := range k.markers() {
				if found, err := k.nft.hasChain(t, name); err != nil {
					return s, fmt.Errorf("reading nftables: %w", err)
				} else if found && !slices.Contains(s.xtables, x) {
					s.xtables = append(s.xtables, x)
				}
			}
		}
	}
	return s, nil
}

// diff compares the packet rules with rs, after a readStamp, and returns the steps that make them
// equal. The new rules go in before any others come out, so that there is no gap.
func (k *kernel) diff(ctx context.Context, b Backend, rs *ruleset) (drift Drift, steps []func() error, err error) {
	have, err := k.survey()
	if err != nil {
		return "", nil, err
	}
	wanted, oldTables, oldXtables := len(rs.rules) > 0, have.upstream, have.xtables
	var write func() error
	switch {
	case wanted && b == Nftables:
		drift, write, err = k.diffNftables(rs, have.ours)
	case wanted:
		drift, write, err = k.diffIptables(ctx, b, rs, have.xtables)
		oldXtables = slices.DeleteFunc(slices.Clone(oldXtables), func(x xtables) bool { return x.flavour == b })
	}
	if write != nil {
		steps = append(steps, write)
	}
	if have.ours != nil && (!wanted || b != Nftables) {
		oldTables = append(oldTables, have.ours)
	}
	if len(oldTables) > 0 {
		drift, steps = Foreign, append(steps, func() error { return k.nft.deleteTables(oldTables) })
	}
	for _, x := range oldXtables {
		drift, steps = Foreign, append(steps, func() error { return k.clearIptables(ctx, x, rs) })
	}
	return drift, steps, err
}

func (k *kernel) diffNftables(rs *ruleset, have *nftables.Table) (Drift, func() error, error) {
	want := compile(rs)
	write := func() error { return k.nft.write(want, have != nil) }
	if have == nil {
		return Missing, write, nil
	}
	// A flag would be "dormant", which turns the table off.
	if same, err := k.nft.matches(want); err != nil || same && have.Flags == 0 {
		return InPlace, nil, err
	}
	return Changed, write, nil
}

func (k *kernel) diffIptables(ctx context.Context, b Backend, rs *ruleset, occupied []xtables) (Drift, func() error, error) {
	drift, scripts := Missing, map[xtables]string{}
	for _, f := range familiesWith(true) {
		var have listing
		x := xtables{b, f}
		if slices.Contains(occupied, x) {
			var err error
			if have, err = k.list(ctx, x); err != nil {
				return "", nil, err
			}
			if drift != Changed {
				drift = choose(have.upstreams(), Foreign, Changed)
			}
		}
		script, _, err := restoreScript(rs, f, have, rs)
		if err != nil {
			return "", nil, err
		}
		if script != "" {
			scripts[x] = script
		}
	}
	if len(scripts) == 0 {
		return InPlace, nil, nil
	}
	return drift, func() error { return k.restore(ctx, scripts) }, nil
}

// clearIptables removes the rules that rs, in another back end, replaces.
func (k *kernel) clearIptables(ctx context.Context, x xtables, rs *ruleset) error {
	have, err := k.list(ctx, x)
	if err != nil {
		return err
	}
	script, changed, err := restoreScript(&ruleset{}, x.family, have, rs)
	if err = errors.Join(err, k.restore(ctx, map[xtables]string{x: script})); err != nil || x.flavour != IptablesNft || rs.host {
		return err
	}
	// iptables-nft leaves behind the tables that it created for us.
	chains, err := k.nft.ListChainsOfTableFamily(nftables.TableFamily(x.family))
	if err != nil {
		return fmt.Errorf("listing nftables: %w", err)
	}
	for _, c := range chains {
		rules, err := k.nft.GetRules(c.Table, c)
		if err != nil || len(rules) > 0 || c.Policy == nil || *c.Policy != nftables.ChainPolicyAccept {
			changed = slices.DeleteFunc(changed, func(name string) bool { return name == c.Table.Name })
		}
	}
	return k.nft.deleteTables(each(changed, func(name string) *nftables.Table {
		return &nftables.Table{Name: name, Family: nftables.TableFamily(x.family)}
	}))
}

// consistent repeats a read that a concurrent change has spoilt.
func consistent[T any](read func() (T, error)) (value T, err error) {
	for range 10 {
		if value, err = read(); !errors.Is(err, netlink.ErrDumpInterrupted) && !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return value, err
}

func run(steps []func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
