// Package redirect puts a pod's capture rules into the kernel, and tells whether they are there.
//
// A Capture becomes one small rule model (model.go, built by sidecar.go, ambient.go and host.go).
// The nftables and iptables back ends render that model, and Trace walks it.
//
// Each rule carries a digest of itself as its comment, and that is what Check reads back. Somebody
// who rewrites a rule and copies its comment goes unnoticed; they already have NET_ADMIN in the pod.
package redirect

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Capture says which of a pod's traffic goes to a proxy. At most one field is set; the zero value
// captures nothing.
type Capture struct {
	Sidecar *Sidecar `json:"sidecar,omitempty"`
	Ambient *Ambient `json:"ambient,omitempty"`
}

// Sidecar describes capture by an Envoy in the pod. Its JSON form is stored in sandbox records.
type Sidecar struct {
	UID         uint32 `json:"uid"`
	GID         uint32 `json:"gid"`
	TProxy      bool   `json:"tproxy,omitempty"`
	DNS         bool   `json:"dns,omitempty"`
	DualStack   bool   `json:"dualStack,omitempty"`
	DropInvalid bool   `json:"dropInvalid,omitempty"`

	// AllInbound captures every port but the excluded ones. Otherwise just InboundPorts are captured.
	AllInbound          bool        `json:"allInbound,omitempty"`
	InboundPorts        []PortRange `json:"inboundPorts,omitempty"`
	ExcludeInboundPorts []PortRange `json:"excludeInboundPorts,omitempty"`

	OutboundPorts         []PortRange    `json:"outboundPorts,omitempty"`
	ExcludeOutboundPorts  []PortRange    `json:"excludeOutboundPorts,omitempty"`
	OutboundRanges        []netip.Prefix `json:"outboundRanges,omitempty"`
	ExcludeOutboundRanges []netip.Prefix `json:"excludeOutboundRanges,omitempty"`

	ExcludeInterfaces []Interface `json:"excludeInterfaces,omitempty"`
	VirtualInterfaces []Interface `json:"virtualInterfaces,omitempty"`
	// Kubevirt says that VirtualInterfaces came from the older of their two annotations.
	Kubevirt bool `json:"kubevirt,omitempty"`
}

// Ambient describes capture by the node's ztunnel.
type Ambient struct {
	DNS               bool        `json:"dns,omitempty"`
	IPv6              bool        `json:"ipv6,omitempty"`
	BypassInbound     bool        `json:"bypassInbound,omitempty"`
	VirtualInterfaces []Interface `json:"virtualInterfaces,omitempty"`
	Probe             ProbeSource `json:"probe"`
}

// ProbeSource holds the addresses that the node's own connections to ambient pods come from.
type ProbeSource struct {
	IPv4 netip.Addr `json:"ipv4"`
	IPv6 netip.Addr `json:"ipv6"`
}

func (p ProbeSource) of(f family) netip.Addr {
	if f == ipv6 {
		return p.IPv6
	}
	return p.IPv4
}

// MissesIPv6 reports whether a pod with these addresses has IPv6 traffic that is not captured.
func (c Capture) MissesIPv6(addrs []netip.Addr) bool {
	return c != Capture{} && slices.ContainsFunc(addrs, netip.Addr.Is6) && !c.wantsIPv6(networkOf(addrs))
}

// wantsIPv6 says whether to write IPv6 rules. IPv4 rules are always written, and IPv6 rules as soon
// as the proxy listens for them, so that a link-local or later address is no way around the proxy.
func (c Capture) wantsIPv6(n network) bool {
	switch {
	case c.Ambient != nil:
		return c.Ambient.IPv6 && n.ipv6
	case c.Sidecar != nil:
		onlyIPv6 := len(n.addrs) > 0 && !slices.ContainsFunc(n.addrs, netip.Addr.Is4)
		return onlyIPv6 || c.Sidecar.DualStack && n.ipv6
	}
	return false
}

func (c Capture) rules(n network) *ruleset {
	rs := &ruleset{}
	for _, f := range familiesWith(c.wantsIPv6(n)) {
		switch {
		case c.Sidecar != nil:
			c.Sidecar.build(rs, f)
		case c.Ambient != nil:
			c.Ambient.build(rs, f)
		}
	}
	return rs
}

// PortRange is one port or an inclusive range of them.
type PortRange struct{ First, Last uint16 }

func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// MarshalText gives the form that UnmarshalText reads.
func (r PortRange) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads "80" or "8000-8100".
func (r *PortRange) UnmarshalText(text []byte) error {
	from, to, isRange := strings.Cut(string(text), "-")
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if errFirst != nil || errLast != nil || first > last {
		return fmt.Errorf("%q is not a port up to 65535 or a range such as 8000-8100", text)
	}
	*r = PortRange{uint16(first), uint16(last)}
	return nil
}

// Interface is the name of a network interface. Only UnmarshalText makes one, so it never holds
// anything that iptables-restore would read as syntax or as a wildcard.
type Interface struct{ name string }

func (i Interface) String() string { return i.name }

// MarshalText gives the name.
func (i Interface) MarshalText() ([]byte, error) { return []byte(i.name), nil }

// UnmarshalText checks and takes a name.
func (i *Interface) UnmarshalText(text []byte) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.@-"
	if len(text) == 0 || len(text) > 15 || text[0] == '-' || strings.Trim(string(text), allowed) != "" {
		return fmt.Errorf("%q is not an interface name: up to 15 letters, digits and _.@-, with no wildcard", text)
	}
	i.name = string(text)
	return nil
}
