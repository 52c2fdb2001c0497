// Package netfilter keeps the packet rules of one network namespace as wanted, in whichever back end.
//
// Reading the rules is costly, so it reads them only when somebody has written any since they were last
// found right. After a write of its own it counts the kernel's commits, and reads the rules back at once
// only if somebody else has written too. Otherwise the next Check reads them back, so that a burst of new
// pods does not pay for that.
package netfilter

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/ipt"
	"istio-cni/pkg/redirect/nft"
	"istio-cni/pkg/rules"
)

// ErrContested says that somebody undid each of several writes at once.
var ErrContested = errors.New("something else keeps changing the rules")

const (
	// MaxWrites limits the attempts of one call.
	MaxWrites = 3
	// largeLegacyPeriod is how often legacy tables that are too large to copy are listed all the same.
	largeLegacyPeriod = time.Minute
)

// Config says where and how a Syncer keeps rules.
type Config struct {
	NS      *netns.NS
	Scope   rules.Scope
	Backend rules.Backend
	// CrossIPv6 puts the IPv6 rules into the other flavour of iptables than Backend. Only a hand-back needs that.
	CrossIPv6 bool
	// Protect asks for rules that nobody else can change, where the back end can.
	Protect bool
	// LockFile is the node's xtables.lock, for the host.
	LockFile string
	// IgnorePortID, if set, names a socket whose writes bring no notification.
	IgnorePortID uint32
}

// Mode says whether a call may write.
type Mode uint8

// The modes.
const (
	Check Mode = iota
	Apply
)

// A Result is what a call found and did.
type Result struct {
	Drift rules.Drift
	// Read and Wrote say whether the rules were read and written.
	Read, Wrote bool
	// Pristine says that nobody had ever written a rule in the namespace.
	Pristine bool
	// Outbound and Inbound say that rules of ours, for whatever capture, were redirecting such connections.
	Outbound, Inbound bool
}

// State describes the rules, as of the last call.
type State struct {
	// Backend is the one in use. It is iptables if the pod's own rules stood ahead of Istio's there.
	Backend rules.Backend
	// OwnNAT says that the pod has NAT rules of its own.
	OwnNAT bool
	// OwnFirst says that a rule of the pod's stands ahead of ours, in any table of iptables.
	OwnFirst bool
	// Protected says that no other process can change the rules.
	Protected bool
	// Unprotected says why they are not protected, if Protect was asked for.
	Unprotected string
	// OtherOwner says that another process, such as the agent before this one, has the table for now.
	OtherOwner bool
	// Watched says that every change to the rules brings a notification. Legacy iptables sends none.
	Watched bool
}

// A Syncer reads and writes the rules of one namespace, where the calling thread must be. It is not safe for concurrent
// use. Between calls it holds one socket, and a second for a protected table.
type Syncer struct {
	config Config
	table  nft.Store
	feed   *Feed
	state  State

	// verified says that the rules were right when the feed was last drained and legacy was read.
	verified   bool
	verifiedAt time.Time
	legacy     ipt.Legacy
	// onlyCounted says that this rests on the count of commits after our own write, which is not enough for Check.
	onlyCounted bool
	// knowsOrder says that our NAT chains have been seen or made to run first, so that losing that place is drift.
	knowsOrder bool
	// stayed says that the rules were last found right, or written, in another back end than the configured one.
	stayed bool
}

// Configure must come before any other call, and may be repeated.
func (s *Syncer) Configure(c Config) {
	if c == s.config {
		return
	}
	s.config, s.verified, s.stayed = c, false, false
	s.state.Backend = c.Backend
	s.table.Scope, s.table.Protect = c.Scope, c.Protect
	if s.table.Conn == nil {
		s.table.Conn = nft.NewConn()
	}
}

// Invalidate must be called when the target changes.
func (s *Syncer) Invalidate() { s.verified = false }

// Feed returns the subscription that tells of others' writes. It is nil before the first Sync,
// and on a kernel without nf_tables.
func (s *Syncer) Feed() *Feed { return s.feed }

// State makes no system call.
func (s *Syncer) State() State {
	state := s.state
	state.Watched = s.feed != nil && state.Backend != rules.IptablesLegacy
	return state
}

// Close closes the sockets. The rules stay, and the Syncer may be configured again.
func (s *Syncer) Close() {
	s.feed.Close()
	s.table.Close()
	*s = Syncer{state: State{Backend: s.state.Backend, OwnNAT: s.state.OwnNAT, OwnFirst: s.state.OwnFirst}}
}

