package policy

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// tunnelLabel is set to "http" by the injector on a sidecar that takes HBONE.
const tunnelLabel = "networking.istio.io/tunnel"

// A Cause is one way in which capture makes the connection fail.
type Cause struct {
	// Check is "hbone-port", "strict-mtls" or "reset".
	Check   string `json:"check"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
	// Pods are the servers that cannot be reached for this reason.
	Pods []string `json:"pods,omitempty"`

	next string
}

// A judge gathers what stands in the way to each server.
type judge struct {
	*Cluster
	conn Connection

	causes []Cause
	// doubts name what could be a cause, and could not be checked.
	doubts []string
	// denials name NetworkPolicies that would refuse the connection without capture too. denier is one of them.
	denials []string
	denier  Ref
}

func (j *judge) blame(cause Cause, server *cluster.Pod) {
	at := slices.IndexFunc(j.causes, func(c Cause) bool { return c.Problem == cause.Problem })
	if at < 0 {
		at, j.causes = len(j.causes), append(j.causes, cause)
	}
	if server != nil {
		j.causes[at].Pods = appendNew(j.causes[at].Pods, server.Key())
	}
}

func (j *judge) doubt(text string) { j.doubts = appendNew(j.doubts, text) }

func appendNew(texts []string, text string) []string {
	if slices.Contains(texts, text) {
		return texts
	}
	return append(texts, text)
}

func landsOn(end explain.End, port uint16) bool {
	return end.Connection != nil && end.Connection.Port == port
}

// hasOwnProxy reports whether a pod has a proxy although the agent does not capture it, as a gateway has.
func hasOwnProxy(end explain.End, pod *cluster.Pod) bool {
	isProxy := func(c mesh.Container) bool { return c.Name == "istio-proxy" }
	containers := slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers)
	return end.Mode == mesh.None && slices.ContainsFunc(containers, isProxy)
}

func (j *judge) checkAll() {
	client := j.conn.Journey.Client
	if !client.Certain() {
		j.doubt("the client's rules, which no agent has seen in force")
		return
	}
	if landsOn(client, rules.ResetPort) {
		j.blame(resetBy("client", client), nil)
	}
	pods := map[string]*cluster.Pod{}
	for _, pod := range j.conn.Servers {
		pods[pod.Key()] = pod
	}
	// Pods that capture treats alike can still differ in their labels, and so in their policies.
	for _, server := range j.conn.Journey.Servers {
		for _, name := range server.Pods {
			j.check(server, pods[name])
		}
	}
}

func resetBy(role string, end explain.End) Cause {
	return Cause{
		Check: "reset", Problem: "the " + role + "'s rules reset the connection: " + end.DecidedBy,
		Fix: "Connect over IPv4.", next: explainCommand(end),
	}
}

func (j *judge) check(server explain.Server, pod *cluster.Pod) {
	client := j.conn.Journey.Client
	switch {
	case !server.Certain():
		j.doubt("a server's rules, which no agent has seen in force")
	case landsOn(server.End, rules.ResetPort):
		j.blame(resetBy("server", server.End), pod)
	case hasOwnProxy(client, j.conn.Client):
		j.doubt("what the client's own proxy sends, since the agent does not capture that pod")
	case hasOwnProxy(server.End, pod):
		j.doubt("what the server's own proxy takes, since the agent does not capture that pod")
	case server.HBONE && client.Mode == mesh.Sidecar && j.conn.Service == nil:
		j.doubt("whether the sidecar tunnels a connection to a pod's own address; name the Service instead")
	case server.HBONE:
		j.checkNetwork(server, pod, true)
	case j.conn.viaProxy() && client.Mode == mesh.Ambient && server.Mode == mesh.Sidecar:
		tunnelled := pod.Labels[tunnelLabel] == "http"
		j.checkNetwork(server, pod, tunnelled)
		if strict, _ := j.requiringMTLS(pod, server.Port); strict != nil && !tunnelled {
			j.doubt("whether the server's sidecar takes HBONE; it lacks the label " + tunnelLabel +
				", and would refuse plaintext from ztunnel")
		}
	case j.conn.viaProxy() && server.Mode == mesh.Sidecar:
		j.checkNetwork(server, pod, false)
		j.checkSidecars(server, pod)
	default:
		j.checkNetwork(server, pod, false)
		if !j.conn.viaProxy() && landsOn(server.End, explain.InboundPort) {
			j.checkPlaintext(server, pod)
		}
	}
}

// checkSidecars doubts that two sidecars agree on mTLS. The client's speaks it only to a Service's endpoints, and does
// not know which of their ports are captured. Istio's routes can change either, so neither is a cause.
func (j *judge) checkSidecars(server explain.Server, pod *cluster.Pod) {
	captured := landsOn(server.End, explain.InboundPort)
	strict, known := j.requiringMTLS(pod, server.Port)
	switch {
	case j.conn.Service != nil && !captured:
		j.doubt("whether the client's sidecar sends mTLS to a port that passes the server's sidecar by; " +
			"it does unless a PeerAuthentication or a DestinationRule disables mTLS for that port")
	case j.conn.Service == nil && captured && (strict != nil || !known):
		j.doubt("whether the client's sidecar sends plaintext to a server that requires mTLS; " +
			"it does for a pod's own address, unless a headless Service has that pod")
	}
}

// checkPlaintext judges a connection that passes no proxy at the client, and meets one at the server.
func (j *judge) checkPlaintext(server explain.Server, pod *cluster.Pod) {
	strict, known := j.requiringMTLS(pod, server.Port)
	if !known {
		j.doubt("whether the server requires mTLS, which the client does not speak")
	}
	if strict == nil {
		return
	}
	why, fix := "the client is outside the mesh", "Put the client in the mesh"
	if client := j.conn.Journey.Client; client.Mode != mesh.None {
		why, fix = "the connection passes the client's proxy by", "Let the client's proxy capture the connection"
	}
	j.blame(Cause{
		Check: "strict-mtls",
		Problem: fmt.Sprintf("%s, and %s requires mTLS on port %d (STRICT), so the server's proxy resets it",
			why, refOf(Authentication, strict), server.Port),
		Fix:  fmt.Sprintf("%s, or make port %d PERMISSIVE in a PeerAuthentication for the server.", fix, server.Port),
		next: explainCommand(j.conn.Journey.Client),
	}, pod)
}

// checkNetwork judges the NetworkPolicies of both ends. tunnelled says that the connection travels by HBONE.
func (j *judge) checkNetwork(server explain.Server, pod *cluster.Pod, tunnelled bool) {
	client := j.conn.Client
	// No NetworkPolicy keeps a pod from itself, and each network plugin treats the host's network in its own way.
	if pod.Key() == client.Key() || client.Spec.HostNetwork || pod.Spec.HostNetwork {
		return
	}
	waypoint := j.waypointTo(j.conn, pod)
	for _, f := range []flow{
		{direction: networkingv1.PolicyTypeEgress, pod: client, peer: pod},
		{direction: networkingv1.PolicyTypeIngress, pod: pod, peer: client},
	} {
		f.ipv6, f.protocol, f.named = j.conn.Journey.To.Addr().Is6(), j.conn.Protocol, j.Ports[pod.Key()]
		_, knowsLabels := j.Namespaces[f.peer.Namespace]
		isolating := j.isolating(f.pod, f.direction)
		if !j.hasRead(Network, f.pod.Namespace) || len(isolating) > 0 && !knowsLabels {
			if tunnelled {
				j.doubt("whether NetworkPolicies allow port 15008, by which the connection travels")
			}
			continue
		}
		if len(isolating) == 0 {
			continue
		}
		if waypoint != nil && waypoint.Unused == "" {
			f.peer = nil
			j.doubt("whether NetworkPolicies allow port 15008 to and from the waypoint's pods")
		}
		j.checkFlow(f, server.Port, tunnelled, pod)
	}
}

func (j *judge) checkFlow(f flow, port uint16, tunnelled bool, server *cluster.Pod) {
	place := "into the server"
	if f.direction == networkingv1.PolicyTypeEgress {
		place = "out of the client"
	}
	if tunnelled && f.protocol == corev1.ProtocolTCP && len(j.allowing(f, explain.HBONEPort)) > 0 {
		return
	}
	allowing := j.allowing(f, port)
	switch {
	case len(allowing) == 0:
		j.denier = refOf(Network, j.isolating(f.pod, f.direction)[0])
		j.denials = appendNew(j.denials, fmt.Sprintf(
			"no NetworkPolicy lets this connection %s on port %d, with or without capture", place, port))
	case tunnelled:
		j.blame(Cause{
			Check: "hbone-port",
			Problem: fmt.Sprintf("%s allows port %d %s, but none allows 15008, by which the connection travels (HBONE)",
				allowing[0], port, place),
			Fix:  "Add TCP port 15008 to that " + strings.ToLower(string(f.direction)) + " rule.",
			next: allowing[0].command("edit"),
		}, server)
	}
}
