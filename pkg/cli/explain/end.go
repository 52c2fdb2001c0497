// Package explain follows a connection through the rules of the pods at its two ends.
package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// End is a pod, and what it does with a connection.
type End struct {
	agentapi.PodStatus
	// Kind and File say where a pod in a manifest comes from.
	Kind string `json:"kind,omitempty"`
	File string `json:"file,omitempty"`
	// Mistakes are also in Problem and Warnings. Here each has its fix.
	Mistakes []cluster.Mistake `json:"mistakes,omitempty"`
	// Template is the path to the pod's template, in a manifest whose workload has several.
	Template string        `json:"template,omitempty"`
	Capture  rules.Capture `json:"capture,omitzero"`
	// Connection is nil if none was traced, or if the pod is in the mesh and has no valid plan.
	Connection *rules.Verdict `json:"connection,omitempty"`
	// DecidedBy is Connection.Why with the annotation's value.
	DecidedBy string `json:"decidedBy,omitempty"`
	// Assumptions name what a manifest does not say, and had to be guessed. Each goes on from "assuming".
	Assumptions []string `json:"assumptions,omitempty"`
	// Protection and NodeCaveats are those of the pod's node.
	Protection  string   `json:"protection,omitempty"`
	NodeCaveats []string `json:"nodeCaveats,omitempty"`

	// Addresses are the pod's, or one that stands in for them.
	Addresses []netip.Addr `json:"-"`
}

// These are reserved addresses, which no connection that is asked about will name.
var (
	standInIPv4 = netip.MustParseAddr("192.0.0.8")
	standInIPv6 = netip.MustParseAddr("100::8")
)

// NewEnd returns a pod as an End, and traces the connection unless that is nil.
func NewEnd(known cluster.Explained, conn *rules.Connection) End {
	end := describe(known.Pod)
	if conn != nil {
		end = trace(known.Pod, *conn)
	}
	end.Mistakes = known.Mistakes
	cluster.Blame(&end.PodStatus, known.Mistakes)
	if known.Node != nil {
		end.Protection, end.NodeCaveats = known.Node.Protection, known.Node.Caveats
	}
	return end
}

func describe(pod agentapi.Explanation) End {
	end := End{PodStatus: pod.PodStatus, Capture: pod.Capture, Addresses: pod.Addresses}
	if len(end.Addresses) == 0 {
		end.Addresses = []netip.Addr{standInIPv4}
	}
	return end
}

// trace says where a connection lands in a pod. An inbound one needs no address in To, and then goes
// to the pod's address in the source's family.
func trace(pod agentapi.Explanation, conn rules.Connection) End {
	end := describe(pod)
	if len(pod.Addresses) == 0 && (conn.To.Addr().Is6() || conn.From.Is6()) {
		end.Addresses = []netip.Addr{standInIPv6}
		if sidecar := pod.Capture.Sidecar; sidecar != nil && !sidecar.DualStack {
			end.Warnings = append(slices.Clip(end.Warnings),
				"this assumes that the pod has only IPv6; for a dual-stack pod, give both addresses to --pod-ip")
		}
	}
	if !conn.To.Addr().IsValid() {
		conn.To = netip.AddrPortFrom(inFamily(end.Addresses, []netip.Addr{conn.From}), conn.To.Port())
	}
	if pod.Mode == mesh.None || pod.Capture != (rules.Capture{}) {
		end.Connection = new(pod.Capture.Trace(end.Addresses, conn))
		end.DecidedBy = withValue(end.Connection.Why, pod)
	}
	return end
}

// inFamily returns the first of addrs whose family a peer has too, or else the very first.
func inFamily(addrs, peer []netip.Addr) netip.Addr {
	for _, addr := range addrs {
		if slices.ContainsFunc(peer, func(other netip.Addr) bool { return other.BitLen() == addr.BitLen() }) {
			return addr
		}
	}
	return addrs[0]
}

// Certain reports whether Connection says what happens, and not only what should.
func (e End) Certain() bool {
	// A manifest's pod has no state.
	inForce := []agentapi.State{"", agentapi.Outside, agentapi.Captured, agentapi.Unserved, agentapi.Bypassed}
	return slices.Contains(inForce, e.State) && len(e.Assumptions) == 0
}

// Healthy reports whether the pod needs nobody's attention.
func (e End) Healthy() bool { return e.Problem == "" && (e.State == "" || e.State.Healthy()) }

// withValue adds its value to the name of an annotation.
func withValue(why string, pod agentapi.Explanation) string {
	value, set := pod.Annotations[why]
	switch {
	case pod.Edited && strings.Contains(why, "istio.io/"):
		return why + ", as it was when the sandbox was made"
	case set:
		return fmt.Sprintf("%s: %.200q", why, value)
	case why == annotation.DNSCapture:
		return "AMBIENT_DNS_CAPTURE, since " + why + " is not set"
	case strings.Contains(why, "istio.io/"):
		return "the default of " + why
	}
	return why
}
