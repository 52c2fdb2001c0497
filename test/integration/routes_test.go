package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// routeBySource gives net1 a table of its own, as the sbr plugin does.
func (s *subject) routeBySource(table int) {
	s.ip(fmt.Sprint("route add default dev net1 table ", table), fmt.Sprint("rule add from {net1} lookup ", table))
}

// expectRoutedBySource sends from net1's address. The other host answers only what arrives on net1.
func (s *subject) expectRoutedBySource() {
	s.t.Helper()
	s.eachFamily(func(probe *Probe, family int) {
		flow := probe.Flow("app udp external:80")
		flow.Source = s.Address("net1", family)
		s.expectVerdict(family, "a datagram from net1's address", probe.Send(flow), "direct")
	})
}

func TestThePodsRoutingTablesStayItsOwn(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		defer s.AddNet1()()
		Run(t, s.Node.Remote, "table inet only { chain in { type filter hook input priority 0; "+
			"iifname != net1 udp dport 80 drop; }; }", "nft", "-f", "-")
		s.routeBySource(100)
		// These are Istio's table for TPROXY, and our first choice.
		s.ip("route add default dev net1 table 133", "route add default dev net1 table 1337")
		before := netState(t, s.NS) + Run(t, s.NS, "", "ip", "route", "show", "table", "all")

		s.apply(rules.Missing)
		s.expectCaptured()
		s.expectRoutedBySource()

		s.remove()
		s.expectFree()
		s.expectRoutedBySource()
		after := netState(t, s.NS) + Run(t, s.NS, "", "ip", "route", "show", "table", "all")
		Must(t, Expect(after == before, "the pod had\n%s\nand has\n%s", before, after))
	}, "ambient", "tproxy")
}

func TestWeMoveOutOfATableThatThePodBeginsToUse(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		defer s.AddNet1()()
		s.apply(rules.Missing)
		s.ip("route add default dev net1 table 1337 metric 2000", "rule add pref 1000 from {net1} lookup 1337")
		s.apply(rules.Outdated)
		s.expectCaptured()
		s.expectRoutedBySource()
	}, "ambient", "tproxy")
}

// vpnRules are the routing rules that VPN clients add. With no priority, a rule goes ahead of all others.
var vpnRules = map[string][]string{
	"tailscale":  {"rule add pref 5210 fwmark 0x80000/0xff0000 lookup main", "rule add pref 5270 lookup 52"},
	"wg-quick":   {"rule add not fwmark 51820 lookup 52", "rule add lookup main suppress_prefixlength 0"},
	"very early": {"rule add pref 5 to {external} lookup 52"},
}

func TestRepliesReachTheProxyInAPodWithAVPN(t *testing.T) {
	subtests(t, vpnRules, func(t *testing.T, n *Node, vpn []string) {
		connect := func(s *subject) {
			ip(t, s.NS, "link add vpn0 up type veth peer name far", "link set far up")
			s.ip(append([]string{"route add {external} dev vpn0 table 52"}, vpn...)...)
		}
		expectTunnel := func(s *subject) {
			for _, family := range dualStack {
				Must(t, contains(Run(t, s.NS, "", "ip", "route", "get", s.Address("external", family).String()), "vpn0"))
			}
		}
		for _, backend := range kernelBackends {
			for _, mode := range []string{"ambient", "tproxy"} {
				early, late := newSubject(t, n, backend, mode), newSubject(t, n, backend, mode)
				connect(early)
				early.apply(rules.Missing)
				late.apply(rules.Missing)
				connect(late)
				_, err := late.kernel.Apply(t.Context(), late.capture)
				Must(t, err)
				for _, s := range []*subject{early, late} {
					s.check(rules.InPlace)
					s.expect(verdicts{"as-client tcp pod:80": "direct", "app tcp service:80": "15001"})
					expectTunnel(s)
					s.remove()
					expectTunnel(s)
					Must(t, Expect(!strings.Contains(netState(t, s.NS), "1337"), "left over:\n%s", netState(t, s.NS)))
				}
			}
		}
	})
}

