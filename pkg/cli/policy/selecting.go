package policy

import (
	"cmp"
	"maps"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"

	"istio-cni/pkg/cli/cluster"
)

// gatewayName is the label by which a Gateway's pods are known.
const gatewayName = "gateway.networking.k8s.io/gateway-name"

// Selecting is a policy that selects a part of the connection.
type Selecting struct {
	Ref
	// Selects holds some of "client", "server", "Service" and "waypoint".
	Selects []string `json:"selects"`
	// Scope is "mesh-wide", "namespace-wide", "by selector" or "by targetRefs".
	Scope string `json:"scope"`
	// Setting is the policy's types, action or mode.
	Setting string `json:"setting"`
}

// NamespacesOf returns the namespaces whose policies of a kind can select a part of the connection.
func (c *Cluster) NamespacesOf(kind Kind, conn Connection) []string {
	set := map[string]bool{conn.Client.Namespace: true}
	for _, server := range conn.Servers {
		set[server.Namespace] = true
	}
	if kind != Network {
		set[c.Root] = true
	}
	if kind == Authorization {
		if conn.Service != nil {
			set[conn.Service.Namespace] = true
		}
		for _, waypoint := range c.waypoints(conn) {
			set[waypoint.Namespace] = true
		}
	}
	return slices.Sorted(maps.Keys(set))
}

// ends names the ends that have a pod for which selected is true.
func (conn Connection) ends(selected func(*cluster.Pod) bool) (ends []string) {
	if selected(conn.Client) {
		ends = append(ends, "client")
	}
	if slices.ContainsFunc(conn.Servers, selected) {
		ends = append(ends, "server")
	}
	return ends
}

func (c *Cluster) selecting(conn Connection) []Selecting {
	all := []Selecting{}
	for _, p := range c.Network {
		all = append(all, selectingByNetwork(p, conn))
	}
	for _, p := range c.Authorization {
		all = append(all, c.selectingByIstio(Authorization, p, cmp.Or(p.Spec.Action, "ALLOW"), conn))
	}
	for _, p := range slices.DeleteFunc(slices.Clone(c.Authentication), c.ignores) {
		setting := cmp.Or(p.Spec.MTLS.Mode, "UNSET")
		for _, port := range slices.Sorted(maps.Keys(p.Spec.PortLevelMTLS)) {
			setting += ", port " + port + " " + cmp.Or(p.Spec.PortLevelMTLS[port].Mode, "UNSET")
		}
		all = append(all, c.selectingByIstio(Authentication, p, setting, conn))
	}
	return slices.DeleteFunc(all, func(s Selecting) bool { return len(s.Selects) == 0 })
}

func selectingByNetwork(p *networkingv1.NetworkPolicy, conn Connection) Selecting {
	found := Selecting{Ref: refOf(Network, p), Scope: "by selector"}
	if selector := p.Spec.PodSelector; len(selector.MatchLabels)+len(selector.MatchExpressions) == 0 {
		found.Scope = "namespace-wide"
	}
	for _, direction := range p.Spec.PolicyTypes {
		if found.Setting != "" {
			found.Setting += " and "
		}
		found.Setting += string(direction)
	}
	found.Selects = conn.ends(func(pod *cluster.Pod) bool {
		return pod.Namespace == p.Namespace && selects(&p.Spec.PodSelector, pod.Labels)
	})
	return found
}

func (c *Cluster) selectingByIstio(kind Kind, p *IstioPolicy, setting string, conn Connection) Selecting {
	found := Selecting{Ref: refOf(kind, p), Setting: setting}
	switch {
	case len(p.targets()) > 0:
		found.Scope, found.Selects = "by targetRefs", c.targeted(p, conn)
		return found
	case p.hasSelector():
		found.Scope = "by selector"
	case p.Namespace == c.Root:
		found.Scope = "mesh-wide"
	default:
		found.Scope = "namespace-wide"
	}
	found.Selects = conn.ends(func(pod *cluster.Pod) bool {
		return (p.Namespace == c.Root || pod.Namespace == p.Namespace) && p.matches(pod)
	})
	return found
}

// targeted names the parts of the connection that a policy's targetRefs point to.
func (c *Cluster) targeted(p *IstioPolicy, conn Connection) []string {
	targets := func(kind, namespace, name string) bool {
		return namespace == p.Namespace && slices.Contains(p.targets(), targetRef{kind, name})
	}
	parts := conn.ends(func(pod *cluster.Pod) bool { return targets("Gateway", pod.Namespace, pod.Labels[gatewayName]) })
	if conn.Service != nil && targets("Service", conn.Service.Namespace, conn.Service.Name) {
		parts = append(parts, "Service")
	}
	if slices.ContainsFunc(c.waypoints(conn), func(w Waypoint) bool {
		return targets("Gateway", w.Namespace, w.Name) || targets("GatewayClass", c.Root, "istio-waypoint")
	}) {
		parts = append(parts, "waypoint")
	}
	return parts
}
