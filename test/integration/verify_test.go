package integration

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

func (s *subject) expectCaptures(want bool) {
	s.t.Helper()
	// The plugin asks with no state of its own.
	alone := redirect.Pod{NS: s.NS, Backend: s.kernel.Backend}
	defer alone.Close()
	got, err := alone.Captures(s.t.Context(), s.capture)
	Must(s.t, errors.Join(err, Expect(got == want, "Captures says %t of\n%s", got, Tail(netState(s.t, s.NS), 60))))
}

// heal expects damage that Check, Captures and Apply all see, and the earlier state afterwards.
func (s *subject) heal(damage string, want rules.Drift, whole string) {
	s.t.Helper()
	s.t.Log(damage)
	s.expectCaptures(false)
	s.apply(want)
	s.expectState(whole)
	s.expectCaptures(true)
}

// excludeTwoRanges gives the rules a list, which is a set on nftables.
func (s *subject) excludeTwoRanges() {
	ranges := []netip.Prefix{netip.MustParsePrefix("100.64.0.0/24"), netip.MustParsePrefix("100.65.0.0/24")}
	s.edit(func(a *rules.Ambient) { a.ExcludeOutboundRanges = ranges },
		func(s *rules.Sidecar) { s.ExcludeOutboundRanges = ranges })
}

// lineWith returns the first line of a text that has all the words.
func lineWith(t *testing.T, text string, words ...string) string {
	t.Helper()
	for line := range strings.Lines(text) {
		if contains(line, words...) == nil {
			return strings.TrimSpace(line)
		}
	}
	t.Fatalf("no line has %q:\n%s", words, text)
	return ""
}

func TestAnyEditOfOurTableIsHealed(t *testing.T) {
	s := newSubject(t, newNode(t), rules.Nftables, "sidecar")
	s.excludeTwoRanges()
	s.apply(rules.Missing)
	whole := netState(t, s.NS)

	const table, chain = "inet istio-cni", "inet istio-cni nat-output"
	redirecting := lineWith(t, Run(t, s.NS, "", "nft", "-a", "list", "ruleset"), "redirect to :15001")
	_, comment, _ := strings.Cut(strings.Split(redirecting, " # handle ")[0], " comment ")
	_, handle, _ := strings.Cut(redirecting, " # handle ")
	set := strings.Fields(lineWith(t, whole, "set ranges"))[1]
	for name, damage := range map[string]string{
		"an expression that no Go library decodes": "insert rule " + chain + " ct original ip daddr 10.96.0.10 accept",
		"a flood":             strings.Repeat("insert rule "+chain+" accept\n", 20000),
		"an extra chain":      "add chain " + table + " more { type filter hook output priority -400; }",
		"a flushed chain":     "flush chain " + chain,
		"a deleted rule":      "delete rule " + chain + " handle " + handle,
		"a copied comment":    "replace rule " + chain + " handle " + handle + " accept comment " + comment,
		"a wider set":         "add element " + table + " " + set + " { 10.96.0.0/12 }",
		"another policy":      "add chain " + chain + " { policy drop; }",
		"a dormant table":     "add table " + table + " { flags dormant; }",
		"a table's lookalike": "delete table " + table + "; add table " + table,
	} {
		s.nft(damage)
		s.heal(name, rules.Changed, whole)
	}
	s.nft("flush ruleset")
	s.heal("no table", rules.Missing, whole)
	s.expectCaptured()
}

