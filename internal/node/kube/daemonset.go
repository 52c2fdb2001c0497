package kube

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

type daemonSet struct {
	Metadata struct{ DeletionTimestamp *metav1.Time }
	Spec     struct{ Template struct{ Spec placement } }
}

type placement struct {
	NodeSelector map[string]string
	Affinity     struct {
		NodeAffinity struct {
			Required *struct{ NodeSelectorTerms []nodeTerm } `json:"requiredDuringSchedulingIgnoredDuringExecution"`
		}
	}
}

type nodeTerm struct{ MatchExpressions, MatchFields []nodeRequirement }

type nodeRequirement struct {
	Key, Operator string
	Values        []string
}

// WhyNoSuccessor says why the DaemonSet will start no other pod on this node, or returns "" if it
// will. An error means that the API server gave no answer.
func (c *Client) WhyNoSuccessor(ctx context.Context, namespace, name string) (string, error) {
	var ds daemonSet
	err := do(ctx, c.rest.Get().AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(name), &ds)
	switch {
	case apierrors.IsNotFound(err):
		return "the DaemonSet is gone", nil
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
		// Helm deletes the agent's permissions along with the DaemonSet.
		return "the DaemonSet may not be read", nil
	case err != nil:
		return "", err
	case ds.Metadata.DeletionTimestamp != nil:
		return "the DaemonSet is being deleted", nil
	}
	node, err := c.Node(ctx)
	if err != nil || ds.Spec.Template.Spec.selects(node) {
		return "", err
	}
	return "the DaemonSet no longer selects this node", nil
}

func (p placement) selects(node *Node) bool {
	if !labels.SelectorFromSet(p.NodeSelector).Matches(labels.Set(node.Metadata.Labels)) {
		return false
	}
	required := p.Affinity.NodeAffinity.Required
	return required == nil || slices.ContainsFunc(required.NodeSelectorTerms, func(t nodeTerm) bool {
		return len(t.MatchExpressions)+len(t.MatchFields) > 0 &&
			allHold(t.MatchExpressions, node.Metadata.Labels) && allHold(t.MatchFields, labels.Set{"metadata.name": node.Metadata.Name})
	})
}

func allHold(requirements []nodeRequirement, set labels.Set) bool {
	operators := map[string]selection.Operator{"In": selection.In, "NotIn": selection.NotIn, "Exists": selection.Exists,
		"DoesNotExist": selection.DoesNotExist, "Gt": selection.GreaterThan, "Lt": selection.LessThan}
	return !slices.ContainsFunc(requirements, func(r nodeRequirement) bool {
		// The error is for values that no label could have, such as a long node name. They compare all the same.
		requirement, _ := labels.NewRequirement(r.Key, operators[r.Operator], r.Values)
		return !requirement.Matches(set)
	})
}
