package redirect

import (
	"fmt"
	"slices"
	"strings"
)

// A listing holds what iptables-save printed, by table.
type listing map[string]*listedTable

type listedTable struct {
	chains []string            // those named ISTIO_*
	rules  map[string][]string // whole lines, by chain
}

func isIstioChain(name string) bool { return strings.HasPrefix(name, "ISTIO_") }

func parseListing(text string) listing {
	l := listing{}
	table := l.table("")
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		first, rest, _ := strings.Cut(line, " ")
		chain, _, _ := strings.Cut(rest, " ")
		switch {
		case strings.HasPrefix(first, "*"):
			table = l.table(first[1:])
			l[first[1:]] = table
		case strings.HasPrefix(first, ":") && isIstioChain(first[1:]):
			table.chains = append(table.chains, first[1:])
		case first == "-N" && isIstioChain(chain):
			table.chains = append(table.chains, chain)
		case first == "-A":
			table.rules[chain] = append(table.rules[chain], line)
		}
	}
	return l
}

func (l listing) table(name string) *listedTable {
	if t := l[name]; t != nil {
		return t
	}
	return &listedTable{rules: map[string][]string{}}
}

// tagOf returns the comment of one of our rules.
func tagOf(line string) string {
	_, rest, _ := strings.Cut(line, ` --comment "`)
	tag, _, _ := strings.Cut(rest, `"`)
	return choose(strings.Contains(tag, " #"), tag, "")
}

// upstreams reports whether the rules in the ISTIO_* chains are Istio's: there are some, and none is ours.
func (l listing) upstreams() bool {
	var lines []string
	for _, t := range l {
		for _, chain := range t.chains {
			lines = append(lines, t.rules[chain]...)
		}
	}
	return len(lines) > 0 && !slices.ContainsFunc(lines, func(line string) bool { return tagOf(line) != "" })
}

// entries returns the rules outside the ISTIO_* chains that we or Istio put there. Istio's sidecar
// mode writes a few straight into built-in chains: those with its marks, and one per named interface.
func (l listing) entries(table string, rs *ruleset) (lines []string) {
	upstreamSidecar := slices.Contains(l.table("nat").chains, "ISTIO_REDIRECT")
	for chain, rules := range l.table(table).rules {
		if isIstioChain(chain) {
			continue
		}
		for _, line := range rules {
			words := strings.Fields(line)
			n := len(words)
			jumps := n >= 4 && words[n-2] == "-j" && isIstioChain(words[n-1])
			marks := table == "mangle" && (strings.Contains(line, "mark 0x539 ") || strings.Contains(line, "--set-xmark 0x53a/"))
			skips := n == 6 && words[5] == "RETURN" && rs.namesInterface(words[3])
			if jumps || upstreamSidecar && (chain == "PREROUTING" || chain == "OUTPUT") && (marks || skips) {
				lines = append(lines, line)
			}
		}
	}
	return lines
}

func (rs *ruleset) namesInterface(name string) bool {
	return name != "lo" && slices.ContainsFunc(rs.rules, func(r rule) bool {
		return slices.ContainsFunc(r.conds, func(m cond) bool { return slices.Contains(m.interfaces, named(name)) })
	})
}

// restoreScript returns the input of iptables-restore --noflush that turns have into rs, and the
// tables that it changes. Each table changes atomically; tables that are right are left out.
// The pod's whole ruleset, in whichever back end, tells which old rules were Istio's.
func restoreScript(rs *ruleset, f family, have listing, whole *ruleset) (script string, changed []string, err error) {
	var b strings.Builder
	for _, name := range iptablesTables {
		table, entries := have.table(name), have.entries(name, whole)
		var chains, adds []string
		same := true
		for _, s := range slots {
			if s.table != name {
				continue
			}
			lines, err := iptablesLines(rs, s, f)
			if err != nil {
				return "", nil, err
			}
			if len(lines) == 0 {
				continue
			}
			chains = append(chains, s.iptablesChain())
			adds = append(append(adds, lines...), "-I"+s.jump()[2:])
			// A pod may put its own rules first. On the host, that would take the probes from us.
			at := slices.Index(table.rules[s.builtin()], s.jump())
			same = same && (at == 0 || at > 0 && !rs.host) && slices.Equal(each(table.rules[s.iptablesChain()], tagOf), each(lines, tagOf))
		}
		stale := slices.DeleteFunc(slices.Clone(table.chains), func(c string) bool { return slices.Contains(chains, c) })
		if same && len(stale) == 0 && len(entries) == len(chains) {
			continue
		}
		changed = append(changed, name)
		// Declaring a chain creates or empties it.
		fmt.Fprintf(&b, "*%s\n%s\nCOMMIT\n", name, strings.Join(slices.Concat(
			each(slices.Concat(chains, stale), func(c string) string { return ":" + c + " - [0:0]" }),
			each(entries, func(line string) string { return "-D" + line[2:] }),
			adds,
			each(stale, func(c string) string { return "-X " + c })), "\n"))
	}
	return b.String(), changed, nil
}
