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
	excludes := func(f rules.Family) bool { return slices.Contains(s.ExcludeOutboundRanges, f.Everything()) }
	return len(s.OutboundRanges)+len(s.OutboundPorts) == 0 || slices.ContainsFunc(s.ExcludeOutboundPorts, isEveryPort) ||
		excludes(rules.IPv4) && (!s.DualStack || excludes(rules.IPv6))
}

func isEveryPort(r rules.PortRange) bool { return r.First <= 1 && r.Last == 65535 }