func TestAnyEditOfOurChainsIsHealed(t *testing.T) {
	flavours := map[string]rules.Backend{"nft": rules.IptablesNft, "legacy": rules.IptablesLegacy}
	subtests(t, flavours, func(t *testing.T, n *Node, backend rules.Backend) {
		s := newSubject(t, n, backend, "sidecar")
		s.apply(rules.Missing)
		whole := netState(t, s.NS)
		for _, damage := range []string{
			"-t nat -I ISTIO_OUTPUT -j RETURN",
			"-t nat -R ISTIO_OUTPUT 1 -j RETURN",
			"-t nat -D ISTIO_PRERT 1",
			"-t nat -F ISTIO_OUTPUT",
			"-t nat -D OUTPUT -j ISTIO_OUTPUT",
			"-t nat -R OUTPUT 1 -p udp -j ISTIO_OUTPUT",
			"-t raw -F",
		} {
			s.iptables(damage)
			s.heal(damage, rules.Changed, whole)
		}

		flood := "*nat\n" + strings.Repeat("-I ISTIO_OUTPUT -j RETURN\n", 3000) + "COMMIT\n"
		Run(t, s.NS, flood, string(backend)+"-restore", "--wait", "--noflush")
		s.heal("a flood", rules.Changed, whole)

		if backend == rules.IptablesNft {
			for _, damage := range []string{
				"insert rule ip nat ISTIO_OUTPUT ct original ip daddr 10.96.0.10 accept",
				"add table ip nat { flags dormant; }",
				"delete chain ip nat OUTPUT; add chain ip nat OUTPUT; add rule ip nat OUTPUT counter jump ISTIO_OUTPUT",
				"delete chain ip nat OUTPUT",
			} {
				s.nft(damage)
				s.expectCaptures(false)
				s.apply(rules.Changed)
				s.expectCaptured()
			}
		}
		s.expectCaptured()
	})
}

// nativeRules are in the table that iptables-nft uses, and iptables-save cannot print them.
var nativeRules = map[string]string{
	"a masquerade":        "chain postrouting { type nat hook postrouting priority 100; ip saddr 10.0.2.2 masquerade; }",
	"a base chain":        "chain output { type nat hook output priority -50; ip daddr 10.0.2.2 accept; }",
	"an unknown key":      "chain mine { meta cpu 99 accept; }",
	"in a built-in chain": "chain OUTPUT { ct original ip daddr 10.0.2.2 accept; }",
}

func TestRulesThatIptablesCannotPrintAreNoDamage(t *testing.T) {
	subtests(t, nativeRules, func(t *testing.T, n *Node, chain string) {
		s, host := probedSubject(t, n, rules.IptablesNft)
		applyHost(t, host, rules.Missing)
		s.nft("table ip nat { " + chain + "; }")
		before := netState(t, s.NS)
		s.apply(rules.InPlace)
		s.expectState(before)
		Must(t, Expect(s.kernel.State().OwnNAT, "the pod's rule is not reported"))

		s.nft("insert rule ip nat ISTIO_OUTPUT ct original ip daddr 10.96.0.10 accept")
		s.heal("an edit beside them", rules.Changed, before)

		traffic := watchTraffic(t, s.Pod, Ambient)
		s.kernel.Backend = rules.Nftables
		s.apply(rules.Foreign)
		traffic.end()
		s.remove()
		s.expectFree()
		left := netState(t, s.NS)
		Must(t, Expect(!strings.Contains(left, "ISTIO") && strings.Contains(left, "table ip nat"), "the pod has\n%s", left))
	})
}

func TestTakeoverBesideRulesThatIptablesCannotPrint(t *testing.T) {
	subtests(t, nativeRules, func(t *testing.T, n *Node, chain string) {
		for _, backend := range []rules.Backend{rules.Nftables, rules.IptablesNft} {
			for _, mode := range captureModes {
				s := newSubject(t, n, backend, mode)
				s.programAsIstio(rules.IptablesNft)
				s.nft("table ip nat { " + chain + "; }")
				s.expectCaptures(true)
				s.apply(rules.Foreign)
				s.expectCaptured()
				left := netState(t, s.NS)
				Must(t, Expect(!strings.Contains(left, "ISTIO_REDIRECT"), "the pod has\n%s", left))
			}
		}
	})
}

