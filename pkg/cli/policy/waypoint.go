package policy

import (
	"cmp"
	"slices"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
)

const (
	useWaypoint          = "istio.io/use-waypoint"
	useWaypointNamespace = "istio.io/use-waypoint-namespace"
)

// A Waypoint is one that a label asks for. Whether it exists is not checked.
type Waypoint struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// LabelOn is the object that has the label, such as "Service shop/db".
	LabelOn string `json:"labelOn"`
	// Unused says why this connection does not pass it.
	Unused string `json:"unused,omitempty"`
}

// waypointOf returns the waypoint of a Service or a pod, whose own label beats its namespace's. It is nil for none.
func (c *Cluster) waypointOf(kind string, object mesh.Meta) *Waypoint {
	set, on := object.Labels, kind+" "+object.Namespace+"/"+object.Name
	if set[useWaypoint] == "" {
		set, on = c.Namespaces[object.Namespace].Labels, "namespace "+object.Namespace
	}
	if name := set[useWaypoint]; name == "" || name == "none" {
		return nil
	}
	return &Waypoint{Namespace: cmp.Or(set[useWaypointNamespace], object.Namespace), Name: set[useWaypoint], LabelOn: on}
}

// toService reports whether the connection is addressed to a Service. That to a headless one is addressed to a pod.
func (conn Connection) toService() bool {
	return conn.Service != nil && len(explain.ClusterIPs(conn.Service)) > 0
}

// waypointTo returns the waypoint that is asked for on the way to a server, or nil.
func (c *Cluster) waypointTo(conn Connection, server *cluster.Pod) *Waypoint {
	var found *Waypoint
	if conn.toService() {
		found = c.waypointOf("Service", conn.Service.Meta)
	}
	if found == nil && server != nil && (!conn.toService() || server.Labels[useWaypoint] != "") {
		found = c.waypointOf("pod", server.Meta)
		if found != nil && conn.toService() {
			found.Unused = "it serves only connections to the pod's own address"
		}
	}
	if found != nil && (conn.Journey.Client.Mode != mesh.Ambient || !conn.viaProxy()) {
		found.Unused = "this connection does not leave through ztunnel"
	}
	return found
}

func (c *Cluster) waypoints(conn Connection) []Waypoint {
	all := []Waypoint{}
	// A Service has its waypoint also when it has no pod.
	for _, server := range append([]*cluster.Pod{nil}, conn.Servers...) {
		if found := c.waypointTo(conn, server); found != nil && !slices.Contains(all, *found) {
			all = append(all, *found)
		}
	}
	return all
}
