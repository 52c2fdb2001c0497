package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// The proxy's ports.
const (
	OutboundPort = 15001
	InboundPort  = 15006
	HBONEPort    = 15008
	DNSPort      = 15053
)

// Journey is one connection, seen from both ends.
type Journey struct {
	// Healthy says that the pods at both ends are as their plans say, and that a Service has somewhere to lead.
	Healthy bool           `json:"healthy"`
	To      netip.AddrPort `json:"to"`
	// Service is NAME.NAMESPACE, if the connection goes to one.
	Service string   `json:"service,omitempty"`
	Client  End      `json:"client"`
	Servers []Server `json:"servers"`
	Notes   []string `json:"notes,omitempty"`
}

// Server is one kind of pod that can get the connection. End is the first of them, and its
// Connection is for one that arrives at Port itself.
type Server struct {
	End
	Port uint16   `json:"port"`
	Pods []string `json:"pods"`
	// HBONE says that the client's proxy tunnels the connection to port 15008 instead.
	HBONE bool `json:"hbone,omitempty"`
}

// Reached is a backend, and what is known of its pod.
type Reached struct {
	Backend
	cluster.Explained
	// FromItsNode says that the client is on the network of this pod's node.
	FromItsNode bool
}

// Follow traces a connection out of the client, and into each backend of its route.
func Follow(client cluster.Explained, conn rules.Connection, route Route, backends []Reached) Journey {
	conn.To = route.To
	j := Journey{To: route.To, Client: NewEnd(client, &conn), Servers: []Server{}, Notes: route.Notes}
	j.Healthy = j.Client.Healthy()
	if route.Service != nil {
		j.Service = route.Service.Name + "." + route.Service.Namespace
		j.Healthy = j.Healthy && !route.NoEndpoint
	}
	viaProxy := j.Client.Connection != nil && j.Client.Connection.Port == OutboundPort
	if j.Client.Connection != nil && j.Client.Connection.Port == DNSPort {
		j.Notes = append(j.Notes, "the client's proxy may answer the query itself")
	}

	if j.Client.Connection != nil && j.Client.Connection.Port == rules.ResetPort {
		j.Notes, backends = append(j.Notes, "the connection never leaves the client"), nil
	}
	if !viaProxy && len(backends) > 0 && slices.Contains(client.Pod.Addresses, route.To.Addr()) {
		// It never arrives from outside, so no inbound rule sees it.
		j.Notes, backends = append(j.Notes, "the connection stays within the client"), nil
	}

	if slices.ContainsFunc(backends, func(r Reached) bool { return r.FromItsNode && r.Pod.Mode == mesh.Ambient }) {
		j.Notes = append(j.Notes, "from an ambient pod's own node, only root, the kubelet's user and those in "+
			"HOST_PROBE_UIDS pass ztunnel; this takes --uid 0 for one of them, and any other for none")
	}

	byName := func(a, b Reached) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	}
	kinds := map[string]int{}
	for _, backend := range slices.SortedFunc(slices.Values(backends), byName) {
		server := Server{End: NewEnd(backend.Explained, new(backend.arrival(conn))), Port: backend.To.Port()}
		// istiod has peers tunnel to a pod once its agent has marked it as served.
		failing := server.State == agentapi.Uncaptured || server.State == agentapi.Unserved
		marked := !failing || backend.Pod.Annotations[annotation.Redirection] == "enabled"
		server.HBONE = viaProxy && server.Mode == mesh.Ambient && marked
		at, seen := kinds[server.kind()]
		if !seen {
			at = len(j.Servers)
			kinds[server.kind()] = at
			j.Servers = append(j.Servers, server)
		}
		j.Servers[at].Pods = append(j.Servers[at].Pods, backend.Namespace+"/"+backend.Name)
		j.Healthy = j.Healthy && server.Healthy()
	}
	return j
}

// arrival returns the client's connection as the backend sees it.
func (r Reached) arrival(conn rules.Connection) rules.Connection {
	arriving := rules.Connection{Inbound: true, UDP: conn.UDP, From: conn.From, To: r.To}
	if ambient := r.Pod.Capture.Ambient; ambient != nil && r.FromItsNode && !conn.UDP && conn.UID == 0 {
		// The node's probe rule takes root's sockets for the kubelet's.
		arriving.From = ambient.Probe.IPv4
		if r.To.Addr().Is6() {
			arriving.From = ambient.Probe.IPv6
		}
	}
	return arriving
}

// kind is the same for pods that treat the connection alike, for the same reason.
func (s Server) kind() string {
	var lands uint16
	if s.Connection != nil {
		lands = s.Connection.Port
	}
	return fmt.Sprintf("%d %d %t %q", s.Port, lands, s.HBONE,
		[][]string{{string(s.Mode), string(s.State), s.Problem, s.DecidedBy}, s.Caveats, s.NodeCaveats})
}
