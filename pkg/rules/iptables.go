package rules

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// MaxIptablesRules limits a chain. iptables has no sets that every kernel offers, so a list becomes
// a rule per item, and two lists in one rule multiply. No plan comes near this limit, but a capture that an
// earlier release recorded can.
const MaxIptablesRules = 1 << 16

// PortsPerMatch fits multiport, which takes 15 values and counts a range as two.
const PortsPerMatch = 7

// Builtin returns the name of the slot's built-in chain.
func (s Slot) Builtin() string { return strings.ToUpper(string(s.Hook)) }

// IptablesChain returns the name of our chain. They are the names of Istio's ambient mode, so that
// Istio can take the rules back over.
func (s Slot) IptablesChain() string {
	switch s.Hook {
	case Prerouting:
		return "ISTIO_PRERT"
	case Output:
		return "ISTIO_OUTPUT"
	default:
		return "ISTIO_POSTRT"
	}
}

// IptablesLines spells a slot's rules for iptables-restore. Each option is in the form that
// iptables-save prints, so that the two can be compared.
func (s *Set) IptablesLines(slot Slot, f Family) ([]string, error) {
	var lines []string
	for _, r := range s.In(slot, f) {
		heads := []string{"-A " + slot.IptablesChain()}
		for _, c := range r.Conds {
			options := c.iptables(f)
			if len(lines)+len(heads)*len(options) > MaxIptablesRules {
				return nil, fmt.Errorf("%s needs more than %d iptables rules; shorten the lists or use nftables",
					r.Why, MaxIptablesRules)
			}
			heads = product(heads, options)
		}
		if len(heads) == 0 {
			continue
		}
		// The lines of one rule share a comment, whose digest covers them all.
		target := " -j " + r.Action.iptables(f)
		tail := fmt.Sprintf(" -m comment --comment %q", comment(r, s.Format, strings.Join(heads, "\n")+target)) + target
		for _, head := range heads {
			lines = append(lines, head+tail)
		}
	}
	return lines, nil
}

func product(heads, options []string) []string {
	all := make([]string, 0, len(heads)*len(options))
	for _, head := range heads {
		for _, option := range options {
			all = append(all, head+" "+option)
		}
	}
	return all
}

// iptables returns alternatives, of which a packet must meet one.
func (c Cond) iptables(f Family) []string {
	// "Not A" or "not B" holds for everything, so a negated list that needs several becomes its complement.
	switch {
	case c.Negated && len(c.Prefixes) > 1:
		c.Negated, c.Prefixes = false, otherRanges(f.Everything(), c.Prefixes)
	case c.Negated && len(c.Ports) > PortsPerMatch:
		c.Negated, c.Ports = false, otherPorts(c.Ports)
	}
	not := ""
	if c.Negated {
		not = "! "
	}
	switch c.Field {
	case InInterface:
		return eachWith(not+"-i ", c.Interfaces)
	case OutInterface:
		return eachWith(not+"-o ", c.Interfaces)
	case Source:
		return eachWith(not+"-s ", c.Prefixes)
	case Destination:
		return eachWith(not+"-d ", c.Prefixes)
	case SourcePort:
		return multiport(not+"--sports ", c)
	case DestinationPort:
		return multiport(not+"--dports ", c)
	case Protocol:
		return []string{"-p " + c.protocolName()}
	case SocketUID:
		return []string{fmt.Sprintf("-m owner %s--uid-owner %d", not, c.Value)}
	case SocketGID:
		return []string{fmt.Sprintf("-m owner %s--gid-owner %d", not, c.Value)}
	case PacketMark:
		return []string{"-m mark " + not + "--mark " + masked(c.Value, c.Mask)}
	case ConnMark:
		return []string{"-m connmark " + not + "--mark " + masked(c.Value, c.Mask)}
	case ConnState:
		if c.Value == stateInvalid {
			return []string{"-m conntrack --ctstate INVALID"}
		}
		return []string{"-m conntrack --ctstate RELATED,ESTABLISHED"}
	case ConnDirection:
		return []string{"-m conntrack --ctdir ORIGINAL"}
	case LocalSocket:
		return []string{"-m owner --socket-exists"}
	default:
		return []string{"-m set --match-set " + IpsetName(f) + " dst"}
	}
}

