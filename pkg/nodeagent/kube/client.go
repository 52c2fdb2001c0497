// Package kube is the agent's view of the API server. It uses client-go with small types of its
// own, which keeps Kubernetes' generated types out of every node's memory.
package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"istio-cni/pkg/agentapi"
)

const requestTimeout = 3 * time.Second

// Client makes the requests of one node's agent.
type Client struct {
	rest *rest.RESTClient
	node string
	// throttled is when the server last answered 429.
	throttled atomic.Pointer[time.Time]
	clocks    atomic.Pointer[clocks]
}

// clocks are the server's time and ours at one moment.
type clocks struct{ server, local time.Time }

// LocalTime converts a time of the API server's, such as a pod's creation, to one on this process's monotonic
// clock that is no later than the true one.
func (c *Client) LocalTime(t time.Time) time.Time {
	at := c.clocks.Load()
	if at == nil || t.IsZero() {
		return t
	}
	// The server gives whole seconds, so a small difference is no evidence that the clocks disagree.
	if at.local.Sub(at.server).Abs() <= 2*time.Second {
		return at.local.Add(t.Sub(at.local))
	}
	return at.local.Add(t.Sub(at.server) - 2*time.Second)
}

// InCluster returns a client with the pod's service account.
func InCluster(node string) (*Client, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	return New(config, node)
}

// New returns a client of the server that config names.
func New(config *rest.Config, node string) (*Client, error) {
	// The scheme is for the server's errors alone.
	v1, scheme := schema.GroupVersion{Version: "v1"}, runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, v1)
	config.APIPath, config.GroupVersion = "/api", &v1
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent = "istio-cni/" + agentapi.Version
	config.QPS, config.Burst = 100, 250
	client := &Client{node: node}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return responseNoter{next, client} })
	var err error
	client.rest, err = rest.RESTClientFor(config)
	return client, err
}

// A responseNoter sees the server's clock, and each 429, after which client-go would only wait and try again.
type responseNoter struct {
	next   http.RoundTripper
	client *Client
}

func (n responseNoter) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := n.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode == http.StatusTooManyRequests {
		n.client.throttled.Store(new(time.Now()))
	}
	if date, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
		n.client.clocks.Store(&clocks{date, time.Now()})
	}
	return resp, nil
}

// Busy reports that the server has just asked us to come back later. It is not away, then: it takes
// changes that we have not heard of.
func (c *Client) Busy() bool {
	last := c.throttled.Load()
	return last != nil && time.Since(*last) < requestTimeout
}

func do(ctx context.Context, req *rest.Request) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return answer(req.Do(ctx))
}

func answer(result rest.Result) ([]byte, error) {
	// Unlike the error of Raw, this one has the server's own message.
	if err := result.Error(); err != nil {
		return nil, err
	}
	return result.Raw()
}

func get(ctx context.Context, req *rest.Request, into any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return getPatiently(ctx, req, into)
}

// getPatiently waits for as long as ctx allows, which must have a deadline.
func getPatiently(ctx context.Context, req *rest.Request, into any) error {
	data, err := answer(req.Do(ctx))
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func send(ctx context.Context, req *rest.Request, body any) error {
	data, err := json.Marshal(body)
	if err != nil {
		return err
	}
	_, err = do(ctx, req.Body(data))
	return err
}

type document = map[string]any

// Node reads this node.
func (c *Client) Node(ctx context.Context) (*Node, error) {
	var node Node
	if err := get(ctx, c.rest.Get().Resource("nodes").Name(c.node), &node); err != nil {
		return nil, err
	}
	return &node, nil
}

// ConfigMap reads a ConfigMap's data.
func (c *Client) ConfigMap(ctx context.Context, namespace, name string) (map[string]string, error) {
	var configMap struct{ Data map[string]string }
	err := get(ctx, c.rest.Get().Namespace(namespace).Resource("configmaps").Name(name), &configMap)
	return configMap.Data, err
}

// Annotate sets an annotation.
func (c *Client) Annotate(ctx context.Context, pod PodRef, key, value string) error {
	return c.patchMetadata(ctx, pod, "annotations", document{key: value})
}

// RemoveAnnotation removes an annotation.
func (c *Client) RemoveAnnotation(ctx context.Context, pod PodRef, key string) error {
	return c.patchMetadata(ctx, pod, "annotations", document{key: nil})
}

// Label sets a label.
func (c *Client) Label(ctx context.Context, pod PodRef, key, value string) error {
	return c.patchMetadata(ctx, pod, "labels", document{key: value})
}

// patchMetadata goes through the status, which is all that Istio's chart lets the agent patch. The
// UID makes it fail for a later pod of the same name.
func (c *Client) patchMetadata(ctx context.Context, pod PodRef, field string, values document) error {
	req := c.rest.Patch(types.MergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name)
	return send(ctx, req.SubResource("status"), document{"metadata": document{"uid": pod.UID, field: values}})
}

// Delete deletes the pod.
func (c *Client) Delete(ctx context.Context, pod PodRef) error {
	req := c.rest.Delete().Namespace(pod.Namespace).Resource("pods").Name(pod.Name)
	req.SetHeader("Content-Type", runtime.ContentTypeJSON)
	return send(ctx, req, document{"preconditions": document{"uid": pod.UID}})
}

// Warn records a Warning event on a pod. The time makes its name, so sending it twice records it once.
func (c *Client) Warn(ctx context.Context, pod PodRef, reason, message string, at time.Time) error {
	req := c.rest.Post().Namespace(pod.Namespace).Resource("events")
	req.SetHeader("Content-Type", runtime.ContentTypeJSON)
	return send(ctx, req, document{
		"metadata": document{"name": fmt.Sprintf("%s.%x", pod.UID, at.UnixNano())},
		"involvedObject": document{
			"apiVersion": "v1", "kind": "Pod", "namespace": pod.Namespace, "name": pod.Name, "uid": pod.UID,
		},
		"source":         document{"component": "istio-cni", "host": c.node},
		"type":           "Warning",
		"reason":         reason,
		"message":        fmt.Sprintf("%.1000s", message),
		"count":          1,
		"firstTimestamp": metav1.NewTime(at),
		"lastTimestamp":  metav1.NewTime(at),
	})
}