func TestANATRuleThatThePodAppendsDoesNotBeatCapture(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		Must(t, Expect(!s.kernel.State().OwnNAT, "our own rules count as the pod's"))

		s.iptables("-t nat -A OUTPUT -d {service} -p tcp -j DNAT --to-destination {external}")
		s.expectCaptured()
		s.apply(rules.InPlace)
		Must(t, Expect(s.kernel.State().OwnNAT, "the pod's rule is not reported"))

		s.remove()
		s.iptables("-t nat -C OUTPUT -d {service} -p tcp -j DNAT --to-destination {external}")
	}, "ambient", "sidecar")
}

func TestNoNATChainOfThePodsRunsBeforeOurs(t *testing.T) {
	s := newSubject(t, newNode(t), rules.Nftables, "ambient")
	s.apply(rules.Missing)
	addChain := func(priority int) {
		s.nft(fmt.Sprintf("table inet own { chain out%d { type nat hook output priority %d; "+
			"oifname eth0 tcp dport 80 redirect to 8080; }; }", -priority, priority))
	}
	addChain(-198)
	s.apply(rules.InPlace)
	s.expectCaptured()
	Must(t, Expect(s.kernel.State().OwnNAT, "the pod's chain is not reported"))

	// The kernel allows no earlier priority than ours, and of two equals the younger runs first.
	addChain(-199)
	s.expect(verdicts{"app tcp service:80": "direct"})
	drift, err := s.kernel.Apply(t.Context(), s.capture)
	Must(t, errors.Join(err, Expect(drift == rules.Changed, "the drift is %q", drift)))
	s.expectCaptured()
	s.check(rules.InPlace)
}

// programAsIstio gives a subject what Istio leaves in an IPv4 pod of its mode.
func (s *subject) programAsIstio(backend rules.Backend) {
	state := map[string]string{"ambient": "ambient-pod", "sidecar": "sidecar-pod", "tproxy": "sidecar-tproxy-dns-pod"}
	asIstio(s.t, s.NS, string(backend), state[s.mode], s.Pod)
	switch s.mode {
	case "ambient":
		ip(s.t, s.NS, "rule add pref 32764 fwmark 0x111/0xfff lookup 100", "route add local default dev lo table 100")
	case "tproxy":
		ip(s.t, s.NS, "rule add fwmark 1337 lookup 133", "route add local default dev lo table 133")
	}
	s.IPs = s.IPs[:1]
	s.edit(func(a *rules.Ambient) { a.IPv6 = false }, func(s *rules.Sidecar) { s.DualStack = false })
}

func TestTakeoverRemovesAllOfIstios(t *testing.T) {
	subtests(t, pairs(), func(t *testing.T, n *Node, way [2]string) {
		for _, mode := range captureModes {
			s := newSubject(t, n, kernelBackends[way[1]], mode)
			pristine := netState(t, s.NS)
			s.programAsIstio(kernelBackends[way[0]])
			s.expectCaptures(true)
			s.apply(rules.Foreign)
			s.expectCaptured()
			Must(t, Expect(!s.kernel.State().OwnNAT, "%s: Istio's rules count as the pod's", mode))
			s.remove()
			s.expectState(pristine)
		}
	})
}

func TestTakeoverKeepsAnExemptionThatThePodPutFirst(t *testing.T) {
	subtests(t, pairs(), func(t *testing.T, n *Node, way [2]string) {
		istios := kernelBackends[way[0]]
		for _, mode := range []string{"ambient", "sidecar"} {
			s := newSubject(t, n, kernelBackends[way[1]], mode)
			s.programAsIstio(istios)
			wantBackend, wantVerdict := istios, "direct"
			if istios == rules.Nftables {
				// No rule in iptables exempts anything from a table of Istio's, either.
				wantBackend, wantVerdict = s.kernel.Backend, "15001"
			}
			program := strings.Replace(string(istios), "nftables", "iptables-nft", 1)
			Run(t, s.NS, "", program, "--wait", "-t", "nat", "-I", "OUTPUT", "-d", "192.0.2.7", "-j", "RETURN")
			s.expect(verdicts{"app tcp external:80": wantVerdict})

			s.apply(rules.Foreign)
			s.expect(verdicts{"app tcp external:80": wantVerdict})
			s.expectCaptured()
			facts := s.kernel.State()
			Must(t, Expect(facts.Backend == wantBackend && facts.OwnNAT, "%s: the facts are %+v", mode, facts))

			// With its exemption gone, the pod moves to the node's back end, and that is no damage.
			Run(t, s.NS, "", program, "--wait", "-t", "nat", "-D", "OUTPUT", "-d", "192.0.2.7", "-j", "RETURN")
			if wantBackend != s.kernel.Backend {
				s.apply(rules.Outdated)
			}
			s.expect(verdicts{"app tcp external:80": "15001"})
		}
	})
}

