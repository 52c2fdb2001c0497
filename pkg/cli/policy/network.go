package policy

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"istio-cni/pkg/cli/cluster"
)

// A networkRule is an ingress rule or an egress rule.
type networkRule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

func rulesOf(p *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) (rules []networkRule) {
	if direction == networkingv1.PolicyTypeIngress {
		for _, rule := range p.Spec.Ingress {
			rules = append(rules, networkRule{rule.From, rule.Ports})
		}
		return rules
	}
	for _, rule := range p.Spec.Egress {
		rules = append(rules, networkRule{rule.To, rule.Ports})
	}
	return rules
}

// NamesPorts reports whether a NetworkPolicy gives a port by its name.
func (c *Cluster) NamesPorts() bool {
	isNamed := func(p networkingv1.NetworkPolicyPort) bool { return p.Port != nil && p.Port.Type == intstr.String }
	for _, p := range c.Network {
		for _, direction := range p.Spec.PolicyTypes {
			for _, rule := range rulesOf(p, direction) {
				if slices.ContainsFunc(rule.ports, isNamed) {
					return true
				}
			}
		}
	}
	return false
}

// isolating returns the policies that limit a pod in one direction. The API server fills in each one's policyTypes.
func (c *Cluster) isolating(pod *cluster.Pod, direction networkingv1.PolicyType) []*networkingv1.NetworkPolicy {
	return slices.DeleteFunc(slices.Clone(c.Network), func(p *networkingv1.NetworkPolicy) bool {
		return p.Namespace != pod.Namespace || !slices.Contains(p.Spec.PolicyTypes, direction) ||
			!selects(&p.Spec.PodSelector, pod.Labels)
	})
}

// selects takes a missing selector for one that selects everything.
func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	parsed, err := metav1.LabelSelectorAsSelector(cmp.Or(selector, &metav1.LabelSelector{}))
	return err == nil && parsed.Matches(set)
}

// A flow is a connection as the NetworkPolicies of one of its ends see it.
type flow struct {
	direction networkingv1.PolicyType
	pod       *cluster.Pod
	// peer is the other end. It is nil for a waypoint, whose pods are not read, and then any rule's peers may be it.
	peer     *cluster.Pod
	ipv6     bool
	protocol corev1.Protocol
	// named holds the server's ports, which give a port's name its number in both directions.
	named []corev1.ContainerPort
}

// allowing returns the policies that let the flow reach a port. They add up, so one is enough.
func (c *Cluster) allowing(f flow, port uint16) (refs []Ref) {
	for _, p := range c.isolating(f.pod, f.direction) {
		allows := func(rule networkRule) bool { return c.hasPeer(rule, f) && rule.hasPort(f, int32(port)) }
		if slices.ContainsFunc(rulesOf(p, f.direction), allows) {
			refs = append(refs, refOf(Network, p))
		}
	}
	return refs
}

func (c *Cluster) hasPeer(rule networkRule, f flow) bool {
	if len(rule.peers) == 0 || f.peer == nil {
		return true
	}
	return slices.ContainsFunc(rule.peers, func(peer networkingv1.NetworkPolicyPeer) bool {
		switch {
		case peer.IPBlock != nil:
			return slices.ContainsFunc(f.peer.IPs, func(addr netip.Addr) bool {
				holds := func(cidr string) bool {
					prefix, err := netip.ParsePrefix(cidr)
					return err == nil && prefix.Contains(addr)
				}
				return addr.Is6() == f.ipv6 && holds(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, holds)
			})
		case peer.NamespaceSelector == nil:
			return f.peer.Namespace == f.pod.Namespace && selects(peer.PodSelector, f.peer.Labels)
		}
		return selects(peer.NamespaceSelector, c.Namespaces[f.peer.Namespace].Labels) &&
			selects(peer.PodSelector, f.peer.Labels)
	})
}

func (r networkRule) hasPort(f flow, port int32) bool {
	return len(r.ports) == 0 || slices.ContainsFunc(r.ports, func(p networkingv1.NetworkPolicyPort) bool {
		switch {
		case *cmp.Or(p.Protocol, new(corev1.ProtocolTCP)) != f.protocol:
			return false
		case p.Port == nil:
			return true
		case p.Port.Type == intstr.String:
			return slices.ContainsFunc(f.named, func(named corev1.ContainerPort) bool {
				return named.Name == p.Port.StrVal && named.ContainerPort == port &&
					cmp.Or(named.Protocol, corev1.ProtocolTCP) == f.protocol
			})
		}
		return p.Port.IntVal <= port && port <= *cmp.Or(p.EndPort, &p.Port.IntVal)
	})
}
