package rules

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
)

// Exemptions says, in a short phrase each, what a pod with these addresses does not capture that a
// pod with no annotations would.
func (c Capture) Exemptions(addrs []netip.Addr) []string {
	var phrases phrases
	if a := c.Ambient; a != nil {
		if a.BypassInbound {
			phrases = append(phrases, "all inbound traffic ("+annotation.BypassInbound+")")
		}
		phrases.add("inbound ports", annotation.ExcludeInboundPorts, Cond{Ports: a.ExcludeInboundPorts})
		phrases.add("outbound ports", annotation.ExcludeOutboundPorts, Cond{Ports: a.ExcludeOutboundPorts})
		phrases.add("outbound ranges", annotation.ExcludeOutboundIPRanges, Cond{Prefixes: a.ExcludeOutboundRanges})
		phrases.add("interfaces", annotation.ExcludeInterfaces, Cond{Interfaces: a.ExcludeInterfaces})
	}
	if c.Sidecar != nil {
		phrases = c.Sidecar.exemptions(addrs)
	}
	if c.MissesIPv6(addrs) {
		phrases = append(phrases, "all IPv6 traffic ("+c.ipv6Setting()+")")
	}
	return phrases
}

func (s *Sidecar) exemptions(addrs []netip.Addr) (p phrases) {
	switch {
	case s.AllInbound:
		p.add("inbound ports", annotation.ExcludeInboundPorts, Cond{Ports: withoutProxyPorts(s.ExcludeInboundPorts)})
	case len(s.InboundPorts) == 0:
		p = append(p, "all inbound traffic ("+annotation.IncludeInboundPorts+")")
	default:
		p.add("inbound ports other than", annotation.IncludeInboundPorts, Cond{Ports: s.InboundPorts})
	}
	p.add("outbound ports", annotation.ExcludeOutboundPorts, Cond{Ports: withoutProxyPorts(s.ExcludeOutboundPorts)})
	p.add("outbound ranges", annotation.ExcludeOutboundIPRanges, Cond{Prefixes: s.ExcludeOutboundRanges})
	if !s.includesEverything(addrs) {
		switch {
		case len(s.OutboundRanges) > 0:
			p.add("outbound ranges other than", annotation.IncludeOutboundIPRanges, Cond{Prefixes: s.OutboundRanges})
		case len(s.OutboundPorts) > 0:
			p.add("outbound ports other than", annotation.IncludeOutboundPorts, Cond{Ports: s.OutboundPorts})
		default:
			p = append(p, "all outbound traffic ("+annotation.IncludeOutboundIPRanges+")")
		}
	}
	p.add("interfaces", annotation.ExcludeInterfaces, Cond{Interfaces: s.ExcludeInterfaces})
	return p
}

// includesEverything reports whether the outbound ranges cover each family that the pod has an address in.
func (s *Sidecar) includesEverything(addrs []netip.Addr) bool {
	if len(addrs) == 0 {
		return slices.Contains(s.OutboundRanges, IPv4.Everything())
	}
	for _, addr := range addrs {
		if !slices.Contains(s.OutboundRanges, FamilyOf(addr).Everything()) {
			return false
		}
	}
	return true
}

// withoutProxyPorts drops the ports that the injector excludes in every pod.
func withoutProxyPorts(ports []PortRange) []PortRange {
	return slices.DeleteFunc(slices.Clone(ports), func(r PortRange) bool {
		return r.First == r.Last && slices.Contains(proxyOwnPorts, r.First)
	})
}

type phrases []string

// add names the first few items of a list, unless it is empty.
func (p *phrases) add(what, key string, list Cond) {
	const most = 4
	if list.Len() == 0 {
		return
	}
	first := Cond{
		Interfaces: list.Interfaces[:min(most, len(list.Interfaces))],
		Prefixes:   list.Prefixes[:min(most, len(list.Prefixes))],
		Ports:      list.Ports[:min(most, len(list.Ports))],
	}
	text := strings.Join(first.items(), ", ")
	if list.Len() > most {
		text += fmt.Sprintf(" and %d more", list.Len()-most)
	}
	*p = append(*p, fmt.Sprintf("%s %s (%s)", what, text, key))
}

// ipv6Setting names the setting that decides whether the pod's IPv6 traffic is captured.
func (c Capture) ipv6Setting() string {
	if c.Sidecar != nil {
		return annotation.ProxyDualStack
	}
	return "AMBIENT_IPV6"
}
