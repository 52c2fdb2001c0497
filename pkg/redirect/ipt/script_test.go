package ipt

import (
	"slices"
	"strings"
	"testing"

	"istio-cni/pkg/rules"
)

// oneRule redirects all outbound TCP.
func oneRule() (set *rules.Set, line string) {
	set = &rules.Set{Format: rules.Current}
	set.Chain(rules.NATOut, rules.IPv4).Redirect("a reason", 15001, rules.TCP, rules.Not(rules.OverLo))
	return set, render(set).chains[rules.IPv4][0].lines
}

// listed reads the lines of a nat table a byte at a time, since a pipe may cut them anywhere.
func listed(scope rules.Scope, want *rules.Set, lines ...string) *listing {
	l := newListing(scope, want)
	for _, b := range []byte("*nat\n" + strings.Join(lines, "\n") + "\nCOMMIT\n") {
		_, _ = l.Write([]byte{b})
	}
	l.finish()
	return l
}

func TestScripts(t *testing.T) {
	const (
		chain   = ":ISTIO_OUTPUT - [0:0]"
		jump    = "-A OUTPUT -j ISTIO_OUTPUT"
		podsOwn = "-A OUTPUT -d 192.0.2.7/32 -j RETURN"
	)
	set, rule := oneRule()
	for name, c := range map[string]struct{ have, want []string }{
		"a new pod": {nil, []string{chain, rule, "-I OUTPUT 1 -j ISTIO_OUTPUT"}},
		"right":     {[]string{chain, podsOwn, jump, podsOwn, rule}, nil},
		"options in iptables' own order": {
			[]string{chain, jump, strings.Replace(rule, "-p tcp ! -o lo", "! -o lo -p tcp", 1)}, nil,
		},
		"another reason":   {[]string{chain, jump, strings.Replace(rule, "a reason", "reworded", 1)}, nil},
		"a moved !":        {[]string{chain, jump, strings.Replace(rule, "-p tcp !", "! -p tcp", 1)}, []string{chain, rule}},
		"a copied comment": {[]string{chain, jump, strings.Replace(rule, "15001", "15002", 1)}, []string{chain, rule}},
		"a second copy":    {[]string{chain, jump, rule, rule}, []string{chain, rule}},
		"a comment that looks like rules": {
			[]string{chain, jump, `-A OUTPUT -m comment --comment "a \"`, "-A ISTIO_OUTPUT -j RETURN", `\\"`, rule}, nil,
		},
		"an interface with a quote": {[]string{chain, jump, `-A OUTPUT -o a"b -j RETURN`, rule}, nil},
		"a jump with a line break": {
			[]string{chain, podsOwn, `-A OUTPUT -m comment --comment "a`, `-F" -j ISTIO_OUTPUT`, rule},
			[]string{chain, "-D OUTPUT 2", rule, "-I OUTPUT 2 -j ISTIO_OUTPUT"},
		},
		"Istio's, behind a rule of the pod's": {
			[]string{chain, ":ISTIO_REDIRECT - [0:0]", podsOwn, "-A OUTPUT -p tcp -j ISTIO_OUTPUT", podsOwn},
			[]string{
				chain, ":ISTIO_REDIRECT - [0:0]", "-D OUTPUT -p tcp -j ISTIO_OUTPUT", rule, "-I OUTPUT 2 -j ISTIO_OUTPUT",
				"-X ISTIO_REDIRECT",
			},
		},
	} {
		want := ""
		if c.want != nil {
			want = "*nat\n" + strings.Join(c.want, "\n") + "\nCOMMIT\n"
		}
		got := scriptFor(listed(rules.InPod, set, c.have...), render(set).chains[rules.IPv4]).text
		if got != want {
			t.Errorf("%s: got\n%swant\n%s", name, got, want)
		}
	}
}

