package kube

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"istio-cni/pkg/nodeagent/decide"
)

// agentContainer is the agent's container in our chart and in Istio's.
const agentContainer = "install-cni"

type daemonSet struct {
	Metadata struct {
		DeletionTimestamp *metav1.Time
		Annotations       map[string]string
	}
	Spec struct{ Template struct{ Spec agentSpec } }
}

// An agentSpec is the part of the agent's pod that says where it runs, and what.
type agentSpec struct {
	Containers   []struct{ Name, Image string }
	Tolerations  []toleration
	NodeSelector map[string]string
	Affinity     struct {
		NodeAffinity struct {
			Required *struct{ NodeSelectorTerms []nodeTerm } `json:"requiredDuringSchedulingIgnoredDuringExecution"`
		}
	}
}

type toleration struct{ Key, Operator, Value, Effect string }

type nodeTerm struct{ MatchExpressions, MatchFields []nodeRequirement }

type nodeRequirement struct {
	Key, Operator string
	Values        []string
}

// DaemonSet says what the agent's DaemonSet means for this node, which it reads if node is nil. It waits for as long
// as ctx allows. An error says why it is Unreachable, or why nothing shows whether it would still run here.
func (c *Client) DaemonSet(ctx context.Context, namespace, name string, node *Node) (decide.DaemonSet, error) {
	var ds daemonSet
	req := c.rest.Get().AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(name)
	err := getPatiently(ctx, req, &ds)
	switch {
	case apierrors.IsNotFound(err):
		return decide.DaemonSet{State: decide.Gone}, nil
	case apierrors.IsForbidden(err):
		return decide.DaemonSet{State: decide.Forbidden}, nil
	case apierrors.IsUnauthorized(err):
		return decide.DaemonSet{State: decide.TokenRefused}, nil
	case err != nil:
		return decide.DaemonSet{State: decide.Unreachable}, err
	case ds.Metadata.DeletionTimestamp != nil:
		return decide.DaemonSet{State: decide.Deleting}, nil
	}

	spec := ds.Spec.Template.Spec
	verdict := decide.DaemonSet{State: decide.RunsHere, Image: spec.image()}
	verdict.Generation = ds.Metadata.Annotations["deprecated.daemonset.template.generation"]
	if node == nil {
		node = &Node{}
		err = getPatiently(ctx, c.rest.Get().Resource("nodes").Name(c.node), node)
	}
	switch {
	case apierrors.IsForbidden(err) || apierrors.IsNotFound(err):
		// Nothing shows that it would not run here.
	case err != nil:
		return verdict, err
	case !spec.selects(node):
		verdict.State = decide.Deselected
	case spec.isEvictedFrom(node):
		verdict.State = decide.Evicted
	}
	return verdict, nil
}

// HasRole reports whether the agent may read a namespace, as every role of its allows. It waits as DaemonSet does.
func (c *Client) HasRole(ctx context.Context, namespace string) (bool, error) {
	_, err := answer(c.rest.Get().Resource("namespaces").Name(namespace).Do(ctx))
	if apierrors.IsForbidden(err) {
		return false, nil
	}
	return true, err
}

// AgentImage reads the image that one of the DaemonSet's pods runs the agent from.
func (c *Client) AgentImage(ctx context.Context, namespace, name string) (string, error) {
	var pod struct{ Spec agentSpec }
	err := get(ctx, c.rest.Get().Namespace(namespace).Resource("pods").Name(name), &pod)
	return pod.Spec.image(), err
}

func (s agentSpec) image() string {
	for _, container := range s.Containers {
		if container.Name == agentContainer {
			return container.Image
		}
	}
	if len(s.Containers) == 0 {
		return ""
	}
	return s.Containers[0].Image
}

// isEvictedFrom looks at NoExecute taints alone. Others evict no pod, and often pass.
func (s agentSpec) isEvictedFrom(node *Node) bool {
	// The DaemonSet's controller adds these to every pod.
	tolerations := append(slices.Clone(s.Tolerations),
		toleration{Key: "node.kubernetes.io/not-ready", Operator: "Exists"},
		toleration{Key: "node.kubernetes.io/unreachable", Operator: "Exists"})
	return slices.ContainsFunc(node.Spec.Taints, func(taint Taint) bool {
		return taint.Effect == "NoExecute" && !slices.ContainsFunc(tolerations, taint.isToleratedBy)
	})
}

func (taint Taint) isToleratedBy(t toleration) bool {
	if t.Effect != "" && t.Effect != taint.Effect || t.Key != "" && t.Key != taint.Key {
		return false
	}
	// An operator that we do not know counts as tolerating, since in doubt the plugin stays.
	comparesValues := t.Operator == "" || t.Operator == "Equal"
	return !comparesValues || t.Value == taint.Value
}

func (s agentSpec) selects(node *Node) bool {
	if !labels.SelectorFromSet(s.NodeSelector).Matches(labels.Set(node.Metadata.Labels)) {
		return false
	}
	required := s.Affinity.NodeAffinity.Required
	return required == nil || slices.ContainsFunc(required.NodeSelectorTerms, func(term nodeTerm) bool {
		return len(term.MatchExpressions)+len(term.MatchFields) > 0 &&
			allHold(term.MatchExpressions, node.Metadata.Labels) &&
			allHold(term.MatchFields, labels.Set{"metadata.name": node.Metadata.Name})
	})
}

var nodeOperators = map[string]selection.Operator{
	"In":           selection.In,
	"NotIn":        selection.NotIn,
	"Exists":       selection.Exists,
	"DoesNotExist": selection.DoesNotExist,
	"Gt":           selection.GreaterThan,
	"Lt":           selection.LessThan,
}

func allHold(requirements []nodeRequirement, set labels.Set) bool {
	for _, r := range requirements {
		// The error is for values that no label could have, such as a long node name. They compare all the same.
		requirement, _ := labels.NewRequirement(r.Key, nodeOperators[r.Operator], r.Values)
		if !requirement.Matches(set) {
			return false
		}
	}
	return true
}
