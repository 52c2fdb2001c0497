package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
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

// MayPatchNode asks whether the agent's role lets it patch this node.
func (c *Client) MayPatchNode(ctx context.Context) (bool, error) {
	body, err := json.Marshal(document{
		"spec": document{"resourceAttributes": document{"verb": "patch", "resource": "nodes", "name": c.node}},
	})
	if err != nil {
		return false, err
	}
	req := c.rest.Post().AbsPath("/apis/authorization.k8s.io/v1").Resource("selfsubjectaccessreviews")
	var review struct{ Status struct{ Allowed bool } }
	err = get(ctx, req.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body), &review)
	return review.Status.Allowed, err
}