func TestTheTrialPassesOnEachBackend(t *testing.T) {
	subtests(t, kernelBackends, func(t *testing.T, n *Node, backend rules.Backend) {
		before := netState(t, n.NS)
		got, why := redirect.Choose(t.Context(), backend.Preference(), n.NS)
		Must(t, Expect(got == backend, "chose %s, because %s", got, why))
		got, why = redirect.Choose(t.Context(), rules.Preference{}, n.NS)
		Must(t, Expect(got == rules.Nftables, "with no preference, chose %s, because %s", got, why))
		Must(t, redirect.TryAll(t.Context(), backend))

		err := redirect.TryProtection(t.Context(), backend)
		Must(t, Expect((err == nil) == (backend == rules.Nftables), "the trial of protection says: %v", err))
		Must(t, Expect(netState(t, n.NS) == before, "a trial changed the node"))
	})
}

func TestADumpShowsTheRulesAndStaysSmall(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.excludeTwoRanges()
		s.apply(rules.Missing)
		dump, err := s.kernel.Dump(t.Context())
		Must(t, errors.Join(err, contains(dump, "# "+string(s.kernel.Backend), "in the ambient mesh", "table 1337")))
		values := []string{"15001", "100.65.0.0"}
		if s.kernel.Backend == rules.Nftables {
			values = []string{"[immediate 3a99] [redir]", "64410000, end false"}
		}
		Must(t, contains(dump, values...))

		s.nft("table inet own { chain many {\n" + strings.Repeat("counter\n", 5000) + "}; }")
		dump, err = s.kernel.Dump(t.Context())
		Must(t, errors.Join(err, contains(dump, "cut short"), Expect(len(dump) < 70<<10, "%d bytes", len(dump))))
	}, "ambient")
}

func TestStatusNamesAMangleRuleThatThePodPutsAheadOfTProxy(t *testing.T) {
	n := newNode(t)
	n.StartAgent(Env{"NATIVE_NFTABLES": "false", "FORCE_IPTABLES_BINARY": "nft"})
	pod := n.NewPod(n.Namespace(false), everything).Add().Run()
	Run(t, pod.NS, "", "iptables-nft", "-t", "mangle", "-I", "PREROUTING", "-p", "tcp", "-j", "ACCEPT")
	Eventually(t, soon, func() error {
		return contains(n.Operator("status").Stdout, "rules of its own come first")
	})
}

func TestALineBreakInAPodsCommentStaysText(t *testing.T) {
	flavours := map[string]rules.Backend{"nft": rules.IptablesNft, "legacy": rules.IptablesLegacy}
	subtests(t, flavours, func(t *testing.T, n *Node, backend rules.Backend) {
		s := newSubject(t, n, backend, "ambient")
		s.apply(rules.Missing)
		Run(t, s.NS, "", string(backend), "--wait", "-t", "nat", "-A", "OUTPUT",
			"-m", "comment", "--comment", "a \"note\n-A ISTIO_OUTPUT -j RETURN\n*raw\n\\", "-j", "RETURN")
		s.apply(rules.InPlace)
		s.expectCaptured()
	})
}
