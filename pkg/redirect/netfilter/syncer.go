// Package netfilter keeps the packet rules of one network namespace as wanted, in whichever back end.
//
// It reads the rules only when somebody has written any since they were last found right, and it
// reads its own writes back only when somebody else's may have come between.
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

// Config says where and how a Keeper keeps rules.
type Config struct {
	NS      *netns.NS
	Scope   rules.Scope
	Backend rules.Backend
	// Protect asks for rules that nobody else can change, where the back end can.
	Protect bool
	// LockFile is the node's xtables.lock, for the host.
	LockFile string
	// IgnorePortID, if set, names a socket whose writes are no news.
	IgnorePortID uint32
}

// Mode says whether a call may write.
type Mode uint8

// The modes.
const (
	Check Mode = iota
	Apply
)

// An Outcome is what a call found and did.
type Outcome struct {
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
	// Watched says that every change to the rules brings a notification. Legacy iptables sends none.
	Watched bool
}

// A Keeper looks after one namespace, where the calling thread must be. It is not safe for concurrent
// use. Between calls it holds one socket, and a second for a protected table.
type Keeper struct {
	config Config
	table  nft.Store
	feed   *Feed
	state  State

	// verified says that the rules were right when the feed was last drained and legacy was read.
	verified   bool
	verifiedAt time.Time
	legacy     ipt.Legacy
	// knowsOrder is false until the rules have been read or written once.
	knowsOrder bool
	// stayed says that the rules were last found right in another back end than the configured one.
	stayed bool
}

// Configure must come before any other call, and may be repeated.
func (k *Keeper) Configure(c Config) {
	if c == k.config {
		return
	}
	k.config, k.verified, k.stayed = c, false, false
	k.state.Backend = c.Backend
	k.table.Scope, k.table.Protect = c.Scope, c.Protect
	if k.table.Conn == nil {
		k.table.Conn = nft.NewConn()
	}
}

// Invalidate must be called when the target changes.
func (k *Keeper) Invalidate() { k.verified = false }

// Feed returns the subscription that tells of others' writes. It is nil before the first Converge,
// and on a kernel without nf_tables.
func (k *Keeper) Feed() *Feed { return k.feed }

// State makes no system call.
func (k *Keeper) State() State {
	state := k.state
	state.Watched = k.feed != nil && state.Backend != rules.IptablesLegacy
	return state
}

// Close closes the sockets. The rules stay, and the Keeper may be configured again.
func (k *Keeper) Close() {
	k.feed.Close()
	k.table.Close()
	*k = Keeper{state: State{Backend: k.state.Backend, OwnNAT: k.state.OwnNAT, OwnFirst: k.state.OwnFirst}}
}

// Converge says how the rules differ from the target and, in mode Apply, makes them equal.
func (k *Keeper) Converge(ctx context.Context, target Target, mode Mode) (out Outcome, err error) {
	untouched, err := k.untouched()
	if untouched || err != nil {
		return out, err
	}
	defer k.table.Conn.Close()
	k.verified = false
	for writes := 0; ; writes++ {
		look, err := k.look(ctx, target, mode)
		if err != nil {
			return out, err
		}
		if writes == 0 {
			out = Outcome{Drift: look.drift, Read: true, Pristine: look.stamp.pristine()}
			out.Outbound, out.Inbound = look.outbound, look.inbound
		}
		k.note(look.judgement, target)
		if !look.hasWork() {
			k.trust(look.stamp)
			return out, nil
		}
		if mode == Check {
			return out, nil
		}
		if writes == MaxWrites {
			return out, ErrContested
		}
		done, err := k.write(ctx, look)
		out.Wrote = true
		k.note(look.judgement, target)
		// These come when somebody has deleted or made a table since we looked, and for a missing module.
		raced := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EEXIST)
		if done || err != nil && (!raced || writes == MaxWrites-1) {
			return out, err
		}
	}
}

func (k *Keeper) untouched() (bool, error) {
	if !k.verified || k.feed.Pending() {
		return false, nil
	}
	if k.state.Backend != rules.IptablesLegacy {
		// What others keep in legacy tables matters only once it adds or removes a rule.
		now, err := ipt.ReadLegacy(k.config.Scope, ipt.Shape)
		return err == nil && now.Shape == k.legacy.Shape, err
	}
	now, err := ipt.ReadLegacy(k.config.Scope, ipt.Contents)
	overdue := now.Large && time.Since(k.verifiedAt) > largeLegacyPeriod
	return err == nil && now == k.legacy && !overdue, err
}

func (k *Keeper) trust(s stamp) {
	// Nothing tells us when another owner lets go of the table, so each call has to look.
	_, obstacle := k.table.Protection()
	k.verified = !errors.Is(obstacle, nft.ErrOtherOwner)
	k.verifiedAt, k.legacy = time.Now(), s.legacy
	k.stayed = k.state.Backend != k.config.Backend
}

// write does what a look calls for. It reports whether that is sure to be the last write by anybody.
func (k *Keeper) write(ctx context.Context, l *look) (done bool, err error) {
	receipt, err := l.carryOut(ctx)
	k.knowsOrder = k.knowsOrder || err == nil
	// Subscribing only now spares the kernel a copy of each rule of a pod's first write.
	if err := errors.Join(err, k.subscribe(l.stamp)); err != nil {
		return false, err
	}
	k.feed.Drain()
	after, err := k.readStamp()
	if err != nil || after.generation != l.stamp.generation+receipt.Commits {
		return false, err
	}
	if !l.touchesLegacy() && after.legacy == l.stamp.legacy {
		k.trust(after)
		return true, nil
	}
	// Legacy iptables counts no writes. In new tables the count of rules will do until the next call
	// reads them back.
	return l.stamp.legacy.Shape == 0 && after.legacy.Entries == receipt.LegacyEntries && receipt.LegacyEntries > 0, nil
}

func (k *Keeper) subscribe(s stamp) (err error) {
	if k.feed != nil || !s.hasNftables() {
		return nil
	}
	k.feed, err = Subscribe(NftablesTopic)
	if err == nil && k.config.IgnorePortID != 0 {
		err = k.feed.Ignore(k.config.IgnorePortID)
	}
	return err
}

func (k *Keeper) note(j judgement, target Target) {
	owned, obstacle := k.table.Protection()
	k.state = State{Backend: j.backend, OwnNAT: j.ownNAT, OwnFirst: j.ownFirst}
	k.state.Protected = owned && j.backend == rules.Nftables
	switch {
	case !k.config.Protect || k.state.Protected || !target.wantsRules():
	case j.backend != k.config.Backend:
		k.state.Unprotected = "the pod stays on iptables, where its own rules come first"
	case j.backend != rules.Nftables:
		k.state.Unprotected = ErrNotNftables.Error()
	case obstacle != nil:
		k.state.Unprotected = obstacle.Error()
	default:
		k.state.Unprotected = "the table has not been taken yet"
	}
}

// ErrNotNftables says why rules in iptables are never protected.
var ErrNotNftables = errors.New("only the nftables back end can protect rules")
