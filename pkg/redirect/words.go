package redirect

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// words says all that the rule does, so its digest stands for the rule.
func (r rule) words() string {
	if len(r.conds) == 0 {
		return "anything: " + r.action.words()
	}
	return strings.Join(each(r.conds, cond.words), ", ") + ": " + r.action.words()
}

func (m cond) words() string {
	list := strings.Join(m.items(), " or ")
	var text string
	switch m.field {
	case protocol:
		text = strings.ToUpper(m.protocolName())
	case inInterface:
		text = "arriving on " + list
	case outInterface:
		text = "leaving by " + list
	case source:
		text = "from " + list
	case destination:
		text = "to " + list
	case sourcePort:
		text = "from port " + list
	case destinationPort:
		text = "to port " + list
	case socketUID:
		text = fmt.Sprint("sent by uid ", m.value)
	case socketGID:
		text = fmt.Sprint("sent by gid ", m.value)
	case packetMark:
		text = "marked " + masked(m.value, m.mask)
	case connMark:
		text = "of a connection marked " + masked(m.value, m.mask)
	case connState:
		text = "in state " + m.stateNames()
	case localSocket:
		text = "sent by a local socket"
	case enrolledPod:
		text = "to an ambient pod"
	}
	return choose(m.negated, "not ", "") + text
}

func (a action) words() string {
	switch a.verb {
	case pass:
		return "pass"
	case drop:
		return "drop"
	case redirectTo:
		return fmt.Sprint("redirect to port ", a.value)
	case tproxyTo:
		return fmt.Sprint("hand to port ", a.value, " by TPROXY")
	case sourceNAT:
		return fmt.Sprint("change the source to ", a.addr)
	case setMark:
		return "mark " + masked(a.value, allBits)
	case setConnMark:
		return "mark the connection " + masked(a.value, a.mask)
	case restoreMark:
		return "copy the connection's mark"
	default:
		return fmt.Sprint("track in zone ", a.value)
	}
}

func (m cond) protocolName() string { return choose(m.value == unix.IPPROTO_TCP, "tcp", "udp") }

func (m cond) stateNames() string {
	return choose(m.value == stateInvalid, "invalid", "established,related")
}

func masked(value, mask uint32) string {
	if mask == allBits {
		return fmt.Sprintf("%#x", value)
	}
	return fmt.Sprintf("%#x/%#x", value, mask)
}
