package nft

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

const istioAmbientNAT = "istio-ambient-nat"

// istioTables are the tables of Istio's own CNI component, in family inet.
var istioTables = []string{
	"istio-proxy-nat", "istio-proxy-mangle", "istio-proxy-raw",
	istioAmbientNAT, "istio-ambient-mangle", "istio-ambient-raw",
}

// maxListed limits the lists whose length a pod decides.
const maxListed = 1 << 14

// A Store is the nftables of one namespace, where the calling thread must be.
type Store struct {
	Conn  *Conn
	Scope rules.Scope
	// Protect asks for a table that nobody else can change.
	Protect bool

	owner owner
	// These are from the last Read.
	ours  Table
	istio []string
	// firstAt is the generation at which our chains were last known to run first.
	firstAt, generation uint32
}

// Reset stands for a Read where nothing has ever been written.
func (s *Store) Reset() { s.ours, s.istio, s.generation = Table{}, nil, 1 }

// Read says what the namespace holds.
func (s *Store) Read(_ context.Context, want *rules.Set) (h rules.Holding, err error) {
	s.Reset()
	if s.generation, err = s.Conn.Generation(); err != nil {
		return h, err
	}
	if s.ours, err = s.Conn.Table(inet, s.Scope.NftTableName()); err != nil {
		return h, err
	}
	if h.Istio, err = s.readIstio(); err != nil {
		return h, err
	}
	s.owner.observe(s.ours)
	h.Ours = s.ours.Exists
	h.Present = h.Ours || len(s.istio) > 0
	h.Untidy = h.Ours && (len(s.istio) > 0 || s.owner.wantsChange(s.ours, s.Protect))
	if s.Scope == rules.OnHost {
		return h, nil
	}
	if h.Outbound, err = s.redirects(rules.NATOut); err != nil {
		return h, err
	}
	if h.Inbound, err = s.redirects(want.InboundSlot()); err != nil {
		return h, err
	}
	return h, s.readOwnNAT(&h)
}

// readIstio finds Istio's tables, and reports whether they capture.
func (s *Store) readIstio() (captures bool, err error) {
	// A chain that is jumped to has one use for that.
	leastUses := map[string]int{"output": 1, "istio-output": 2}
	if s.Scope == rules.OnHost {
		leastUses = map[string]int{"postrouting": 1}
	}
	for _, name := range istioTables {
		table, err := s.Conn.Table(inet, name)
		if err != nil {
			return false, err
		}
		if !table.Exists {
			continue
		}
		s.istio = append(s.istio, name)
		works := !table.Dormant()
		for chainName, least := range leastUses {
			chain, err := s.Conn.Chain(inet, name, chainName)
			if err != nil {
				return false, err
			}
			works = works && chain.Uses >= least
		}
		captures = captures || works && (name == "istio-proxy-nat" || name == istioAmbientNAT)
	}
	return captures, nil
}

// redirects reports whether one of our chains redirects connections, and holds only our rules.
func (s *Store) redirects(slot rules.Slot) (found bool, err error) {
	if !s.ours.Exists || s.ours.Dormant() {
		return false, nil
	}
	count := 0
	err = s.Conn.listRules(inet, s.Scope.NftTableName(), slot.NftChainName(), func(rule nlsock.Attrs) error {
		count++
		if count > maxListed || rules.DigestOf(commentOf(rule)) == "" {
			return nlsock.ErrTooMany
		}
		names := expressionNames(rule)
		found = found || slices.Contains(names, "redir") || slices.Contains(names, "tproxy")
		return nil
	})
	if errors.Is(err, nlsock.ErrTooMany) {
		return false, nil
	}
	return found, err
}

// readOwnNAT looks for the pod's NAT chains, but for those of iptables-nft, which has a Store of its own.
func (s *Store) readOwnNAT(h *rules.Holding) error {
	count, rival := 0, false
	err := s.Conn.list(unix.NFT_MSG_GETCHAIN, unix.NFPROTO_UNSPEC, func(f Family, a nlsock.Attrs) error {
		count++
		if count > maxListed {
			return nlsock.ErrTooMany
		}
		chain, table := chainOf(a), a.String(unix.NFTA_CHAIN_TABLE)
		isMesh := f == inet && (table == s.Scope.NftTableName() || slices.Contains(istioTables, table))
		if chain.kind != "nat" || chain.Uses == 0 || isMesh {
			return nil
		}
		isIptables := f != inet && table == "nat" && slices.Contains(BuiltinChains, a.String(unix.NFTA_CHAIN_NAME))
		h.OwnNAT = h.OwnNAT || !isIptables
		sharesHook := chain.hook == unix.NF_INET_PRE_ROUTING || chain.hook == unix.NF_INET_LOCAL_OUT
		rival = rival || sharesHook && chain.priority <= rules.FirstNATPriority
		return nil
	})
	if errors.Is(err, nlsock.ErrTooMany) {
		h.OwnNAT, rival, err = true, true, nil
	}
	// Of two chains with one priority the younger runs first, and the kernel does not say which that is.
	h.Outranked = rival && s.generation != s.firstAt
	return err
}

// BuiltinChains are the base chains that iptables-nft makes.
var BuiltinChains = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// Matches reports whether our table, as of the last Read, is exactly want.
func (s *Store) Matches(want *rules.Set) (bool, error) {
	if !s.ours.Exists {
		return false, nil
	}
	return s.Conn.holds(s.Scope.NftTableName(), s.ours, rules.Rendered(want, encode))
}

// Write replaces our table and Istio's with want, in one transaction.
func (s *Store) Write(_ context.Context, want *rules.Set) (rules.WriteCount, error) {
	table := rules.Rendered(want, encode)
	if table.err != nil {
		return rules.WriteCount{}, table.err
	}
	write := func(conn *Conn, flags uint32) error {
		// A new pod gets additions alone, since the kernel needs milliseconds to finish a deletion.
		head := s.deletions()
		head.setTable(inet, s.Scope.NftTableName(), unix.NLM_F_CREATE|unix.NLM_F_EXCL, flags)
		return conn.Commit(head, table.contents)
	}
	if err := s.owner.write(s.Conn, s.Protect, write); err != nil {
		return rules.WriteCount{}, err
	}
	s.firstAt = s.generation + 1
	return rules.WriteCount{Commits: 1}, nil
}

// KeptOrderUntil notes that all commits since the last Read, up to that generation, were our own. None of
// them can have put a chain of the pod's ahead of ours.
func (s *Store) KeptOrderUntil(generation uint32) { s.firstAt = generation }

// Clear deletes our table and Istio's.
func (s *Store) Clear(context.Context, *rules.Set) (rules.WriteCount, error) {
	err := s.owner.write(s.Conn, false, func(conn *Conn, _ uint32) error { return conn.Commit(s.deletions()) })
	return rules.WriteCount{Commits: 1}, err
}

func (s *Store) deletions() (b Batch) {
	if s.ours.Exists {
		b.DeleteTable(inet, s.Scope.NftTableName())
	}
	for _, name := range s.istio {
		b.DeleteTable(inet, name)
	}
	return b
}

// Protection says whether we own the table or, if not, what stands in the way.
func (s *Store) Protection() (owned bool, whyNot error) { return s.owner.owns, s.owner.obstacle() }

// Close gives up the table. Its rules stay.
func (s *Store) Close() { s.owner.close() }
