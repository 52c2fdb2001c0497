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
	Write(ctx context.Context, want *rules.Set) (rules.Receipt, error)
	Clear(ctx context.Context, want *rules.Set) (rules.Receipt, error)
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

func (k *Keeper) readStamp() (s stamp, err error) {
	s.legacy, err = ipt.ReadLegacy(k.config.Scope, ipt.Contents)
	if err != nil {
		return s, err
	}
	s.generation, err = k.table.Conn.Generation()
	if lacksNftables(err) && k.config.Backend == rules.IptablesLegacy {
		return s, nil
	}
	return s, err
}

func lacksNftables(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)
}

// stores returns the back ends that the kernel has.
func (k *Keeper) stores(s stamp) map[rules.Backend]store {
	iptables := func(flavour ipt.Flavour) store {
		return &ipt.Store{Flavour: flavour, Scope: k.config.Scope, LockFile: k.config.LockFile}
	}
	all := map[rules.Backend]store{rules.IptablesLegacy: iptables(s.legacy)}
	if s.hasNftables() {
		all[rules.Nftables] = &k.table
		all[rules.IptablesNft] = iptables(ipt.Nft{Conn: k.table.Conn, NS: k.config.NS})
	}
	return all
}

// A look is one reading of all the back ends.
type look struct {
	judgement
	// stamp is from before the reading, so a write in between shows as a new one.
	stamp    stamp
	stores   map[rules.Backend]store
	want     *rules.Set
	findings []finding
}

func (k *Keeper) look(ctx context.Context, target Target, mode Mode) (l *look, err error) {
	l = &look{want: &rules.Set{}}
	k.feed.Drain()
	if l.stamp, err = k.readStamp(); err != nil {
		return nil, err
	}
	isFirstWrite := mode == Apply && target.wantsRules() && l.stamp.pristine()
	if k.feed == nil && !isFirstWrite {
		if err := k.subscribe(l.stamp); err != nil {
			return nil, err
		}
		if l.stamp, err = k.readStamp(); err != nil {
			return nil, err
		}
	}
	if err := k.read(ctx, l, target); err != nil {
		return nil, err
	}
	if !target.wantsRules() {
		l.judgement = judgeRemoval(k.config.Backend, l.findings)
		return l, nil
	}
	l.judgement = judge(k.config.Backend, k.config.Scope, l.findings)
	if l.stores[l.backend] == nil {
		return nil, fmt.Errorf("%q is not a back end", l.backend)
	}
	isRight := func(f finding) bool { return f.Ours && f.match == rules.InPlace }
	if k.stayed && l.drift == rules.Foreign && slices.ContainsFunc(l.findings, isRight) {
		// The pod has dropped the rule that kept ours in that back end.
		l.drift = rules.Outdated
	}
	k.knowsOrder = k.knowsOrder || !l.write
	return l, nil
}

func (k *Keeper) read(ctx context.Context, l *look, target Target) error {
	l.stores = k.stores(l.stamp)
	if target.wantsRules() {
		l.want = target.Rules()
	}
	if l.stamp.pristine() {
		k.table.Reset()
		return nil
	}
	for _, backend := range backends {
		s := l.stores[backend]
		if s == nil {
			continue
		}
		holding, err := s.Read(ctx, l.want)
		if err != nil {
			return err
		}
		f := finding{backend: backend, Holding: holding, match: rules.Changed}
		if f.Ours && target.wantsRules() {
			if f.match, err = compare(s, target, l.want); err != nil {
				return err
			}
		}
		if f.Outranked && f.match == rules.InPlace {
			// After a restart, our chains may well have been first all along.
			f.match = rules.Outdated
			if k.knowsOrder {
				f.match = rules.Changed
			}
		}
		l.findings = append(l.findings, f)
	}
	return nil
}

// compare tries each form that the wanted rules may have.
func compare(s store, target Target, want *rules.Set) (rules.Drift, error) {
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
			matches, err := s.Matches(candidate)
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

// carryOut puts the new rules in before any others come out.
func (l *look) carryOut(ctx context.Context) (total rules.Receipt, err error) {
	if l.write {
		if total, err = l.stores[l.backend].Write(ctx, l.want); err != nil {
			return total, err
		}
	}
	for _, backend := range l.clear {
		receipt, err := l.stores[backend].Clear(ctx, l.want)
		if err != nil {
			return total, err
		}
		total = total.Plus(receipt)
	}
	return total, nil
}

func (l *look) touchesLegacy() bool {
	return l.write && l.backend == rules.IptablesLegacy || slices.Contains(l.clear, rules.IptablesLegacy)
}

// Captures reports whether any back end has the wanted rules in any format, or Istio's. It also takes
// any other rules of ours that alike approves of. It changes nothing, not even what the Keeper knows.
func (k *Keeper) Captures(ctx context.Context, target Target, alike func(rules.Holding) bool) (captures bool, err error) {
	defer k.table.Conn.Close()
	l := &look{want: &rules.Set{}}
	if l.stamp, err = k.readStamp(); err != nil {
		return false, err
	}
	err = k.read(ctx, l, target)
	if slices.ContainsFunc(l.findings, func(f finding) bool { return f.captures() || alike(f.Holding) }) {
		return true, nil
	}
	return false, err
}

// Dump describes what each back end holds, in a section that it gets from the caller.
func (k *Keeper) Dump(ctx context.Context, section func(title string, fill func(io.Writer) error)) error {
	defer k.table.Conn.Close()
	now, err := k.readStamp()
	if err != nil {
		return err
	}
	stores := k.stores(now)
	for _, backend := range backends {
		if s := stores[backend]; s != nil {
			section(string(backend), func(w io.Writer) error { return s.Dump(ctx, w) })
		}
	}
	return nil
}
