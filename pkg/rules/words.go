package rules

import (
	"fmt"
	"net/netip"
	"strings"
)

// Words lists, in plain words, the rules of a pod with these addresses.
func (c Capture) Words(addrs []netip.Addr) string {
	set := c.usual(addrs)
	var b strings.Builder
	for _, f := range DualStack.Families() {
		for _, slot := range Slots {
			direction := "inbound"
			if slot.Hook == Output {
				direction = "outbound"
			}
			for i, r := range set.In(slot, f) {
				if i == 0 {
					fmt.Fprintf(&b, "%s %s (%s), in order:\n", f, direction, slot.Table)
				}
				fmt.Fprintf(&b, "  %s  [%s]\n", r.words(), r.Why)
			}
		}
	}
	return b.String()
}

// words says all that the rule does. The digests of Format1 are of these words, so while that format
// is known, the words of its rules have to stay.
func (r Rule) words() string {
	if len(r.Conds) == 0 {
		return "anything: " + r.Action.words()
	}
	conds := make([]string, len(r.Conds))
	for i, c := range r.Conds {
		conds[i] = c.words()
		if c.Negated {
			conds[i] = "not " + conds[i]
		}
	}
	return strings.Join(conds, ", ") + ": " + r.Action.words()
}

func (c Cond) words() string {
	list := strings.Join(c.items(), " or ")
	switch c.Field {
	case Protocol:
		return strings.ToUpper(c.protocolName())
	case InInterface:
		return "arriving on " + list
	case OutInterface:
		return "leaving by " + list
	case Source:
		return "from " + list
	case Destination:
		return "to " + list
	case SourcePort:
		return "from port " + list
	case DestinationPort:
		return "to port " + list
	case SocketUID:
		return fmt.Sprint("sent by uid ", c.Value)
	case SocketGID:
		return fmt.Sprint("sent by gid ", c.Value)
	case PacketMark:
		return "marked " + masked(c.Value, c.Mask)
	case ConnMark:
		return "of a connection marked " + masked(c.Value, c.Mask)
	case ConnState:
		return "in state " + c.stateNames()
	case ConnDirection:
		return "sent by the client"
	case LocalSocket:
		return "sent by a local socket"
	default:
		return "to an ambient pod"
	}
}

func (a Action) words() string {
	switch a.Verb {
	case Pass:
		return "pass"
	case Drop:
		return "drop"
	case Redirect:
		if a.Port == ResetPort {
			return fmt.Sprint("reset, by a redirect to the closed port ", a.Port)
		}
		return fmt.Sprint("redirect to port ", a.Port)
	case TProxy:
		return fmt.Sprint("hand to port ", a.Port, " by TPROXY")
	case SourceNAT:
		return fmt.Sprint("change the source to ", a.Addr)
	case SetMark:
		return "mark " + masked(a.Value, AllBits)
	case SetConnMark:
		return "mark the connection " + masked(a.Value, a.Mask)
	case RestoreMark:
		return "copy the connection's mark"
	case SetOwnZone:
		return fmt.Sprintf("track in zone %d, but not its answers", a.Value)
	default:
		return fmt.Sprint("track in zone ", a.Value)
	}
}

func (c Cond) protocolName() string {
	if c.Value == protocolTCP {
		return "tcp"
	}
	return "udp"
}

func (c Cond) stateNames() string {
	if c.Value == stateInvalid {
		return "invalid"
	}
	return "established,related"
}

func masked(value, mask uint32) string {
	if mask == AllBits {
		return fmt.Sprintf("%#x", value)
	}
	return fmt.Sprintf("%#x/%#x", value, mask)
}
