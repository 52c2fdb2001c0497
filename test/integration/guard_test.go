package integration

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"istio-cni/pkg/redirect"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// A bell stands for the agent's queue of work.
type bell chan struct{}

func newBell(t *testing.T) (*netfilter.Watcher, bell) {
	watcher, err := netfilter.NewWatcher()
	Must(t, err)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { watcher.Run(ctx) })
	t.Cleanup(func() {
		stop()
		running.Wait()
	})
	return watcher, make(bell, 64)
}

func (b bell) ring() { b <- struct{}{} }

func (b bell) expectRing(t *testing.T, after string) {
	t.Helper()
	select {
	case <-b:
	case <-time.After(soon):
		t.Fatalf("nobody was told after %s", after)
	}
}

func (b bell) expectSilence(t *testing.T, after string) {
	t.Helper()
	select {
	case <-b:
		t.Fatalf("a change was reported after %s", after)
	case <-time.After(100 * time.Millisecond):
	}
}

func TestTheKernelTellsOfOthersChangesAlone(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		s := newSubject(t, n, backend, "ambient")
		// The kernel announces link-local addresses in its own time.
		Sysctl(t, s.NS, "ipv6/conf/eth0/disable_ipv6", "1")
		s.IPs = s.IPs[:1]
		watcher, b := newBell(t)
		s.kernel.Watcher, s.kernel.OnChange = watcher, b.ring
		s.apply(rules.Missing)
		s.excludeTwoRanges()
		s.apply(rules.Changed)
		b.expectSilence(t, "our own writes")

		ip(t, s.NS, "rule del pref 90")
		b.expectRing(t, "a routing rule was deleted")
		ip(t, s.NS, "route flush table 1337")
		b.expectSilence(t, "a second change, with the first not yet looked at")
		s.apply(rules.Routes)

		isTold := backend != rules.IptablesLegacy
		Must(t, Expect(s.kernel.State().Watched == isTold, "the facts are %+v", s.kernel.State()))
		for range 3 {
			flush(t, s.NS)
			if isTold {
				b.expectRing(t, "a flush")
			}
			s.apply(rules.Missing)
			b.expectSilence(t, "healing")
		}
		s.expectCaptured()

		s.kernel.Close()
		flush(t, s.NS)
		b.expectSilence(t, "Close")
	})
}

// Whichever write comes last, the pod ends up captured or somebody is told.
func TestNoFlushIsMissedDuringOurOwnWrites(t *testing.T) {
	told := map[string]rules.Backend{"nftables": rules.Nftables, "iptables-nft": rules.IptablesNft}
	subtests(t, told, func(t *testing.T, n *Node, backend rules.Backend) {
		s := newSubject(t, n, backend, "sidecar")
		watcher, b := newBell(t)
		s.kernel.Watcher, s.kernel.OnChange = watcher, b.ring
		s.apply(rules.Missing)
		for range 8 {
			var flushers sync.WaitGroup
			for range 3 {
				flushers.Go(func() { Command(s.NS, nil, "", "nft", "flush", "ruleset") })
			}
			b.expectRing(t, "a flush")
			_, err := s.kernel.Apply(t.Context(), s.capture)
			flushers.Wait()
			// Like the agent, try again when told to, and after an error.
			time.Sleep(50 * time.Millisecond)
			if err != nil || len(b) > 0 {
				_, err = s.kernel.Apply(t.Context(), s.capture)
				Must(t, err)
			}
			for len(b) > 0 {
				<-b
			}
			s.expectCaptures(true)
		}
	})
}

func (s *subject) expectProtected(want bool) {
	s.t.Helper()
	facts := s.kernel.State()
	edit := Command(s.NS, nil, "", "nft", "add rule inet istio-cni nat-output counter")
	Must(s.t, Expect(facts.Protected == want && (edit.Status != 0) == want,
		"the facts are %+v, and an edit ends with status %d", facts, edit.Status))
}

func TestProtectedRulesSurviveThePod(t *testing.T) {
	s := newSubject(t, newNode(t), rules.Nftables, "ambient")
	pristine := netState(t, s.NS)
	s.kernel.Protect = true
	s.apply(rules.Missing)
	s.expectProtected(true)
	s.nft("table inet own {}")
	s.nft("flush ruleset")
	Must(t, Expect(!strings.Contains(netState(t, s.NS), "inet own"), "the pod cannot flush its own rules"))
	s.expectCaptured()
	s.apply(rules.InPlace)

	s.excludeTwoRanges()
	s.apply(rules.Changed)
	s.expectProtected(true)

	// In a rollout the next agent may come while this one still runs.
	next := &redirect.Pod{NS: s.NS, Backend: rules.Nftables, Protect: true}
	t.Cleanup(next.Close)
	drift, err := next.Apply(t.Context(), s.capture)
	Must(t, errors.Join(err, Expect(drift == rules.InPlace, "the next agent finds the drift %q", drift)))
	Must(t, contains(next.State().Unprotected, "another process owns"))
	s.kernel.Close()
	s.expectCaptured()
	s.kernel = next
	// A program that another test is starting holds a copy of the closed socket for a moment.
	Eventually(t, soon, func() error {
		s.apply(rules.InPlace)
		return Expect(next.State().Protected, "the facts are %+v", next.State())
	})
	s.expectProtected(true)

	s.kernel.Protect = false
	s.apply(rules.InPlace)
	s.expectProtected(false)

	s.kernel.Protect = true
	s.apply(rules.Changed)
	s.remove()
	s.expectState(pristine)
}

func TestIptablesSaysThatItCannotProtect(t *testing.T) {
	s := newSubject(t, newNode(t), rules.IptablesNft, "sidecar")
	s.kernel.Protect = true
	s.apply(rules.Missing)
	s.expectCaptured()
	facts := s.kernel.State()
	Must(t, errors.Join(Expect(!facts.Protected, "the facts are %+v", facts), contains(facts.Unprotected, "nftables")))
}