func TestOnTheNodeOurJumpComesFirstAndOtherChainsStay(t *testing.T) {
	set := rules.BuildHost(rules.DefaultProbeSource(), nil, rules.IPv4Only, rules.Current)
	chains := render(set).chains[rules.IPv4]
	have := listed(rules.OnHost, set, ":ISTIO_POSTRT - [0:0]", ":ISTIO_OUTPUT - [0:0]",
		"-A POSTROUTING -j KUBE-POSTROUTING", "-A POSTROUTING -j ISTIO_POSTRT", chains[0].lines)
	got := scriptFor(have, chains).text
	if !strings.Contains(got, "-I POSTROUTING 1 -j ISTIO_POSTRT") || strings.Contains(got, "ISTIO_OUTPUT") {
		t.Errorf("got\n%s", got)
	}
}

func TestWhoseRulesAListingHolds(t *testing.T) {
	const chain, jump = ":ISTIO_OUTPUT - [0:0]", "-A OUTPUT -j ISTIO_OUTPUT"
	const istios = "-A ISTIO_OUTPUT -p tcp -j REDIRECT --to-ports 15001"
	set, ours := oneRule()
	for name, c := range map[string]struct {
		have []string
		want rules.Holding
	}{
		"the pod's":          {[]string{"-A OUTPUT -j RETURN"}, rules.Holding{OwnNAT: true}},
		"ours":               {[]string{chain, jump, ours}, rules.Holding{Present: true, Ours: true, Outbound: true}},
		"ours, with no jump": {[]string{chain, ours}, rules.Holding{Present: true, Ours: true}},
		"ours, edited":       {[]string{chain, jump, istios, ours}, rules.Holding{Present: true, Ours: true}},
		"Istio's":            {[]string{chain, jump, istios}, rules.Holding{Present: true, Istio: true}},
		"Istio's, second": {
			[]string{chain, "-A OUTPUT -j RETURN", jump, istios},
			rules.Holding{Present: true, Istio: true, OwnNAT: true, OwnFirst: true},
		},
		"ours, beside a base chain that nft made": {
			[]string{"# Table `nat' contains incompatible base-chains, use 'nft' tool to list them.", chain, jump, ours},
			rules.Holding{Present: true, Ours: true, Outbound: true},
		},
	} {
		if got := listed(rules.InPod, set, c.have...).holding(); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

// A pod decides what iptables-save prints, so no text may crash the parser or reach iptables-restore as a command.
func FuzzListing(f *testing.F) {
	set, rule := oneRule()
	for _, lines := range []string{
		":ISTIO_OUTPUT - [0:0]\n-A OUTPUT -j ISTIO_OUTPUT\n" + rule,
		":ISTIO_REDIRECT - [0:0]\n-A PREROUTING -p tcp -g ISTIO_INBOUND\n-A OUTPUT -o eth1 -j RETURN",
		"-A OUTPUT -m comment --comment \"a\n-F\n\" -j ISTIO_OUTPUT",
		"COMMIT\n*mangle\n-N ISTIO_X\n-A ISTIO_X ! -d ::6/128 -j DROP\n-A OUTPUT -m mark --mark 0x539 -j RETURN",
		"-A \"\n\" -j ISTIO_OUTPUT",
		"# Table `nat' is incompatible, use 'nft' tool.",
	} {
		f.Add(lines)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		bytewise, whole := listed(rules.InPod, set, lines), newListing(rules.InPod, set)
		_, _ = whole.Write([]byte("*nat\n" + lines + "\nCOMMIT\n"))
		whole.finish()
		want := render(set).chains[rules.IPv4]
		script := scriptFor(whole, want).text
		if whole.holding() != bytewise.holding() || script != scriptFor(bytewise, want).text {
			t.Error("the result depends on where the pipe cuts the text")
		}
		for line := range strings.Lines(script) {
			isOurs := func(start string) bool { return strings.HasPrefix(line, start) }
			if !slices.ContainsFunc([]string{"*", ":ISTIO_", "-A ISTIO_", "-I ", "-D ", "-X ISTIO_", "COMMIT\n"}, isOurs) {
				t.Errorf("the script has the line %q", line)
			}
		}
	})
}
