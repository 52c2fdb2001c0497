package mesh

import (
	"cmp"
	"fmt"
	"slices"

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
	// An init container that ends before the proxy starts may use the proxy's ids, as Istio's docs advise.
	keepsRunning := func(c Container) bool { return c.RestartPolicy == "Always" }
	for i, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		if container.Name == proxyContainer || i >= len(pod.Spec.Containers) && !keepsRunning(container) {
			continue
		}
		const text = "its container %s runs as the proxy's %s %d, so the rules let its outbound traffic past the proxy"
		own, inherited := container.SecurityContext, pod.Spec.SecurityContext
		switch {
		case *cmp.Or(own.RunAsUser, inherited.RunAsUser, new(uint32)) == s.UID:
			return fmt.Sprintf(text, container.Name, "uid", s.UID)
		case *cmp.Or(own.RunAsGroup, inherited.RunAsGroup, new(uint32)) == s.GID:
			return fmt.Sprintf(text, container.Name, "gid", s.GID)
		}
	}
	return ""
}

func capturesNoInbound(s *rules.Sidecar) bool {
	if s.AllInbound {
		return slices.ContainsFunc(s.ExcludeInboundPorts, isEveryPort)
	}
	return len(s.InboundPorts) == 0
}

func capturesNoOutbound(s *rules.Sidecar) bool {
	excludes := func(f rules.Family) bool { return slices.Contains(s.ExcludeOutboundRanges, f.Everything()) }
	return len(s.OutboundRanges)+len(s.OutboundPorts) == 0 || slices.ContainsFunc(s.ExcludeOutboundPorts, isEveryPort) ||
		excludes(rules.IPv4) && (!s.DualStack || excludes(rules.IPv6))
}

func isEveryPort(r rules.PortRange) bool { return r.First <= 1 && r.Last == 65535 }
