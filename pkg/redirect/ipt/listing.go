package ipt

import (
	"bytes"
	"hash/maphash"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/rules"
)

// These bound the memory that a listing takes, whatever a pod has written.
const (
	maxLine    = 4096
	maxChains  = 4096
	maxEntries = 4096
)

// A listing is the gist of what iptables-save printed for one family. It is an io.Writer for that output.
type listing struct {
	scope  rules.Scope
	want   *rules.Set
	tables map[rules.Table]*listedTable
	// partial says that iptables-save left a table out, because of a rule that it cannot print.
	partial bool
	// unreadable says that the mesh's own chains cannot be printed, or do not get packets.
	unreadable bool

	current *listedTable
	line    []byte
	quotes  quotes
	// chain is that of the last rule outside the mesh's chains, and number is the rule's place there.
	chain  string
	number int
}

type listedTable struct {
	name rules.Table
	// chains are those with Istio's names, which are ours too.
	chains map[string]*listedChain
	// entries are the rules in other chains that we or Istio may have put there.
	entries []entry
	// own counts the other rules, and ownIn those of them in each built-in chain.
	own   int
	ownIn map[string]int
}

type listedChain struct {
	rules checksum
	// tagged counts the rules with our comment.
	tagged               int
	translates, tproxies bool
}

type entry struct {
	chain, line string
	// jumps is false for the rules that Istio's sidecar mode writes straight into built-in chains.
	jumps bool
	// ownAhead counts the pod's rules before it in its chain.
	ownAhead int
	// number is its place in the chain, if iptables cannot be told its line: the chain cannot be printed,
	// or the line has a break. Otherwise it is 0.
	number int
}

func newListing(scope rules.Scope, want *rules.Set) *listing {
	l := &listing{scope: scope, want: want, tables: map[rules.Table]*listedTable{}}
	for _, name := range rules.Tables {
		l.tables[name] = &listedTable{name: name, chains: map[string]*listedChain{}, ownIn: map[string]int{}}
	}
	return l
}

// isMeshChain leaves a node's other ISTIO_ chains alone, which may be those of a proxy on the host.
func (l *listing) isMeshChain(name string) bool {
	if l.scope == rules.OnHost {
		return name == rules.NATPost.IptablesChain()
	}
	return strings.HasPrefix(name, "ISTIO_")
}

// Write splits the output into lines. A quoted value, such as a comment, may hold line breaks.
func (l *listing) Write(data []byte) (int, error) {
	for _, b := range data {
		if b == '\n' && !l.quotes.open {
			l.addLine(string(bytes.TrimSpace(l.line)))
			l.line = l.line[:0]
		} else if len(l.line) < maxLine {
			l.line = append(l.line, b)
		}
		l.quotes.follow(b)
	}
	return len(data), nil
}

// quotes follows iptables' quoting: a word that starts with " ends at the next one with no \ before it.
type quotes struct{ open, escaped, betweenWords bool }

func (q *quotes) follow(b byte) {
	switch {
	case q.escaped:
		q.escaped = false
	case q.open:
		q.open, q.escaped = b != '"', b == '\\'
	default:
		q.open, q.betweenWords = q.betweenWords && b == '"', b == ' '
	}
}

// addLine takes a line of iptables-save or of iptables -S.
func (l *listing) addLine(line string) {
	first, rest, _ := strings.Cut(line, " ")
	chain, _, _ := strings.Cut(rest, " ")
	switch {
	case first == "#":
		for _, name := range rules.Tables {
			l.partial = l.partial || strings.HasPrefix(rest, "Table `"+string(name)+"' is incompatible")
		}
	case strings.HasPrefix(first, "*"):
		l.current, l.chain = l.tables[rules.Table(first[1:])], ""
	case l.current == nil:
		// The line belongs to a table that we never write.
		return
	case strings.HasPrefix(first, ":"):
		l.addChain(first[1:])
	case first == "-N":
		l.addChain(chain)
	case first == "-A" && l.isMeshChain(chain):
		l.current.chains[chain].add(line)
	case first == "-A":
		l.addOtherRule(chain, line)
	}
}

func (l *listing) addChain(name string) {
	if l.isMeshChain(name) && len(l.current.chains) < maxChains {
		l.current.chains[name] = &listedChain{}
	}
}

func (c *listedChain) add(line string) {
	if c == nil {
		return
	}
	if c.rules.add(line) {
		c.tagged++
	}
	c.translates = c.translates || strings.Contains(line, " -j REDIRECT") || strings.Contains(line, " -j SNAT")
	c.tproxies = c.tproxies || strings.Contains(line, " -j TPROXY")
}

