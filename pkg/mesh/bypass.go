package mesh

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

// WhyBypassed says how a sidecar pod's own spec takes its traffic around the proxy although it has the rules of c.
// It is empty for any other pod.
func WhyBypassed(pod *Pod, c rules.Capture) string {
	s := c.Sidecar
	if s == nil {
		return ""
	}
	if capturesNoInbound(s) && capturesNoOutbound(s) {
		return fmt.Sprintf("its annotations capture no traffic at all; see %s and %s",
			annotation.IncludeInboundPorts, annotation.IncludeOutboundIPRanges)
	}
	if excludesOnlyInterface(pod, s) {
		return "its annotations capture no traffic at all; " + annotation.ExcludeInterfaces + " has its only interface"
	}
	const text = "its container %s runs as the proxy's %s %d, so the rules let its outbound traffic past the proxy"
	switch name, user := application(pod, s); {
	case name != "" && user.UID == s.UID:
		return fmt.Sprintf(text, name, "uid", s.UID)
	case name != "" && user.GID == s.GID:
		return fmt.Sprintf(text, name, "gid", s.GID)
	}
	return ""
}

// A User says whose a container's processes are.
type User struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
}

// Application returns the user that a pod's spec gives its application, or root where it names none.
func Application(pod *Pod, c rules.Capture) User {
	_, user := application(pod, c.Sidecar)
	return user
}

// application picks a container that the sidecar's rules mistake for the proxy, and otherwise the first one.
func application(pod *Pod, s *rules.Sidecar) (name string, user User) {
	for i, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		// An init container that ends before the proxy starts may use the proxy's ids, as Istio's docs advise.
		endsEarly := i >= len(pod.Spec.Containers) && container.RestartPolicy != "Always"
		if container.Name == proxyContainer || endsEarly {
			continue
		}
		own, inherited := container.SecurityContext, pod.Spec.SecurityContext
		candidate := User{
			UID: *cmp.Or(own.RunAsUser, inherited.RunAsUser, new(uint32)),
			GID: *cmp.Or(own.RunAsGroup, inherited.RunAsGroup, new(uint32)),
		}
		if s != nil && (candidate.UID == s.UID || candidate.GID == s.GID) {
			return container.Name, candidate
		}
		if name == "" {
			name, user = container.Name, candidate
		}
	}
	return name, user
}

func capturesNoInbound(s *rules.Sidecar) bool {
	if s.AllInbound {
		return slices.ContainsFunc(s.ExcludeInboundPorts, isEveryPort)
	}
	return len(s.InboundPorts) == 0
}

func capturesNoOutbound(s *rules.Sidecar) bool {
	excluded := joinRanges(s.ExcludeOutboundRanges)
	isCaptured := func(p netip.Prefix) bool { return !excluded.holds(p) }
	return len(s.OutboundPorts) == 0 && !slices.ContainsFunc(s.OutboundRanges, isCaptured) ||
		slices.ContainsFunc(s.ExcludeOutboundPorts, isEveryPort) ||
		excluded.holds(rules.IPv4.Everything()) && (!s.DualStack || excluded.holds(rules.IPv6.Everything()))
}

// A rangeSet has some ranges, and each range of which it has both halves.
type rangeSet map[netip.Prefix]bool

func joinRanges(ranges []netip.Prefix) rangeSet {
	set, halves := rangeSet{}, map[netip.Prefix]int{}
	for _, p := range ranges {
		for p.IsValid() && !set[p] {
			set[p] = true
			p = doubled(p)
			if halves[p]++; halves[p] < 2 {
				break
			}
		}
	}
	return set
}

func (set rangeSet) holds(p netip.Prefix) bool {
	for p.IsValid() && !set[p] {
		p = doubled(p)
	}
	return p.IsValid()
}

// doubled returns the range of which p is one half. That is invalid for a whole family.
func doubled(p netip.Prefix) netip.Prefix { return netip.PrefixFrom(p.Addr(), p.Bits()-1).Masked() }

// excludesOnlyInterface reports whether a pod with no second network and no guests excludes its first interface.
func excludesOnlyInterface(pod *Pod, s *rules.Sidecar) bool {
	// containerd and CRI-O both give it this name.
	const first = "eth0"
	isFirst := func(i rules.Interface) bool {
		stem, wildcard := i.Stem()
		return stem == first || wildcard && strings.HasPrefix(first, stem)
	}
	if len(s.VirtualInterfaces) > 0 || !slices.ContainsFunc(s.ExcludeInterfaces, isFirst) {
		return false
	}
	networks, err := multusNetworks(pod.Annotations[annotation.Networks])
	return err == nil && !slices.ContainsFunc(networks, func(name string) bool { return name != "" && name != multusName })
}

func isEveryPort(r rules.PortRange) bool { return r.First <= 1 && r.Last == 65535 }