// Sync says how the rules differ from the target and, in mode Apply, makes them equal.
func (s *Syncer) Sync(ctx context.Context, target Target, mode Mode) (result Result, err error) {
	if mode == Check && s.onlyCounted {
		s.verified = false
	}
	untouched, err := s.untouched()
	if untouched || err != nil {
		return result, err
	}
	defer s.table.Conn.Close()
	s.verified = false
	for writes := 0; ; writes++ {
		snap, err := s.takeSnapshot(ctx, target, mode)
		if err != nil {
			return result, err
		}
		if writes == 0 {
			result = Result{Drift: snap.drift, Read: true, Pristine: snap.stamp.pristine()}
			result.Outbound, result.Inbound = snap.outbound, snap.inbound
		}
		s.updateState(snap.diff, target)
		if !snap.hasWork() {
			s.markVerified(snap.stamp)
			return result, nil
		}
		if mode == Check {
			return result, nil
		}
		if writes == MaxWrites {
			return result, ErrContested
		}
		done, err := s.write(ctx, snap)
		result.Wrote = true
		s.updateState(snap.diff, target)
		// These come when somebody has deleted or made a table since we read the rules, and for a missing module.
		raced := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EEXIST)
		if done || err != nil && (!raced || writes == MaxWrites-1) {
			return result, err
		}
	}
}

// untouched reports whether the rules were found right, and nobody has written any since.
func (s *Syncer) untouched() (bool, error) {
	if !s.verified || s.feed.Pending() {
		return false, nil
	}
	if s.state.Backend != rules.IptablesLegacy {
		// What others keep in legacy tables matters only once it adds or removes a rule.
		now, err := ipt.ReadLegacy(s.config.Scope, ipt.Shape)
		return err == nil && now.Shape == s.legacy.Shape, err
	}
	now, err := ipt.ReadLegacy(s.config.Scope, ipt.Contents)
	overdue := now.Large && time.Since(s.verifiedAt) > largeLegacyPeriod
	return err == nil && now == s.legacy && !overdue, err
}

// markVerified notes that the rules were right at that stamp.
func (s *Syncer) markVerified(at stamp) {
	s.onlyCounted = false
	// Nothing tells us when another owner lets go of the table, so each call has to read it.
	_, obstacle := s.table.Protection()
	s.verified = !errors.Is(obstacle, nft.ErrOtherOwner)
	s.verifiedAt, s.legacy = time.Now(), at.legacy
	s.stayed = s.state.Backend != s.config.Backend
}

// write makes the changes that a snapshot calls for. It reports whether the kernel's counters show that
// nobody else has written since the snapshot was taken.
func (s *Syncer) write(ctx context.Context, snap *snapshot) (done bool, err error) {
	count, err := snap.apply(ctx)
	s.knowsOrder = s.knowsOrder || err == nil
	// Subscribing only now spares the kernel a copy of each rule of a pod's first write.
	if err := errors.Join(err, s.subscribe(snap.stamp)); err != nil {
		return false, err
	}
	s.feed.Drain()
	after, err := s.readStamp()
	if err != nil || after.generation != snap.stamp.generation+count.Commits {
		return false, err
	}
	if !snap.touchesLegacy() && after.legacy == snap.stamp.legacy {
		s.markVerified(after)
		s.onlyCounted = true
		s.table.KeptOrderUntil(after.generation)
		return true, nil
	}
	// Legacy iptables counts no writes. In new tables the count of rules will do until the next call
	// reads them back.
	return snap.stamp.legacy.Shape == 0 && after.legacy.Entries == count.LegacyEntries && count.LegacyEntries > 0, nil
}

func (s *Syncer) subscribe(at stamp) (err error) {
	if s.feed != nil || !at.hasNftables() {
		return nil
	}
	s.feed, err = Subscribe(NftablesTopic)
	if err == nil && s.config.IgnorePortID != 0 {
		err = s.feed.Ignore(s.config.IgnorePortID)
	}
	return err
}

func (s *Syncer) updateState(d diff, target Target) {
	owned, obstacle := s.table.Protection()
	s.state = State{Backend: d.backend, OwnNAT: d.ownNAT, OwnFirst: d.ownFirst}
	s.state.Protected = owned && d.backend == rules.Nftables
	s.state.OtherOwner = errors.Is(obstacle, nft.ErrOtherOwner)
	if !s.config.Protect || s.state.Protected || !target.wantsRules() {
		return
	}
	switch {
	case d.backend != s.config.Backend:
		s.state.Unprotected = "the pod stays on iptables, where its own rules come first"
	case d.backend != rules.Nftables:
		s.state.Unprotected = ErrNotNftables.Error()
	case obstacle != nil:
		s.state.Unprotected = obstacle.Error()
	default:
		s.state.Unprotected = "the table has not been taken yet"
	}
}

// ErrNotNftables says why rules in iptables are never protected.
var ErrNotNftables = errors.New("only the nftables back end can protect rules")
