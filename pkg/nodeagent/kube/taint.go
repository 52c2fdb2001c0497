package kube

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// Untaint removes the taints with these keys from this node. It returns the keys that it found, also
// if it could not remove them.
func (c *Client) Untaint(ctx context.Context, keys []string) (found []string, err error) {
	node, err := c.Node(ctx)
	if err != nil {
		return nil, err
	}
	var patch []document
	for i, taint := range slices.Backward(node.Spec.Taints) {
		if !slices.Contains(keys, taint.Key) {
			continue
		}
		found = append(found, taint.Key)
		// The test makes the patch fail if the taints have moved since we read them.
		path := fmt.Sprint("/spec/taints/", i)
		patch = append(patch, document{"op": "test", "path": path + "/key", "value": taint.Key})
		patch = append(patch, document{"op": "remove", "path": path})
	}
	if len(patch) == 0 {
		return nil, nil
	}
	return found, send(ctx, c.rest.Patch(types.JSONPatchType).Resource("nodes").Name(c.node), patch)
}

// HasTaint reports whether the node has a taint with one of these keys.
func (n *Node) HasTaint(keys []string) bool {
	return slices.ContainsFunc(n.Spec.Taints, func(taint Taint) bool { return slices.Contains(keys, taint.Key) })
}
