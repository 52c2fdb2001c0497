package kube

import (
	"context"
	"encoding/json"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"istio-cni/pkg/agentapi/nodehistory"
)

// History reads this node's stored history. It returns nil if there is none, or no such resource.
func (c *Client) History(ctx context.Context) (*nodehistory.Object, error) {
	var object nodehistory.Object
	err := get(ctx, c.rest.Get().AbsPath(nodehistory.Path, c.node), &object)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return &object, err
}

// SaveHistory creates an object that has no resource version, and replaces any other. It returns the new version.
func (c *Client) SaveHistory(ctx context.Context, object *nodehistory.Object) (version string, err error) {
	body, err := json.Marshal(object)
	if err != nil {
		return "", err
	}
	req := c.rest.Post().AbsPath(nodehistory.Path)
	if object.Metadata.ResourceVersion != "" {
		req = c.rest.Put().AbsPath(nodehistory.Path, object.Metadata.Name)
	}
	var saved struct{ Metadata nodehistory.Metadata }
	err = get(ctx, req.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body), &saved)
	return saved.Metadata.ResourceVersion, err
}
