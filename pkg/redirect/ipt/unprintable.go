package ipt

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/rules"
)

// A pod may put rules into iptables-nft's tables with nft. iptables-save then gives
// up on the whole table, though the mesh's chains are intact and can be listed one by one.

const (
	// unprinted stands for what a rule tests, in a listing.
	unprinted = "-m unprinted"
	// maxListedAlone limits the mesh's chains in such a table, since each takes a program. Istio has up to five.
	maxListedAlone = 32
)

func (n Nft) listPod(ctx context.Context, l *listing, f rules.Family) error {
	err := save(ctx, n.name(), f, l)
	if !refused(err) && !l.partial {
		return err
	}
	*l = *newListing(l.scope, l.want)
	for _, table := range rules.Tables {
		if err := n.listByChain(ctx, l, f, table); err != nil {
			return err
		}
	}
	return nil
}

func (n Nft) listByChain(ctx context.Context, l *listing, f rules.Family, table rules.Table) error {
	path, err := Find(ctx, n.name(), f, "")
	if err != nil {
		return err
	}
	chains, err := n.Conn.Chains(nft.Family(f), string(table))
	if err != nil {
		return err
	}
	l.addLine("*" + string(table))
	for _, name := range slices.Sorted(maps.Keys(chains)) {
		leadsToMesh := name == rules.NATIn.Builtin() || name == rules.NATOut.Builtin()
		if !leadsToMesh && !l.isMeshChain(name) {
			l.current.own += chains[name].Uses
			continue
		}
		if len(l.current.chains) == maxListedAlone {
			return fmt.Errorf("the pod's table %s has too many chains named ISTIO_", table)
		}
		list := command{path: path, args: []string{"-t", string(table), "-S", name}}
		// The first run prints nowhere, since a chain that fails half-way must leave nothing in the listing.
		if leadsToMesh && refused(start(ctx, list)()) {
			err = n.listJumps(l, f, table, name)
		} else {
			list.stdout = l
			err = start(ctx, list)()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// listJumps reads a built-in chain without iptables, as far as it takes to know our jump and its place.
func (n Nft) listJumps(l *listing, f rules.Family, table rules.Table, chain string) error {
	number := 0
	return n.Conn.EachJump(nft.Family(f), string(table), chain, func(jump nft.Jump) error {
		number++
		switch {
		case !l.isMeshChain(jump.To):
			l.addOtherRule(chain, "-A "+chain+" "+unprinted)
		case jump.Always:
			l.addJump(entry{chain: chain, line: "-A " + chain + " -j " + jump.To, number: number})
		default:
			l.addJump(entry{chain: chain, line: "-A " + chain + " " + unprinted + " -j " + jump.To, number: number})
		}
		return nil
	})
}
