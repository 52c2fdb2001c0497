package kube

import (
	"context"
	"iter"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"

	"istio-cni/pkg/mesh"
)

const (
	// classRefusalPause follows a refused read of a runtime class. Istio's chart does not allow the read at all.
	classRefusalPause = 5 * time.Minute
	// classRetryPause follows any other failure.
	classRetryPause = time.Second
)

// RuntimeClasses tells which classes have a network stack of their own. A class can have any name, so its
// handler is read too, in the background.
type RuntimeClasses struct {
	client *Client
	queue  workqueue.TypedDelayingInterface[string]

	mu       sync.Mutex
	handlers map[string]string
	askedAt  map[string]time.Time
}

// NewRuntimeClasses returns classes whose handlers are read while Read runs.
func (c *Client) NewRuntimeClasses() *RuntimeClasses {
	return &RuntimeClasses{
		client:   c,
		queue:    workqueue.NewTypedDelayingQueue[string](),
		handlers: map[string]string{},
		askedAt:  map[string]time.Time{},
	}
}

// IsSandboxed never waits. Until the class's handler has been read, the answer goes by the name and is not known.
func (c *RuntimeClasses) IsSandboxed(class string) (isSandboxed, isKnown bool) {
	if class == "" || mesh.IsSandboxedRuntime(class) {
		return class != "", true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	handler, isKnown := c.handlers[class]
	if !isKnown && time.Since(c.askedAt[class]) > classRefusalPause {
		c.askedAt[class] = time.Now()
		c.queue.Add(class)
	}
	return mesh.IsSandboxedRuntime(handler), isKnown
}

// Read reads the classes that IsSandboxed was asked about, and yields each one's name, until ctx is done.
func (c *RuntimeClasses) Read(ctx context.Context) iter.Seq[string] {
	return func(yield func(string) bool) {
		context.AfterFunc(ctx, c.queue.ShutDown)
		for {
			class, stopped := c.queue.Get()
			if stopped || c.read(ctx, class) && !yield(class) {
				return
			}
		}
	}
}

func (c *RuntimeClasses) read(ctx context.Context, class string) (ok bool) {
	defer c.queue.Done(class)
	var answer struct{ Handler string }
	req := c.client.rest.Get().AbsPath("/apis/node.k8s.io/v1").Resource("runtimeclasses").Name(class)
	if err := get(ctx, req, &answer); err != nil {
		if !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
			c.queue.AddAfter(class, classRetryPause)
		}
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handlers[class] = answer.Handler
	return true
}
