package ipt

import (
	"context"
	"errors"
	"io"

	"istio-cni/pkg/rules"
)

// A Flavour is the kernel's side of iptables-nft or iptables-legacy. It answers, without starting a
// program, what can be told that way.
type Flavour interface {
	name() rules.Backend
	// quickCheck says whether a family is worth listing.
	quickCheck(scope rules.Scope, f rules.Family) (summary, error)
	// list fills in a listing.
	list(ctx context.Context, l *listing, f rules.Family) error
	// flushUnreadable empties the mesh's chains of what iptables cannot read. Its commits are not counted, so the
	// rules are read back afterwards.
	flushUnreadable(scope rules.Scope, f rules.Family) error
	// dropEmpty deletes those of the tables that hold nothing, and returns how many commits that took.
	dropEmpty(f rules.Family, tables []rules.Table) (uint32, error)
	// countOf says how far a script advances the kernel's counters.
	countOf(s script) rules.WriteCount
}

// A summary is what can be told of one family at little cost.
type summary struct {
	// occupied says that there may be chains of the mesh's. If there are none, hasNAT is all there is to know.
	occupied, hasNAT bool
	// unreadable says that those chains hold more than we ever write, or are switched off.
	unreadable bool
}

// markers returns chains of which every table that we or Istio write has one.
func markers(scope rules.Scope) []string {
	if scope == rules.OnHost {
		return []string{rules.NATPost.IptablesChain()}
	}
	return []string{"ISTIO_OUTPUT", "ISTIO_PRERT", "ISTIO_INBOUND", "ISTIO_DROP"}
}

// A Store is one flavour's rules in one namespace, where the calling thread must be. Before a Read,
// it takes the namespace to be empty.
type Store struct {
	// IPv4 and IPv6 differ only in a hand-back.
	IPv4, IPv6 Flavour
	Scope      rules.Scope
	// LockFile is the node's xtables.lock, for the host.
	LockFile string

	listings map[rules.Family]*listing
}

func (s *Store) flavour(f rules.Family) Flavour {
	if f == rules.IPv4 {
		return s.IPv4
	}
	return s.IPv6
}

// Read says what the namespace holds. The wanted rules tell which of the rules for single interfaces are Istio's.
func (s *Store) Read(ctx context.Context, want *rules.Set) (h rules.Holding, err error) {
	s.listings = map[rules.Family]*listing{}
	for _, f := range rules.DualStack.Families() {
		seen, err := s.flavour(f).quickCheck(s.Scope, f)
		if err != nil {
			return h, err
		}
		if !seen.occupied {
			h.OwnNAT = h.OwnNAT || seen.hasNAT
			continue
		}
		l := newListing(s.Scope, want)
		l.unreadable = seen.unreadable
		if !seen.unreadable {
			err = s.flavour(f).list(ctx, l, f)
		}
		if refused(err) && s.Scope == rules.InPod {
			l.unreadable, err = true, nil
		}
		if err != nil {
			return h, err
		}
		l.finish()
		s.listings[f] = l
		h = merge(h, l.holding(), f)
	}
	return h, nil
}

// merge adds a family to the holding of those before it. IPv4 comes first, and always has rules.
func merge(all, one rules.Holding, f rules.Family) rules.Holding {
	all.Present = all.Present || one.Present
	all.Ours = all.Ours || one.Ours
	all.Istio = (all.Istio || one.Istio) && !all.Ours
	all.OwnNAT = all.OwnNAT || one.OwnNAT
	all.OwnFirst = all.OwnFirst || one.OwnFirst
	if f == rules.IPv4 {
		all.Outbound, all.Inbound = one.Outbound, one.Inbound
	} else if one.Present {
		all.Outbound, all.Inbound = all.Outbound && one.Outbound, all.Inbound && one.Inbound
	}
	return all
}

func (s *Store) listing(f rules.Family, want *rules.Set) *listing {
	if l := s.listings[f]; l != nil {
		return l
	}
	return newListing(s.Scope, want)
}

// Matches reports whether the mesh's chains, as of the last Read, are exactly want.
func (s *Store) Matches(want *rules.Set) (bool, error) {
	r := rules.Rendered(want, render)
	if r.err != nil {
		return false, nil
	}
	for _, f := range rules.DualStack.Families() {
		have := s.listing(f, want)
		if have.unreadable || len(scriptFor(have, r.chains[f]).tables) > 0 {
			return false, nil
		}
	}
	return true, nil
}

// Write replaces our chains and Istio's with want.
func (s *Store) Write(ctx context.Context, want *rules.Set) (rules.WriteCount, error) {
	r := rules.Rendered(want, render)
	if r.err != nil {
		return rules.WriteCount{}, r.err
	}
	count, _, err := s.restore(ctx, want, r.chains)
	return count, err
}

// Clear removes our chains and Istio's, which want replaces in another back end.
func (s *Store) Clear(ctx context.Context, want *rules.Set) (rules.WriteCount, error) {
	count, changed, err := s.restore(ctx, want, nil)
	if err != nil || s.Scope == rules.OnHost {
		return count, err
	}
	for f, tables := range changed {
		commits, err := s.flavour(f).dropEmpty(f, tables)
		if err != nil {
			return count, err
		}
		count.Commits += commits
	}
	return count, nil
}

// restore runs the families side by side, since each spends most of its time waiting for the kernel.
func (s *Store) restore(
	ctx context.Context, want *rules.Set, chains map[rules.Family][]renderedChain,
) (count rules.WriteCount, changed map[rules.Family][]rules.Table, err error) {
	changed = map[rules.Family][]rules.Table{}
	var commands []command
	for _, f := range rules.DualStack.Families() {
		have := s.listing(f, want)
		if have.unreadable {
			if err := s.flavour(f).flushUnreadable(s.Scope, f); err != nil {
				return count, nil, err
			}
			have = newListing(s.Scope, want)
			if err := s.flavour(f).list(ctx, have, f); err != nil {
				return count, nil, err
			}
			have.finish()
		}
		script := scriptFor(have, chains[f])
		if len(script.tables) == 0 {
			continue
		}
		path, err := Find(ctx, s.flavour(f).name(), f, "-restore")
		if err != nil {
			return count, nil, err
		}
		commands = append(commands,
			command{path: path, args: []string{"--wait", "--noflush"}, stdin: script.text, lockFile: s.LockFile})
		changed[f] = script.tables
		count = count.Plus(s.flavour(f).countOf(script))
	}
	var waits []func() error
	for _, c := range commands {
		waits = append(waits, start(ctx, c))
	}
	for _, wait := range waits {
		err = errors.Join(err, wait())
	}
	return count, changed, err
}

// Dump prints the families that have chains of the mesh's or NAT rules, until w fails.
func (s *Store) Dump(ctx context.Context, w io.Writer) error {
	for _, f := range rules.DualStack.Families() {
		seen, err := s.flavour(f).quickCheck(s.Scope, f)
		if err == nil && !seen.unreadable && (seen.occupied || seen.hasNAT) {
			err = save(ctx, s.flavour(f).name(), f, w)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func save(ctx context.Context, flavour rules.Backend, f rules.Family, w io.Writer, args ...string) error {
	path, err := Find(ctx, flavour, f, "-save")
	if err != nil {
		return err
	}
	return start(ctx, command{path: path, args: args, stdout: w})()
}
