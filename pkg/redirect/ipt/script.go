package ipt

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/rules"
)

// A rendered is a rule set as iptables is given it.
type rendered struct {
	chains map[rules.Family][]renderedChain
	err    error
}

type renderedChain struct {
	slot  rules.Slot
	lines string
	rules checksum
}

func render(set *rules.Set) *rendered {
	r := &rendered{chains: map[rules.Family][]renderedChain{}}
	for _, f := range rules.DualStack.Families() {
		for _, slot := range rules.Slots {
			lines, err := set.IptablesLines(slot, f)
			if err != nil {
				return &rendered{err: err}
			}
			if len(lines) == 0 {
				continue
			}
			chain := renderedChain{slot: slot, lines: strings.Join(lines, "\n")}
			for _, line := range lines {
				chain.rules.add(line)
			}
			r.chains[f] = append(r.chains[f], chain)
		}
	}
	return r
}

// A script is the input of iptables-restore --noflush. Each table in it changes atomically.
type script struct {
	text   string
	tables []rules.Table
	// entries is how many entries it adds to empty legacy tables.
	entries int
}

// scriptFor returns the script that turns a listing into the wanted chains, and leaves the pod's own
// rules alone. Tables that are right are left out.
func scriptFor(have *listing, want []renderedChain) (s script) {
	var text strings.Builder
	for _, name := range rules.Tables {
		table := have.tables[name]
		chains := slices.DeleteFunc(slices.Clone(want), func(c renderedChain) bool { return c.slot.Table != name })
		if table.holds(chains, have.scope) {
			continue
		}
		table.writeChanges(&text, chains, have.scope)
		s.tables = append(s.tables, name)
		for _, c := range chains {
			// A chain has an entry at each end, and one jumps to it.
			s.entries += c.rules.count + 3
		}
	}
	s.text = text.String()
	return s
}

func (t *listedTable) holds(want []renderedChain, scope rules.Scope) bool {
	if len(t.chains) != len(want) || len(t.entries) != len(want) {
		return false
	}
	for _, c := range want {
		have := t.chains[c.slot.IptablesChain()]
		if have == nil || have.rules != c.rules || !t.jumpIsRight(c.slot, scope) {
			return false
		}
	}
	return true
}

// jumpIsRight lets a pod put its own rules first. On the host, that would take the probes from us.
func (t *listedTable) jumpIsRight(slot rules.Slot, scope rules.Scope) bool {
	var jumps []entry
	for _, e := range t.entries {
		if e.jumps && e.chain == slot.Builtin() {
			jumps = append(jumps, e)
		}
	}
	return len(jumps) == 1 && jumps[0].line == jumpLine(slot) && (scope == rules.InPod || jumps[0].ownAhead == 0)
}

func (t *listedTable) writeChanges(text *strings.Builder, want []renderedChain, scope rules.Scope) {
	stale, deletions := maps.Clone(t.chains), t.entries
	var insertions []string
	fmt.Fprintf(text, "*%s\n", t.name)
	for _, c := range want {
		// Declaring a chain creates or empties it.
		fmt.Fprintf(text, ":%s - [0:0]\n", c.slot.IptablesChain())
		delete(stale, c.slot.IptablesChain())
		if t.jumpIsRight(c.slot, scope) {
			isJump := func(e entry) bool { return e.line == jumpLine(c.slot) }
			deletions = slices.DeleteFunc(slices.Clone(deletions), isJump)
			continue
		}
		position := 1
		if scope == rules.InPod {
			position += t.position(c.slot.Builtin())
		}
		insertions = append(insertions, fmt.Sprintf("-I %s %d -j %s\n", c.slot.Builtin(), position, c.slot.IptablesChain()))
	}
	staleNames := slices.Sorted(maps.Keys(stale))
	for _, name := range staleNames {
		fmt.Fprintf(text, ":%s - [0:0]\n", name)
	}
	// The last goes first, so that the numbers of the others hold.
	for _, e := range slices.Backward(deletions) {
		if e.number > 0 {
			fmt.Fprintf(text, "-D %s %d\n", e.chain, e.number)
		} else {
			fmt.Fprintf(text, "-D%s\n", strings.TrimPrefix(e.line, "-A"))
		}
	}
	for _, c := range want {
		text.WriteString(c.lines)
		text.WriteString("\n")
	}
	text.WriteString(strings.Join(insertions, ""))
	for _, name := range staleNames {
		fmt.Fprintf(text, "-X %s\n", name)
	}
	text.WriteString("COMMIT\n")
}