func (l *listing) addOtherRule(chain, line string) {
	if chain != l.chain {
		l.chain, l.number = chain, 0
	}
	l.number++
	t, words := l.current, strings.Fields(line)
	n := len(words)
	inOrOut := chain == "PREROUTING" || chain == "OUTPUT"
	jumps := n >= 4 && (words[n-2] == "-j" || words[n-2] == "-g") && l.isMeshChain(words[n-1])
	marks := t.name == rules.Mangle && (strings.Contains(line, "mark 0x539 ") || strings.Contains(line, "xmark 0x53a/"))
	skips := n == 6 && words[5] == "RETURN" && l.want.NamesInterface(words[3])
	// A script cannot name a chain that has a line break in its name, and neither we nor Istio make one.
	canBeNamed := !strings.Contains(chain, "\n")
	if (jumps || inOrOut && (marks || skips)) && canBeNamed && len(t.entries) < maxEntries {
		e := entry{chain: chain, line: line, jumps: jumps, ownAhead: t.ownIn[chain]}
		if strings.Contains(line, "\n") {
			e.number = l.number
		}
		t.entries = append(t.entries, e)
		return
	}
	t.own++
	if inOrOut || chain == "POSTROUTING" {
		t.ownIn[chain]++
	}
}

func (l *listing) addJump(e entry) {
	if t := l.current; len(t.entries) < maxEntries {
		e.jumps, e.ownAhead = true, t.ownIn[e.chain]
		t.entries = append(t.entries, e)
	}
}

// finish gives the pod back the rules that only look like those of Istio's sidecar mode.
func (l *listing) finish() {
	if l.tables[rules.NAT].chains["ISTIO_REDIRECT"] != nil {
		return
	}
	for _, t := range l.tables {
		var jumps []entry
		returned := map[string]int{}
		for _, e := range t.entries {
			if e.jumps {
				e.ownAhead += returned[e.chain]
				jumps = append(jumps, e)
			} else {
				returned[e.chain]++
				t.own++
			}
		}
		t.entries = jumps
	}
}

// position returns how many of the pod's rules stand ahead of the mesh's in a built-in chain.
func (t *listedTable) position(chain string) int {
	at := slices.IndexFunc(t.entries, func(e entry) bool { return e.chain == chain && e.jumps })
	if at < 0 {
		at = slices.IndexFunc(t.entries, func(e entry) bool { return e.chain == chain })
	}
	if at < 0 {
		return 0
	}
	return t.entries[at].ownAhead
}

func jumpLine(slot rules.Slot) string { return "-A " + slot.Builtin() + " -j " + slot.IptablesChain() }

// reached returns a slot's chain if its built-in chain jumps there, and otherwise an empty one.
func (l *listing) reached(slot rules.Slot) listedChain {
	t := l.tables[slot.Table]
	chain := t.chains[slot.IptablesChain()]
	isJump := func(e entry) bool { return e.line == jumpLine(slot) }
	if chain == nil || !slices.ContainsFunc(t.entries, isJump) {
		return listedChain{}
	}
	return *chain
}

// holding sums up one family.
func (l *listing) holding() (h rules.Holding) {
	tagged, translates := 0, false
	for _, t := range l.tables {
		h.Present = h.Present || len(t.chains) > 0
		for _, c := range t.chains {
			tagged += c.tagged
			translates = translates || c.translates
		}
		for _, slot := range rules.Slots {
			h.OwnFirst = h.OwnFirst || slot.Table == t.name && t.position(slot.Builtin()) > 0
		}
	}
	main := l.reached(rules.NATOut)
	if l.scope == rules.OnHost {
		main = l.reached(rules.NATPost)
	}
	in := l.reached(l.want.InboundSlot())
	h.Present = h.Present || l.unreadable
	h.Istio = tagged == 0 && translates && main.rules.count > 0
	h.Ours = h.Present && !h.Istio
	h.Outbound = main.translates && main.tagged == main.rules.count
	h.Inbound = (in.translates || in.tproxies) && in.tagged == in.rules.count
	h.OwnNAT = l.tables[rules.NAT].own > 0
	return h
}

// A checksum stands for a chain's rules, in order.
type checksum struct {
	count int
	sum   uint64
}

var seed = maphash.MakeSeed()

// add takes a rule, and reports whether it has our comment. Of the comment only the digest counts.
// The order of the options does not, since iptables prints them in an order of its own.
func (c *checksum) add(line string) (tagged bool) {
	before, rest, _ := strings.Cut(line, ` --comment "`)
	comment, after, _ := strings.Cut(rest, `"`)
	digest := rules.DigestOf(comment)
	sum := maphash.String(seed, digest)
	var option maphash.Hash
	option.SetSeed(seed)
	previous := ""
	for word := range strings.FieldsSeq(before + after) {
		if previous != "!" && (word == "!" || word[0] == '-') {
			sum += option.Sum64()
			option.Reset()
		}
		if previous == "-s" || previous == "-d" {
			// The C library spells some IPv6 addresses in another way than Go does.
			if prefix, err := netip.ParsePrefix(word); err == nil {
				word = prefix.String()
			}
		}
		_, _ = option.WriteString(word)
		_ = option.WriteByte(' ')
		previous = word
	}
	c.count++
	c.sum = maphash.Comparable(seed, [2]uint64{c.sum, sum + option.Sum64()})
	return digest != ""
}
