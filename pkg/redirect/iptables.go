package redirect

import (
	"fmt"
	"slices"
	"strings"
)

// iptables has no sets that every kernel offers, so a list becomes a rule per item, and two lists
// in one rule multiply.
const maxIptablesRules = 1 << 16

var iptablesTables = []string{"raw", "mangle", "nat"}

func (s slot) builtin() string { return strings.ToUpper(s.hook) }

// iptablesChain uses the names of Istio's ambient mode, so that Istio can take the rules back over.
func (s slot) iptablesChain() string {
	return map[string]string{"prerouting": "ISTIO_PRERT", "output": "ISTIO_OUTPUT", "postrouting": "ISTIO_POSTRT"}[s.hook]
}

func (s slot) jump() string { return fmt.Sprintf("-A %s -j %s", s.builtin(), s.iptablesChain()) }

func ipsetName(f family) string { return pick(f, "istio-inpod-probes-v4", "istio-inpod-probes-v6") }

// iptablesLines spells a slot's rules as iptables-restore reads them.
func iptablesLines(rs *ruleset, s slot, f family) (lines []string, err error) {
	for _, r := range rs.in(s, f) {
		heads := []string{"-A " + s.iptablesChain()}
		for _, m := range r.conds {
			options := m.iptables(f)
			if len(lines)+len(heads)*len(options) > maxIptablesRules {
				return nil, fmt.Errorf("%s needs more than %d iptables rules; shorten the lists or use nftables", r.why, maxIptablesRules)
			}
			var product []string
			for _, head := range heads {
				product = append(product, each(options, func(o string) string { return head + " " + o })...)
			}
			heads = product
		}
		tail := fmt.Sprintf(" -m comment --comment %q -j %s", r.tag(), r.action.iptables())
		lines = append(lines, each(heads, func(head string) string { return head + tail })...)
	}
	return lines, nil
}

// iptables returns alternatives, of which a packet must meet one. Negated lists fit in one.
func (m cond) iptables(f family) []string {
	bang := choose(m.negated, "! ", "")
	perItem := func(flag string) []string {
		return each(m.items(), func(item string) string { return bang + flag + " " + item })
	}
	ports := func(flag string) (options []string) {
		// multiport takes 15 values, and a range counts as two.
		for chunk := range slices.Chunk(m.items(), 7) {
			options = append(options, "-m multiport "+bang+flag+" "+strings.ReplaceAll(strings.Join(chunk, ","), "-", ":"))
		}
		return options
	}
	var option string
	switch m.field {
	case inInterface:
		return perItem("-i")
	case outInterface:
		return perItem("-o")
	case source:
		return perItem("-s")
	case destination:
		return perItem("-d")
	case sourcePort:
		return ports("--sports")
	case destinationPort:
		return ports("--dports")
	case protocol:
		option = "-p " + m.protocolName()
	case socketUID:
		option = fmt.Sprintf("-m owner %s--uid-owner %d", bang, m.value)
	case socketGID:
		option = fmt.Sprintf("-m owner %s--gid-owner %d", bang, m.value)
	case packetMark:
		option = "-m mark " + bang + "--mark " + masked(m.value, m.mask)
	case connMark:
		option = "-m connmark " + bang + "--mark " + masked(m.value, m.mask)
	case connState:
		option = "-m conntrack --ctstate " + strings.ToUpper(m.stateNames())
	case localSocket:
		option = "-m owner --socket-exists"
	case enrolledPod:
		option = "-m set --match-set " + ipsetName(f) + " dst"
	}
	return []string{option}
}

func (a action) iptables() string {
	switch a.verb {
	case pass:
		return "RETURN"
	case drop:
		return "DROP"
	case redirectTo:
		return fmt.Sprint("REDIRECT --to-ports ", a.value)
	case tproxyTo:
		return fmt.Sprintf("TPROXY --on-port %d --tproxy-mark %#x", a.value, tproxyMark)
	case sourceNAT:
		return fmt.Sprint("SNAT --to-source ", a.addr)
	case setMark:
		return fmt.Sprintf("MARK --set-mark %#x", a.value)
	case setConnMark:
		return fmt.Sprintf("CONNMARK --set-xmark %#x/%#x", a.value, a.mask)
	case restoreMark:
		return "CONNMARK --restore-mark"
	default:
		return fmt.Sprint("CT --zone ", a.value)
	}
}
