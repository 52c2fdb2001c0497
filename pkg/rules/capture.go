// Package rules turns a pod's capture settings into rules, and does not touch the kernel.
//
// A Capture becomes a Set (model.go; built by sidecar.go, ambient.go and host.go). The back ends
// render that one model, Trace walks it, and Words, Nftables and Iptables print it.
package rules

import (
	"net/netip"
	"slices"
)

// Capture says which of a pod's traffic goes to a proxy. At most one field is set; the zero value
// captures nothing. What a field points to must not change once the Capture is in use.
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
	// ResetIPv6 resets the IPv6 connections that DualStack would capture. ForSandbox sets it.
	ResetIPv6 bool `json:"resetIPv6,omitempty"`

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

	// The exclusions mean what a sidecar's do.
	ExcludeInboundPorts   []PortRange    `json:"excludeInboundPorts,omitempty"`
	ExcludeOutboundPorts  []PortRange    `json:"excludeOutboundPorts,omitempty"`
	ExcludeOutboundRanges []netip.Prefix `json:"excludeOutboundRanges,omitempty"`
	ExcludeInterfaces     []Interface    `json:"excludeInterfaces,omitempty"`
}

// ProbeSource holds the addresses that the node's own connections to ambient pods come from.
type ProbeSource struct {
	IPv4 netip.Addr `json:"ipv4"`
	IPv6 netip.Addr `json:"ipv6"`
}

// DefaultProbeSource returns the addresses that Istio uses, which running pods have in their rules.
func DefaultProbeSource() ProbeSource {
	return ProbeSource{
		IPv4: netip.MustParseAddr("169.254.7.127"),
		IPv6: netip.MustParseAddr("fd16:9254:7127:1337:ffff:ffff:ffff:ffff"),
	}
}

// Of returns the address of one family.
func (p ProbeSource) Of(f Family) netip.Addr {
	if f == IPv6 {
		return p.IPv6
	}
	return p.IPv4
}

// MissesIPv6 reports whether a pod with these addresses has IPv6 traffic that goes past its proxy.
func (c Capture) MissesIPv6(addrs []netip.Addr) bool {
	return c != Capture{} && slices.ContainsFunc(addrs, netip.Addr.Is6) && StackOf(c, addrs) == IPv4Only
}

// StackOf says which families to write rules for, in a pod with these routable addresses that has
// IPv6 switched on. IPv4 rules are always written, and IPv6 rules as soon as the proxy listens for
// them, so that a link-local or later address is no way around the proxy.
func StackOf(c Capture, addrs []netip.Addr) Stack {
	onlyIPv6 := len(addrs) > 0 && !slices.ContainsFunc(addrs, netip.Addr.Is4)
	switch {
	case c.Ambient != nil && c.Ambient.IPv6:
		return DualStack
	case c.Sidecar != nil && (c.Sidecar.DualStack || c.Sidecar.ResetIPv6 || onlyIPv6):
		return DualStack
	}
	return IPv4Only
}

// Build returns the rules of a pod, as the release with that format writes them.
func Build(c Capture, stack Stack, format Format) *Set {
	set := &Set{Format: format}
	for _, f := range stack.Families() {
		switch {
		case f == IPv6 && c.ResetsIPv6():
			c.Sidecar.resetIPv6(set)
		case c.Sidecar != nil:
			c.Sidecar.build(set, f)
		case c.Ambient != nil:
			c.Ambient.build(set, f)
		}
	}
	return set
}

// usual returns the rules of a pod that has these addresses, ::1 and a link-local address.
func (c Capture) usual(addrs []netip.Addr) *Set { return Build(c, StackOf(c, addrs), Current) }

// ListItems counts the items in all of a capture's lists, which is what its size grows with.
func ListItems(c Capture) int {
	if s := c.Sidecar; s != nil {
		return len(s.InboundPorts) + len(s.ExcludeInboundPorts) + len(s.OutboundPorts) + len(s.ExcludeOutboundPorts) +
			len(s.OutboundRanges) + len(s.ExcludeOutboundRanges) + len(s.ExcludeInterfaces) + len(s.VirtualInterfaces)
	}
	if a := c.Ambient; a != nil {
		return len(a.ExcludeInboundPorts) + len(a.ExcludeOutboundPorts) + len(a.ExcludeOutboundRanges) +
			len(a.ExcludeInterfaces) + len(a.VirtualInterfaces)
	}
	return 0
}

// IsProxyPort reports whether rules send traffic to this port of the proxy.
func IsProxyPort(port uint16) bool {
	return port == outboundPort || port == inboundPort || port == DNSProxyPort
}

// IsProxyConnMark reports whether rules give this mark to the proxy's connections from a client's address.
func IsProxyConnMark(mark uint32) bool {
	return slices.Contains([]uint32{ReplyMark, ambientGuestMark, TProxyMark, tproxyGuestMark}, mark&AmbientMask)
}

// CapturesInbound reports whether the capture sends any inbound connection to the proxy.
func (c Capture) CapturesInbound() bool {
	if s := c.Sidecar; s != nil {
		return s.AllInbound || len(s.InboundPorts) > 0
	}
	return c.Ambient != nil && !c.Ambient.BypassInbound
}
