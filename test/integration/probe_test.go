package integration

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// probedSubject returns an ambient pod, and a node whose probe rule the test keeps itself.
func probedSubject(t *testing.T, n *Node, backend rules.Backend) (*subject, *hostprobe.Host) {
	s := newSubject(t, n, backend, "ambient")
	s.apply(rules.Missing)
	host := &hostprobe.Host{
		NS: n.NS, Backend: backend, Probe: rules.DefaultProbeSource(), IPv6: true, BranchENI: true,
		LockFile: n.HostRoot() + "/run/xtables.lock",
	}
	t.Cleanup(host.Close)
	Must(t, host.Set(t.Context(), s.UID, s.IPs))
	return s, host
}

func applyHost(t *testing.T, host *hostprobe.Host, want rules.Drift) {
	t.Helper()
	drift, err := host.Apply(t.Context())
	Must(t, errors.Join(err, Expect(drift == want, "the node's drift is %q, want %q", drift, want)))
}

func (s *subject) expectProbed(probed bool) {
	s.t.Helper()
	want := "15006"
	if probed {
		want = "direct from-probe-address"
	}
	s.expect(verdicts{"kubelet tcp pod:80": want})
}

func expectMembers(t *testing.T, n *Node, want ...netip.Addr) {
	t.Helper()
	got, err := hostprobe.Members(t.Context(), n.NS)
	Must(t, errors.Join(err, Expect(slices.Equal(got, want), "the members are %v, want %v", got, want)))
}

func TestTheProbeRuleCoversExactlyItsPods(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		expectMembers(t, n)
		s, host := probedSubject(t, n, backend)
		applyHost(t, host, rules.Missing)
		s.expectProbed(true)
		expectMembers(t, n, s.IPs...)
		dump, err := host.Dump(t.Context())
		Must(t, errors.Join(err, contains(dump, "is as wanted", "169.254.7.127", s.IPs[0].String(), s.IPs[1].String())))

		// A new pod gets the address before we hear that the old one has gone.
		Must(t, errors.Join(host.Set(t.Context(), "new", s.IPs), host.Set(t.Context(), s.UID, nil)))
		s.expectProbed(true)
		applyHost(t, host, rules.InPlace)

		// The plugin does this when no agent is left.
		Must(t, hostprobe.Forget(t.Context(), n.NS, s.IPs[1:]))
		expectMembers(t, n, s.IPs[0])
		applyHost(t, host, rules.Changed)
		s.expectProbed(true)

		Must(t, host.Set(t.Context(), "new", nil))
		s.expectProbed(false)

		Must(t, host.Remove(t.Context()))
		state := strings.ToLower(netState(t, n.NS))
		Must(t, Expect(!strings.Contains(state, "istio"), "the node still has\n%s", state))
		Must(t, hostprobe.Forget(t.Context(), n.NS, s.IPs))
	})
}

func TestTheKernelTellsOfAFlushOnTheNode(t *testing.T) {
	n := newNode(t)
	s, host := probedSubject(t, n, rules.Nftables)
	watcher, b := newBell(t)
	host.Watcher, host.OnChange = watcher, b.ring
	applyHost(t, host, rules.Missing)
	Must(t, Expect(host.Watched(), "the node is not watched"))
	Must(t, host.Set(t.Context(), "other", []netip.Addr{netip.MustParseAddr("10.9.9.9")}))
	b.expectSilence(t, "our own writes")

	flush(t, n.NS)
	b.expectRing(t, "a flush")
	dump, err := host.Dump(t.Context())
	Must(t, errors.Join(err, contains(dump, "is missing")))
	applyHost(t, host, rules.Missing)
	s.expectProbed(true)
	b.expectSilence(t, "healing")
}

func TestPodsJoinWhileTheProbeRuleWaitsForTheXtablesLock(t *testing.T) {
	n := newNode(t)
	s, host := probedSubject(t, n, rules.IptablesLegacy)
	applyHost(t, host, rules.Missing)
	Run(t, n.NS, "", strings.Fields("iptables-legacy --wait -t nat -I POSTROUTING -d 198.51.100.0/24 -j MASQUERADE")...)
	lock, err := os.Create(host.LockFile)
	Must(t, err)
	defer func() { _ = lock.Close() }()
	Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	applied := make(chan error, 1)
	go func() {
		_, err := host.Apply(ctx)
		applied <- err
	}()
	time.Sleep(200 * time.Millisecond)
	late := newSubject(t, n, rules.IptablesLegacy, "ambient")
	late.apply(rules.Missing)
	Must(t, host.Set(t.Context(), late.UID, late.IPs))
	late.expectProbed(true)
	Must(t, Expect(len(applied) == 0, "the node's rule was written without its lock"))

	Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_UN))
	Must(t, <-applied)
	s.expectProbed(true)
}

func TestBranchInterfacesMayBeSwitchedOnAfterWeStart(t *testing.T) {
	n := newNode(t)
	s, host := probedSubject(t, n, rules.Nftables)
	s.IPs = s.IPs[:1]
	watcher, b := newBell(t)
	host.Watcher, host.OnChange = watcher, b.ring
	applyHost(t, host, rules.Missing)

	Sysctl(t, n.NS, "ipv4/tcp_early_demux", "0")
	behindBranchENI(s.Pod)
	b.expectRing(t, "AWS added its routing rules")
	applyHost(t, host, rules.Routes)
	s.expectProbed(true)

	Must(t, hostprobe.Forget(t.Context(), n.NS, s.IPs))
	rules := Run(t, n.NS, "", "ip", "rule")
	Must(t, Expect(!strings.Contains(rules, "proto 115"), "left over:\n%s", rules))
}
