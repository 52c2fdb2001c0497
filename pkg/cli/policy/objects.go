// Package policy names the policies that select either end of a connection, and gives the verdict on capture.
//
// It judges only the failures that capture itself causes. Beyond those it evaluates none of Istio's policies.
// It does no input or output. Only the kubectl plugin imports it, which keeps Kubernetes' types out of the agent.
package policy

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"istio-cni/pkg/cli/cluster"
)

// Kind is a kind of policy.
type Kind string

// The kinds that are read.
const (
	Network        Kind = "NetworkPolicy"
	Authorization  Kind = "AuthorizationPolicy"
	Authentication Kind = "PeerAuthentication"
)

// Cluster is what was read of the cluster for one connection.
type Cluster struct {
	Namespaces map[string]cluster.Object
	// Root is the namespace whose policies hold for the whole mesh. RootAssumed says that Istio's config was not read.
	Root        string
	RootAssumed bool
	// AgentNamespace is where ztunnel usually runs too.
	AgentNamespace string

	Network                       []*networkingv1.NetworkPolicy
	Authorization, Authentication []*IstioPolicy
	// Ports holds the servers' container ports, by NAMESPACE/POD. It is needed only if NamesPorts is true.
	Ports  map[string][]corev1.ContainerPort
	Unread []Unread
}

// Unread is a list of policies that could not be read.
type Unread struct {
	Kind      Kind
	Namespace string
	Why       string
}

func (c *Cluster) hasRead(kind Kind, namespace string) bool {
	return !slices.ContainsFunc(c.Unread, func(u Unread) bool { return u.Kind == kind && u.Namespace == namespace })
}

// IstioPolicy is part of an AuthorizationPolicy or a PeerAuthentication. It is the same in v1 and v1beta1.
type IstioPolicy struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Selector   struct{ MatchLabels labels.Set }
		TargetRef  *targetRef
		TargetRefs []targetRef

		Action string

		MTLS          mutualTLS
		PortLevelMTLS map[string]mutualTLS
	}
}

type targetRef struct{ Kind, Name string }

func (p *IstioPolicy) targets() []targetRef {
	if len(p.Spec.TargetRefs) == 0 && p.Spec.TargetRef != nil {
		return []targetRef{*p.Spec.TargetRef}
	}
	return p.Spec.TargetRefs
}

func (p *IstioPolicy) hasSelector() bool { return len(p.Spec.Selector.MatchLabels) > 0 }

func (p *IstioPolicy) matches(pod *cluster.Pod) bool {
	return labels.SelectorFromSet(p.Spec.Selector.MatchLabels).Matches(labels.Set(pod.Labels))
}

// A Ref names a policy.
type Ref struct {
	Kind      Kind   `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

func refOf(kind Kind, object metav1.Object) Ref {
	return Ref{kind, object.GetNamespace(), object.GetName()}
}

func (r Ref) String() string { return string(r.Kind) + " " + r.Namespace + "/" + r.Name }

// command returns a kubectl command on the policy.
func (r Ref) command(verb string) string {
	resource := map[Kind]string{
		Network:        "networkpolicies.networking.k8s.io",
		Authorization:  "authorizationpolicies.security.istio.io",
		Authentication: "peerauthentications.security.istio.io",
	}[r.Kind]
	return "kubectl " + verb + " " + resource + " -n " + r.Namespace + " " + r.Name
}
