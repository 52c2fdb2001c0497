package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"istio-cni/pkg/cli/cluster"
)

// Target is what a connection is aimed at. One of Addr, Pod and Service is set.
type Target struct {
	Addr                    netip.Addr
	Namespace, Pod, Service string
	// Port is 0 if a Service's port is given by PortName.
	Port     uint16
	PortName string
}

// ParseTarget reads IP:PORT, NAMESPACE/POD:PORT or SERVICE.NAMESPACE:PORT. As in the cluster's DNS, a
// Service with no namespace is in the client's, and its name may go on with .svc and a domain.
func ParseTarget(text, clientNamespace string) (Target, error) {
	// Names in DNS have no case, and those in Kubernetes have no capitals.
	text = strings.ToLower(strings.TrimSpace(text))
	if to, err := netip.ParseAddrPort(text); err == nil && to.Port() > 0 {
		return Target{Addr: to.Addr().Unmap().WithZone(""), Port: to.Port()}, nil
	}
	bad := fmt.Errorf("--to %q is not SERVICE.NAMESPACE:PORT, NAMESPACE/POD:PORT or IP:PORT", text)
	host, port, _ := strings.Cut(text, ":")
	if host == "" || port == "" || strings.ContainsAny(port, ":/]") {
		return Target{}, bad
	}
	var target Target
	number, err := strconv.ParseUint(port, 10, 16)
	switch {
	case err == nil && number > 0:
		target.Port = uint16(number)
	case strings.Trim(port, "-0123456789") == "":
		return Target{}, fmt.Errorf("--to %q: the port is not from 1 to 65535", text)
	default:
		target.PortName = port
	}

	if namespace, pod, isPod := strings.Cut(host, "/"); isPod {
		if namespace == "" || pod == "" || target.Port == 0 {
			return Target{}, bad
		}
		target.Namespace, target.Pod = namespace, pod
		return target, nil
	}
	labels := strings.Split(strings.TrimSuffix(host, "."), ".")
	if len(labels) > 3 && labels[2] != "svc" && labels[3] == "svc" && target.Port != 0 && !slices.Contains(labels, "") {
		// A StatefulSet's pod is POD.SERVICE.NAMESPACE.svc.
		target.Namespace, target.Pod = labels[2], labels[0]
		return target, nil
	}
	if slices.Contains(labels, "") || len(labels) > 2 && labels[2] != "svc" {
		return Target{}, fmt.Errorf("%w; for a name outside the cluster, give its address", bad)
	}
	target.Service, target.Namespace = labels[0], clientNamespace
	if len(labels) > 1 {
		target.Namespace = labels[1]
	}
	return target, nil
}

// Route is where a target leads.
type Route struct {
	// To is what the client connects to.
	To netip.AddrPort
	// Service is nil unless the connection goes to one.
	Service  *cluster.Service
	Backends []Backend
	// Notes say what else is known of the way.
	Notes []string
	// NoEndpoint says that the Service has no ready endpoint.
	NoEndpoint bool
}

// Backend is a pod that can get the connection.
type Backend struct {
	Namespace, Name string
	To              netip.AddrPort
}

// PodRoute leads to a pod's address, in a family that the client has.
func PodRoute(pod *cluster.Pod, port uint16, client []netip.Addr) (Route, error) {
	if len(pod.IPs) == 0 {
		return Route{}, fmt.Errorf("the pod %s has no address yet", pod.Key())
	}
	to := netip.AddrPortFrom(inFamily(pod.IPs, client), port)
	return Route{To: to, Backends: []Backend{{pod.Namespace, pod.Name, to}}}, nil
}

// AddressRoute leads to the pod that has an address, if one has.
func AddressRoute(to netip.AddrPort, pods []*cluster.Pod) Route {
	for _, pod := range pods {
		// Pods on the host's network all have the node's address.
		if slices.Contains(pod.IPs, to.Addr()) && !pod.Spec.HostNetwork {
			return Route{To: to, Backends: []Backend{{pod.Namespace, pod.Name, to}}}
		}
	}
	return Route{To: to, Notes: []string{"no Service and no pod network has this address, so only the client is traced"}}
}

// ClusterIPs returns a Service's addresses. A headless one has none.
func ClusterIPs(service *cluster.Service) []netip.Addr {
	return cluster.ParseAddrs(service.Spec.ClusterIPs...)
}

// ServiceQuery asks for the route through one Service.
type ServiceQuery struct {
	Service *cluster.Service
	Slices  []*cluster.EndpointSlice
	Target  Target
	// Protocol is TCP or UDP.
	Protocol string
	// Client holds the client's addresses.
	Client []netip.Addr
}

