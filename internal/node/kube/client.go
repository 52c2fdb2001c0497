// Package kube is the agent's view of the API server. It uses client-go's informers with small
// types of its own, which keeps Kubernetes' generated types out of every node's memory.
package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"istio-cni/internal/pure/version"
)

const requestTimeout = 3 * time.Second

// Client makes the requests of one node's agent.
type Client struct {
	rest *rest.RESTClient
	node string
}

// InCluster returns a client with the pod's service account.
func InCluster(node string) (*Client, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	v1, scheme := schema.GroupVersion{Version: "v1"}, runtime.NewScheme()
	scheme.AddKnownTypes(v1, &Pod{}, &Namespace{})
	scheme.AddKnownTypeWithName(v1.WithKind("PodList"), &list[Pod]{})
	scheme.AddKnownTypeWithName(v1.WithKind("NamespaceList"), &list[Namespace]{})
	metav1.AddToGroupVersion(scheme, v1)
	config.APIPath, config.GroupVersion, config.NegotiatedSerializer = "/api", &v1, serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent, config.QPS, config.Burst = "istio-cni/"+version.Version, 100, 250
	client, err := rest.RESTClientFor(config)
	return &Client{client, node}, err
}

// do sends a request, and decodes the answer into into unless that is nil.
func do(ctx context.Context, req *rest.Request, into any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	result := req.Do(ctx)
	if err := result.Error(); err != nil || into == nil {
		return err
	}
	data, _ := result.Raw()
	return json.Unmarshal(data, into)
}

func send(ctx context.Context, req *rest.Request, body any) error {
	data, err := json.Marshal(body)
	if err != nil {
		return err
	}
	return do(ctx, req.Body(data), nil)
}

type object = map[string]any

// Pod reads a pod, bypassing the cache.
func (c *Client) Pod(ctx context.Context, namespace, name string) (*Pod, error) {
	var pod Pod
	if err := do(ctx, c.rest.Get().Namespace(namespace).Resource("pods").Name(name), &pod); err != nil {
		return nil, err
	}
	pod.trim()
	return &pod, nil
}

// Namespace reads a namespace, bypassing the cache.
func (c *Client) Namespace(ctx context.Context, name string) (*Namespace, error) {
	var namespace Namespace
	return &namespace, do(ctx, c.rest.Get().Resource("namespaces").Name(name), &namespace)
}

// Node reads this node.
func (c *Client) Node(ctx context.Context) (*Node, error) {
	var node Node
	return &node, do(ctx, c.rest.Get().Resource("nodes").Name(c.node), &node)
}

// ConfigMap reads a ConfigMap's data.
func (c *Client) ConfigMap(ctx context.Context, namespace, name string) (map[string]string, error) {
	var configMap struct{ Data map[string]string }
	err := do(ctx, c.rest.Get().Namespace(namespace).Resource("configmaps").Name(name), &configMap)
	return configMap.Data, err
}

// Annotate sets an annotation, or with a nil value removes it.
func (c *Client) Annotate(ctx context.Context, pod *Pod, key string, value *string) error {
	return c.patchMetadata(ctx, pod, "annotations", key, value)
}

// Label sets a label.
func (c *Client) Label(ctx context.Context, pod *Pod, key, value string) error {
	return c.patchMetadata(ctx, pod, "labels", key, &value)
}

// patchMetadata goes through the status, which is all that Istio's chart lets the agent patch. The
// UID makes it fail for a later pod of the same name.
func (c *Client) patchMetadata(ctx context.Context, pod *Pod, field, key string, value *string) error {
	req := c.rest.Patch(types.MergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status")
	return send(ctx, req, object{"metadata": object{"uid": pod.UID, field: object{key: value}}})
}

// Delete deletes this pod, and no later one of the same name.
func (c *Client) Delete(ctx context.Context, pod *Pod) error {
	req := c.rest.Delete().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SetHeader("Content-Type", runtime.ContentTypeJSON)
	return send(ctx, req, object{"preconditions": object{"uid": pod.UID}})
}

// Warn records a Warning event on a pod.
func (c *Client) Warn(ctx context.Context, pod *Pod, reason, message string, at time.Time) error {
	req := c.rest.Post().Namespace(pod.Namespace).Resource("events").SetHeader("Content-Type", runtime.ContentTypeJSON)
	return send(ctx, req, object{
		"metadata":       object{"name": fmt.Sprintf("%s.%x", pod.UID, at.UnixNano())},
		"involvedObject": object{"apiVersion": "v1", "kind": "Pod", "namespace": pod.Namespace, "name": pod.Name, "uid": pod.UID},
		"source":         object{"component": "istio-cni", "host": c.node},
		"type":           "Warning", "reason": reason, "message": fmt.Sprintf("%.1000s", message),
		"count": 1, "firstTimestamp": metav1.NewTime(at), "lastTimestamp": metav1.NewTime(at),
	})
}

// Untaint removes the taints with this key from this node, and reports whether there were any.
func (c *Client) Untaint(ctx context.Context, key string) (removed bool, err error) {
	node, err := c.Node(ctx)
	if err != nil {
		return false, err
	}
	var patch []object
	for i := len(node.Spec.Taints) - 1; i >= 0; i-- {
		// The test makes the patch fail if the taints have moved since we read them.
		if path := fmt.Sprint("/spec/taints/", i); node.Spec.Taints[i].Key == key {
			patch = append(patch, object{"op": "test", "path": path + "/key", "value": key}, object{"op": "remove", "path": path})
		}
	}
	if len(patch) == 0 {
		return false, nil
	}
	err = send(ctx, c.rest.Patch(types.JSONPatchType).Resource("nodes").Name(c.node), patch)
	return err == nil, err
}

func (c *Client) onThisNode() fields.Selector {
	return fields.OneTermEqualSelector("spec.nodeName", c.node)
}