func TestCaptureWorksWhereSourcesAreValidatedByMark(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		Sysctl(t, s.NS, "ipv4/conf/all/src_valid_mark", "1")
		s.apply(rules.Missing)
		for _, reversePathFilter := range []string{"0", "1", "2"} {
			Sysctl(t, s.NS, "ipv4/conf/all/rp_filter", reversePathFilter)
			s.expectCaptured()
		}
		setting := Run(t, s.NS, "", "cat", "/proc/sys/net/ipv4/conf/all/src_valid_mark")
		Must(t, Expect(setting == "1\n", "src_valid_mark has become %q", setting))
	})
}

func TestSwitchingIPv6OffIsNoDamage(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		pristine := netState(t, s.NS)
		s.apply(rules.Missing)
		Sysctl(t, s.NS, "ipv6/conf/all/disable_ipv6", "1")
		both := s.IPs
		s.IPs = both[:1]
		s.apply(rules.InPlace)
		s.expectCaptured()

		// The rules have stayed, so IPv6 is captured from the moment that it is back.
		Sysctl(t, s.NS, "ipv6/conf/all/disable_ipv6", "0")
		s.IPs = both
		ip(t, s.NS, fmt.Sprintf("addr add %s dev eth0 nodad", both[1]), "route add ::/0 dev eth0")
		// The kernel finishes an IPv6 address in the background.
		Eventually(t, soon, func() error {
			return contains(Run(t, s.NS, "", "ip", "-6", "route", "show", "table", "local"), "local ::1 ", both[1].String())
		})
		s.expect(verdicts{"app tcp service:80": "15001"})
		s.apply(rules.Outdated)
		s.expectCaptured()
		s.remove()
		s.expectState(pristine)
	})
}

func TestLostRoutingIsRestored(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		whole := netState(t, s.NS)
		for _, damage := range []string{"route flush table 1337", "rule del pref 90"} {
			s.ip(damage)
			captures, err := s.kernel.Captures(t.Context(), s.capture)
			Must(t, errors.Join(err, Expect(!captures, "after %q the pod counts as captured", damage)))
			s.apply(rules.Routes)
			s.expectState(whole)
		}
		s.expectCaptured()
	}, "ambient", "tproxy")
}

// The agent hears of each step of these changes, and must not take one for damage.
func TestAPodsOwnNetworkingRaisesNoAlarm(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend)
		n.StartZtunnel()
		var pods []*Pod
		for range 3 {
			pods = append(pods,
				n.NewPod(n.Namespace(true), Spec{Families: dualStack}).Add().Run(),
				n.NewPod(n.Namespace(false), everything).Add().Run())
		}
		for _, pod := range pods {
			ip(t, pod.NS, "link add vpn0 up type veth peer name far", "route add 192.0.2.7 dev vpn0 table 52",
				"rule add pref 5270 lookup 52", "rule add not fwmark 51820 lookup 52")
			Sysctl(t, pod.NS, "ipv6/conf/all/disable_ipv6", "1")
			pod.IPs = pod.IPs[:1]
		}
		for _, pod := range pods {
			pod.Must(Call{Verb: "CHECK"})
		}
		settled(t, n, len(pods))
		for _, pod := range pods {
			Must(t, Expect(pod.Events() == nil, "%s has the events %q", pod, pod.Events()))
		}
	})
}

// With IPv6 off, the kernel refuses the route that an Apply has just found to be missing.
func TestSwitchingIPv6OffDuringAnApplyIsNoError(t *testing.T) {
	s := newSubject(t, newNode(t), rules.Nftables, "ambient")
	const setting = "ipv6/conf/all/disable_ipv6"
	for delay := range 200 {
		Sysctl(t, s.NS, setting, "0")
		var applying errgroup.Group
		applying.Go(func() error {
			_, err := s.kernel.Apply(t.Context(), s.capture)
			return err
		})
		time.Sleep(time.Duration(delay) * 5 * time.Microsecond)
		Sysctl(t, s.NS, setting, "1")
		Must(t, applying.Wait())
	}
}