// Route leads through the Service to its ready endpoints.
func (q ServiceQuery) Route() (Route, error) {
	name := q.Service.Name + "." + q.Service.Namespace
	if external := q.Service.Spec.ExternalName; external != "" {
		return Route{}, fmt.Errorf("the Service %s is only another name for %s; give that one's address", name, external)
	}
	port, err := q.port(name)
	if err != nil {
		return Route{}, err
	}
	endpoints := q.endpoints(port)
	route := Route{Service: q.Service}
	switch clusterIPs := ClusterIPs(q.Service); {
	case q.Target.Addr.IsValid():
		route.To = netip.AddrPortFrom(q.Target.Addr, port.Port)
	case len(clusterIPs) > 0:
		route.To = netip.AddrPortFrom(inFamily(clusterIPs, q.Client), port.Port)
	case len(endpoints) == 0:
		return Route{}, fmt.Errorf("the Service %s is headless and has no ready endpoint, so its name leads nowhere", name)
	default:
		// Nothing translates the address or the port of a headless Service.
		var addrs []netip.Addr
		for i, endpoint := range endpoints {
			endpoints[i].To = netip.AddrPortFrom(endpoint.To.Addr(), port.Port)
			addrs = append(addrs, endpoint.To.Addr())
		}
		route.To = netip.AddrPortFrom(inFamily(addrs, q.Client), port.Port)
		route.Notes = append(route.Notes, "the Service is headless; the client is traced to one of its endpoints")
	}
	route.keep(endpoints)
	return route, nil
}

func (r *Route) markNoEndpoint() {
	r.NoEndpoint = true
	r.Notes = append(r.Notes, "the Service has no ready endpoint")
}

// SetBackends narrows the route to those of its backends that still exist.
func (r *Route) SetBackends(present []Backend) {
	if len(present) == 0 && len(r.Backends) > 0 && r.Service != nil {
		r.markNoEndpoint()
	}
	r.Backends = present
}

// keep takes as backends the endpoints in the connection's family that are pods, each once.
func (r *Route) keep(endpoints []Backend) {
	seen := map[Backend]bool{}
	others := 0
	for _, endpoint := range endpoints {
		if seen[endpoint] || endpoint.To.Addr().BitLen() != r.To.Addr().BitLen() {
			continue
		}
		seen[endpoint] = true
		if endpoint.Name == "" {
			others++
		} else {
			r.Backends = append(r.Backends, endpoint)
		}
	}
	if len(seen) == 0 {
		r.markNoEndpoint()
	}
	if others > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("endpoints that are not pods, and are not traced: %d", others))
	}
}

func (q ServiceQuery) port(service string) (cluster.Port, error) {
	var offered []string
	for _, port := range q.Service.Spec.Ports {
		named := q.Target.PortName != "" && port.Name == q.Target.PortName
		if port.Protocol == q.Protocol && (named || port.Port == q.Target.Port) {
			return port, nil
		}
		offered = append(offered, fmt.Sprintf("%d/%s", port.Port, port.Protocol))
	}
	if len(ClusterIPs(q.Service)) == 0 && q.Target.Port != 0 {
		// A headless Service's name leads to its pods, on any port.
		return cluster.Port{Name: anyPort, Port: q.Target.Port}, nil
	}
	return cluster.Port{}, fmt.Errorf("the Service %s has no such %s port; it has %s",
		service, q.Protocol, strings.Join(offered, ", "))
}

// anyPort is a name that no real port has.
const anyPort = "*"

// endpoints returns the ready ones. Those that are not pods have no name.
func (q ServiceQuery) endpoints(port cluster.Port) (ready []Backend) {
	for _, slice := range q.Slices {
		number := port.Port
		if port.Name != anyPort {
			at := slices.IndexFunc(slice.Ports, func(p cluster.Port) bool { return p.Name == port.Name })
			if at < 0 {
				continue
			}
			number = slice.Ports[at].Port
		}
		for _, endpoint := range slice.Endpoints {
			addrs := cluster.ParseAddrs(endpoint.Addresses...)
			if len(addrs) == 0 || endpoint.Conditions.Ready != nil && !*endpoint.Conditions.Ready {
				continue
			}
			backend := Backend{To: netip.AddrPortFrom(addrs[0], number)}
			if ref := endpoint.TargetRef; ref.Kind == "Pod" {
				backend.Namespace, backend.Name = ref.Namespace, ref.Name
			}
			ready = append(ready, backend)
		}
	}
	return ready
}
