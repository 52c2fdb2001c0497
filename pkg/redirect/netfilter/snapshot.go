package netfilter

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/ipt"
	"istio-cni/pkg/rules"
)

// A store is one back end's rules in the namespace. The other methods go by what Read last found.
type store interface {
	Read(ctx context.Context, want *rules.Set) (rules.Holding, error)
	Matches(want *rules.Set) (bool, error)
	// Write replaces all that we or Istio have there. Clear just removes it.
	Write(ctx context.Context, want *rules.Set) (rules.WriteCount, error)
	Clear(ctx context.Context, want *rules.Set) (rules.WriteCount, error)
	Dump(ctx context.Context, w io.Writer) error
}

var backends = []rules.Backend{rules.Nftables, rules.IptablesNft, rules.IptablesLegacy}

// A stamp changes whenever a namespace's packet rules do. It is far cheaper to read than they are.
type stamp struct {
	generation uint32
	legacy     ipt.Legacy
}

func (s stamp) hasNftables() bool { return s.generation > 0 }
func (s stamp) pristine() bool    { return s.generation <= 1 && s.legacy.Shape == 0 }

func (s *Syncer) readStamp() (at stamp, err error) {
	at.legacy, err = ipt.ReadLegacy(s.config.Scope, ipt.Contents)
	if err != nil {
		return at, err
	}
	at.generation, err = s.table.Conn.Generation()
	if lacksNftables(err) && s.config.Backend == rules.IptablesLegacy {
		return at, nil
	}
	return at, err
}

func lacksNftables(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)
}

// stores returns the back ends that the kernel has.
func (s *Syncer) stores(at stamp) map[rules.Backend]store {
	iptables := func(flavour, other ipt.Flavour) store {
		held := &ipt.Store{IPv4: flavour, IPv6: flavour, Scope: s.config.Scope, LockFile: s.config.LockFile}
		if s.config.CrossIPv6 {
			held.IPv6 = other
		}
		return held
	}
	overNftables := ipt.Nft{Conn: s.table.Conn, NS: s.config.NS}
	all := map[rules.Backend]store{rules.IptablesLegacy: iptables(at.legacy, overNftables)}
	if at.hasNftables() {
		all[rules.Nftables] = &s.table
		all[rules.IptablesNft] = iptables(overNftables, at.legacy)
	}
	return all
}

// A snapshot is one reading of all the back ends, and how that differs from the target.
type snapshot struct {
	diff
	// stamp is from before the reading, so a write in between shows as a new one.
	stamp    stamp
	stores   map[rules.Backend]store
	want     *rules.Set
	findings []finding
}

func (s *Syncer) takeSnapshot(ctx context.Context, target Target, mode Mode) (snap *snapshot, err error) {
	snap = &snapshot{want: &rules.Set{}}
	s.feed.Drain()
	if snap.stamp, err = s.readStamp(); err != nil {
		return nil, err
	}
	isFirstWrite := mode == Apply && target.wantsRules() && snap.stamp.pristine()
	if s.feed == nil && !isFirstWrite {
		if err := s.subscribe(snap.stamp); err != nil {
			return nil, err
		}
		if snap.stamp, err = s.readStamp(); err != nil {
			return nil, err
		}
	}
	if err := s.read(ctx, snap, target); err != nil {
		return nil, err
	}
	if !target.wantsRules() {
		snap.diff = diffForRemoval(s.config.Backend, snap.findings)
		return snap, nil
	}
	snap.diff = diffOf(s.config.Backend, s.config.Scope, snap.findings)
	if snap.stores[snap.backend] == nil {
		return nil, fmt.Errorf("%q is not a back end", snap.backend)
	}
	isRight := func(f finding) bool { return f.Ours && f.match == rules.InPlace }
	if s.stayed && snap.drift == rules.Foreign && slices.ContainsFunc(snap.findings, isRight) {
		// The pod has dropped the rule that kept ours in that back end.
		snap.drift = rules.Outdated
	}
	s.knowsOrder = s.knowsOrder || !snap.write
	return snap, nil
}

func (s *Syncer) read(ctx context.Context, snap *snapshot, target Target) error {
	snap.stores = s.stores(snap.stamp)
	if target.wantsRules() {
		snap.want = target.Rules()
	}
	if snap.stamp.pristine() {
		s.table.Reset()
		return nil
	}
	for _, backend := range backends {
		store := snap.stores[backend]
		if store == nil {
			continue
		}
		holding, err := store.Read(ctx, snap.want)
		if err != nil {
			return err
		}
		f := finding{backend: backend, Holding: holding, match: rules.Changed}
		if f.Ours && target.wantsRules() {
			if f.match, err = compare(store, target, snap.want); err != nil {
				return err
			}
		}
		if f.Outranked && f.match == rules.InPlace {
			// After a restart, our chains may well have been first all along.
			f.match = rules.Outdated
			if s.knowsOrder {
				f.match = rules.Changed
			}
		}
		snap.findings = append(snap.findings, f)
	}
	return nil
}

// compare tries each form that the wanted rules may have.
func compare(held store, target Target, want *rules.Set) (rules.Drift, error) {
	stacks := []rules.Stack{target.Stack}
	if target.KeepIPv6 {
		stacks = append(stacks, rules.DualStack)
	}
	for format := rules.Current; format >= rules.Format1; format-- {
		for _, stack := range stacks {
			candidate := want
			if format != rules.Current || stack != target.Stack {
				candidate = target.build(stack, format)
			}
			matches, err := held.Matches(candidate)
			switch {
			case err != nil:
				return "", err
			case matches && format == rules.Current:
				return rules.InPlace, nil
			case matches:
				return rules.Outdated, nil
			}
		}
	}
	return rules.Changed, nil
}

// apply puts the new rules in before any others come out.
func (snap *snapshot) apply(ctx context.Context) (total rules.WriteCount, err error) {
	if snap.write {
		if total, err = snap.stores[snap.backend].Write(ctx, snap.want); err != nil {
			return total, err
		}
	}
	for _, backend := range snap.clear {
		count, err := snap.stores[backend].Clear(ctx, snap.want)
		if err != nil {
			return total, err
		}
		total = total.Plus(count)
	}
	return total, nil
}

func (snap *snapshot) touchesLegacy() bool {
	return snap.write && snap.backend == rules.IptablesLegacy || slices.Contains(snap.clear, rules.IptablesLegacy)
}

// Captures reports whether any back end has the wanted rules in any format, or Istio's. It also takes
// any other rules of ours that alike approves of. It changes nothing, not even what the Syncer knows.
func (s *Syncer) Captures(
	ctx context.Context, target Target, alike func(rules.Holding) bool,
) (captures bool, err error) {
	defer s.table.Conn.Close()
	snap := &snapshot{want: &rules.Set{}}
	if snap.stamp, err = s.readStamp(); err != nil {
		return false, err
	}
	err = s.read(ctx, snap, target)
	if slices.ContainsFunc(snap.findings, func(f finding) bool { return f.captures() || alike(f.Holding) }) {
		return true, nil
	}
	return false, err
}

// Dump describes what each back end holds, in a section that it gets from the caller.
func (s *Syncer) Dump(ctx context.Context, section func(title string, fill func(io.Writer) error)) error {
	defer s.table.Conn.Close()
	now, err := s.readStamp()
	if err != nil {
		return err
	}
	stores := s.stores(now)
	for _, backend := range backends {
		if store := stores[backend]; store != nil {
			section(string(backend), func(w io.Writer) error { return store.Dump(ctx, w) })
		}
	}
	return nil
}
