package ipt

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/coreos/go-iptables/iptables"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/rules"
)

// Nft is the flavour that keeps its rules in nf_tables, where they can be counted and flushed directly.
type Nft struct {
	Conn *nft.Conn
	NS   *netns.NS
}

func (Nft) name() rules.Backend { return rules.IptablesNft }

func (Nft) countOf(s script) rules.WriteCount {
	return rules.WriteCount{Commits: uint32(len(s.tables))}
}

// eachMeshChain calls visit for each marker chain that exists.
func (n Nft) eachMeshChain(
	scope rules.Scope, f rules.Family, visit func(name rules.Table, table nft.Table, chain string, uses int),
) error {
	for _, name := range rules.Tables {
		table, err := n.Conn.Table(nft.Family(f), string(name))
		if err != nil {
			return err
		}
		if !table.Exists {
			continue
		}
		for _, marker := range markers(scope) {
			chain, err := n.Conn.Chain(nft.Family(f), string(name), marker)
			if err != nil {
				return err
			}
			if chain.Exists {
				visit(name, table, marker, chain.Uses)
			}
		}
	}
	return nil
}

func (n Nft) quickCheck(scope rules.Scope, f rules.Family) (seen summary, err error) {
	err = n.eachMeshChain(scope, f, func(_ rules.Table, table nft.Table, _ string, uses int) {
		seen.occupied = true
		// iptables-save would hold all those rules in memory, which counts as the agent's.
		seen.unreadable = seen.unreadable || table.Dormant() || uses > rules.MaxIptablesRules+1
	})
	if err != nil || scope == rules.OnHost {
		return seen, err
	}
	if seen.occupied {
		unhooked, err := n.unhooked(f)
		seen.unreadable = seen.unreadable || len(unhooked) > 0
		return seen, err
	}
	for _, name := range nft.BuiltinChains {
		chain, err := n.Conn.Chain(nft.Family(f), string(rules.NAT), name)
		if err != nil {
			return seen, err
		}
		seen.hasNAT = seen.hasNAT || chain.Uses > 0
	}
	return seen, nil
}

// unhooked returns the slots of a pod whose built-in chain has been replaced by one that gets no
// packets. iptables-save prints the two alike.
func (n Nft) unhooked(f rules.Family) (slots []rules.Slot, err error) {
	for _, slot := range rules.Slots {
		chain, err := n.Conn.Chain(nft.Family(f), string(slot.Table), slot.Builtin())
		if err != nil {
			return nil, err
		}
		if chain.Exists && !chain.HookedAt(slot.Hook) && slot != rules.NATPost {
			slots = append(slots, slot)
		}
	}
	return slots, nil
}

func (n Nft) flushUnreadable(scope rules.Scope, f rules.Family) error {
	var batch nft.Batch
	woken := map[rules.Table]bool{}
	err := n.eachMeshChain(scope, f, func(name rules.Table, table nft.Table, chain string, _ int) {
		if table.Dormant() && !woken[name] {
			woken[name] = true
			batch.WakeTable(nft.Family(f), string(name))
		}
		batch.FlushChain(nft.Family(f), string(name), chain)
	})
	if err == nil && scope == rules.InPod {
		var unhooked []rules.Slot
		unhooked, err = n.unhooked(f)
		for _, slot := range unhooked {
			batch.DeleteChain(nft.Family(f), string(slot.Table), slot.Builtin())
		}
	}
	if err != nil || len(batch) == 0 {
		return err
	}
	return n.Conn.Commit(batch)
}

// dropEmpty deletes the tables that iptables-nft made for us and would leave behind.
func (n Nft) dropEmpty(f rules.Family, tables []rules.Table) (commits uint32, err error) {
	var batch nft.Batch
	for _, name := range tables {
		table, err := n.Conn.Table(nft.Family(f), string(name))
		if err != nil {
			return 0, err
		}
		idle := 0
		for _, builtin := range nft.BuiltinChains {
			chain, err := n.Conn.Chain(nft.Family(f), string(name), builtin)
			if err != nil {
				return 0, err
			}
			if chain.Accepts && chain.Uses == 0 {
				idle++
			}
		}
		if table.Exists && table.Objects == idle {
			batch.DeleteTable(nft.Family(f), string(name))
		}
	}
	if len(batch) == 0 {
		return 0, nil
	}
	return 1, n.Conn.Commit(batch)
}

// list reads just two chains on the host, since kube-proxy's can be vast.
func (n Nft) list(ctx context.Context, l *listing, f rules.Family) error {
	if l.scope == rules.InPod {
		return n.listPod(ctx, l, f)
	}
	lines, err := listChains(ctx, n.NS, f, rules.NATPost.IptablesChain(), rules.NATPost.Builtin())
	l.addLine("*nat")
	_, _ = l.Write([]byte(strings.Join(lines, "\n") + "\n"))
	return err
}

// NftWorks asks iptables-nft for a chain of the host's, to learn whether the program and the kernel agree.
func NftWorks(ctx context.Context, host *netns.NS) error {
	_, noRestore := Find(ctx, rules.IptablesNft, rules.IPv4, "-restore")
	_, err := listChains(ctx, host, rules.IPv4, rules.NATPost.Builtin())
	return errors.Join(noRestore, err)
}

// listers holds an *iptables.IPTables by path, since making one starts the program.
var listers sync.Map

// listChains lists chains of the nat table. go-iptables takes no context, so it runs in a goroutine,
// which ends when the program does. This flavour waits for no lock.
func listChains(ctx context.Context, ns *netns.NS, f rules.Family, chains ...string) ([]string, error) {
	path, err := Find(ctx, rules.IptablesNft, f, "")
	if err != nil {
		return nil, err
	}
	var lines []string
	list := func() error {
		lister, known := listers.Load(path)
		if !known {
			made, err := iptables.New(iptables.Path(path), iptables.Timeout(int(timeout.Seconds())))
			if err != nil {
				return err
			}
			lister, _ = listers.LoadOrStore(path, made)
		}
		for _, chain := range chains {
			listed, err := lister.(*iptables.IPTables).List(string(rules.NAT), chain)
			if err != nil {
				return err
			}
			lines = append(lines, listed...)
		}
		return nil
	}
	done := make(chan error, 1)
	go func() { done <- ns.Do(list) }()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	select {
	case err := <-done:
		return lines, err
	case <-ctx.Done():
		return nil, fmt.Errorf("%s: %w", path, ctx.Err())
	}
}
