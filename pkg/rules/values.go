package rules

import (
	"fmt"
	"strconv"
	"strings"
)

// PortRange is one port or an inclusive range of them.
type PortRange struct{ First, Last uint16 }

// ParsePortRange reads "80" or "8000-8100".
func ParsePortRange(text string) (PortRange, error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if errFirst != nil || errLast != nil || first > last {
		return PortRange{}, fmt.Errorf("%.60q is not a port up to 65535 or a range such as 8000-8100", text)
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return strconv.Itoa(int(r.First)) + "-" + strconv.Itoa(int(r.Last))
}

func (r PortRange) contains(port uint16) bool { return r.First <= port && port <= r.Last }

// MarshalText gives the form that UnmarshalText reads.
func (r PortRange) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads "80" or "8000-8100".
func (r *PortRange) UnmarshalText(text []byte) (err error) {
	*r, err = ParsePortRange(string(text))
	return err
}

// Interface is the name of a network interface or, with + at its end, the start of a name. Only
// parsing makes one, so it never holds anything that iptables-restore would read as syntax.
type Interface struct{ name string }

// ParseInterface reads "eth0" or "br+".
func ParseInterface(text string) (Interface, error) {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.@-"
	stem := strings.TrimSuffix(text, "+")
	if stem == "" || len(text) > 15 || stem[0] == '-' || strings.Trim(stem, allowed) != "" {
		return Interface{}, fmt.Errorf(
			"%.60q is not an interface name: up to 15 letters, digits and _.@-, where a last + is a wildcard", text)
	}
	return Interface{text}, nil
}

func (i Interface) String() string { return i.name }

// Stem returns the name without a wildcard, and whether it had one.
func (i Interface) Stem() (stem string, wildcard bool) { return strings.CutSuffix(i.name, "+") }

func (i Interface) matches(name string) bool {
	stem, wildcard := i.Stem()
	return name == stem || wildcard && strings.HasPrefix(name, stem)
}

// MarshalText gives the name.
func (i Interface) MarshalText() ([]byte, error) { return []byte(i.name), nil }

// UnmarshalText checks and takes a name.
func (i *Interface) UnmarshalText(text []byte) (err error) {
	*i, err = ParseInterface(string(text))
	return err
}
