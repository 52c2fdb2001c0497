package kube

// This file has the pruner's requests, which concern the histories of all nodes.

import (
	"context"
	"encoding/json"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"istio-cni/pkg/agentapi/nodehistory"
)

const (
	// pageSize keeps a page of the largest histories under 7 MiB.
	pageSize    = "100"
	pageTimeout = time.Minute
	// onlyMetadata asks the server to leave out all else.
	onlyMetadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
)

// eachItem lists a collection in pages, and holds only one of them at a time.
func eachItem[T any](ctx context.Context, c *Client, path, accept string, visit func(T)) error {
	for next := ""; ; {
		req := c.rest.Get().AbsPath(path).SetHeader("Accept", accept).Param("limit", pageSize).Param("continue", next)
		result := req.Timeout(pageTimeout).Do(ctx)
		if err := result.Error(); err != nil {
			return err
		}
		var page struct {
			Metadata struct{ Continue string }
			Items    []T
		}
		data, _ := result.Raw()
		if err := json.Unmarshal(data, &page); err != nil {
			return err
		}
		for _, item := range page.Items {
			visit(item)
		}
		if next = page.Metadata.Continue; next == "" {
			return nil
		}
	}
}

// EachHistory visits every NodeHistory of the cluster.
func (c *Client) EachHistory(ctx context.Context, visit func(*nodehistory.Object)) error {
	return eachItem(ctx, c, nodehistory.Path, runtime.ContentTypeJSON, visit)
}

// NodeNames returns the names of the cluster's nodes.
func (c *Client) NodeNames(ctx context.Context) (map[string]bool, error) {
	names := map[string]bool{}
	err := eachItem(ctx, c, "/api/v1/nodes", onlyMetadata, func(node struct{ Metadata struct{ Name string } }) {
		names[node.Metadata.Name] = true
	})
	return names, err
}

// SavePruned writes the record of what was pruned, or a node's object with the pruner's annotation. It creates an
// object that has no resource version, and otherwise replaces that very version.
func (c *Client) SavePruned(ctx context.Context, object *nodehistory.Object) error {
	req := c.rest.Put().AbsPath(nodehistory.Path, object.Metadata.Name)
	if object.Metadata.ResourceVersion == "" {
		req = c.rest.Post().AbsPath(nodehistory.Path)
	}
	return send(ctx, req.SetHeader("Content-Type", runtime.ContentTypeJSON), object)
}

// DeleteHistory deletes this version of a NodeHistory. It fails with a conflict if that has been written since.
func (c *Client) DeleteHistory(ctx context.Context, version nodehistory.Metadata) error {
	req := c.rest.Delete().AbsPath(nodehistory.Path, version.Name).SetHeader("Content-Type", runtime.ContentTypeJSON)
	return send(ctx, req, document{"preconditions": document{"resourceVersion": version.ResourceVersion}})
}