func eachWith[T fmt.Stringer](flag string, items []T) []string {
	options := make([]string, len(items))
	for i, item := range items {
		options[i] = flag + item.String()
	}
	return options
}

func multiport(flag string, c Cond) (options []string) {
	for chunk := range slices.Chunk(c.items(), PortsPerMatch) {
		options = append(options, "-m multiport "+flag+strings.ReplaceAll(strings.Join(chunk, ","), "-", ":"))
	}
	return options
}

// otherPorts returns the ports that are not in a sorted list.
func otherPorts(ports []PortRange) (others []PortRange) {
	next := 0
	for _, r := range ports {
		if int(r.First) > next {
			others = append(others, PortRange{uint16(next), r.First - 1})
		}
		next = int(r.Last) + 1
	}
	if next <= 0xffff {
		others = append(others, PortRange{uint16(next), 0xffff})
	}
	return others
}

// otherRanges returns what is left of whole without the sorted ranges, which lie within it.
func otherRanges(whole netip.Prefix, ranges []netip.Prefix) []netip.Prefix {
	switch {
	case len(ranges) == 0:
		return []netip.Prefix{whole}
	case ranges[0] == whole:
		return nil
	}
	upperBytes := whole.Addr().AsSlice()
	upperBytes[whole.Bits()/8] |= 0x80 >> (whole.Bits() % 8)
	upperAddr, _ := netip.AddrFromSlice(upperBytes)
	lower, upper := netip.PrefixFrom(whole.Addr(), whole.Bits()+1), netip.PrefixFrom(upperAddr, whole.Bits()+1)
	inLower := slices.IndexFunc(ranges, upper.Overlaps)
	if inLower < 0 {
		inLower = len(ranges)
	}
	return append(otherRanges(lower, ranges[:inLower]), otherRanges(upper, ranges[inLower:])...)
}

func (a Action) iptables(f Family) string {
	switch a.Verb {
	case Pass:
		return "RETURN"
	case Drop:
		return "DROP"
	case Redirect:
		return fmt.Sprint("REDIRECT --to-ports ", a.Port)
	case TProxy:
		return fmt.Sprintf("TPROXY --on-port %d --on-ip %s --tproxy-mark %#x/%#x",
			a.Port, f.Everything().Addr(), a.Value, AllBits)
	case SourceNAT:
		return fmt.Sprint("SNAT --to-source ", a.Addr)
	case SetMark:
		return fmt.Sprintf("MARK --set-xmark %#x/%#x", a.Value, AllBits)
	case SetConnMark:
		return fmt.Sprintf("CONNMARK --set-xmark %#x/%#x", a.Value, a.Mask)
	case RestoreMark:
		return fmt.Sprintf("CONNMARK --restore-mark --nfmask %#x --ctmask %#x", AllBits, AllBits)
	case SetOwnZone:
		return fmt.Sprint("CT --zone-orig ", a.Value)
	default:
		return fmt.Sprint("CT --zone ", a.Value)
	}
}

// Iptables spells the rules of a pod with these addresses as iptables-restore and
// ip6tables-restore read them.
func (c Capture) Iptables(addrs []netip.Addr) (v4, v6 string, err error) {
	set := c.usual(addrs)
	v4, err = set.iptablesScript(IPv4)
	if err != nil {
		return "", "", err
	}
	v6, err = set.iptablesScript(IPv6)
	return v4, v6, err
}

func (s *Set) iptablesScript(f Family) (string, error) {
	var b strings.Builder
	for _, table := range Tables {
		var chains, body []string
		for _, slot := range Slots {
			if slot.Table != table {
				continue
			}
			lines, err := s.IptablesLines(slot, f)
			if err != nil {
				return "", err
			}
			if len(lines) > 0 {
				chains = append(chains, ":"+slot.IptablesChain()+" - [0:0]")
				body = append(append(body, lines...), "-I "+slot.Builtin()+" -j "+slot.IptablesChain())
			}
		}
		if len(chains) > 0 {
			fmt.Fprintf(&b, "*%s\n%s\nCOMMIT\n", table, strings.Join(append(chains, body...), "\n"))
		}
	}
	return b.String(), nil
}
