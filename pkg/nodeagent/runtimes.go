package nodeagent

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
)

const (
	// handlerRetry is the pause after a refused read. Istio's chart does not allow the read at all.
	handlerRetry = 5 * time.Minute
	// handlerPause is the pause after any other failure.
	handlerPause = time.Second
)

// runtimeClasses tells the classes that have a network stack of their own. A class can have any name,
// so its handler is read too, in the background.
type runtimeClasses struct {
	api *kube.Client
	// learnt is called when a class turns out to be one of them. It must not block.
	learnt func()
	wanted chan string

	mu       sync.Mutex
	handlers map[string]string
	asked    map[string]time.Time
}

func newRuntimeClasses(api *kube.Client, learnt func()) *runtimeClasses {
	return &runtimeClasses{
		api:      api,
		learnt:   learnt,
		wanted:   make(chan string, 16),
		handlers: map[string]string{},
		asked:    map[string]time.Time{},
	}
}

// isSandboxed never waits.
func (c *runtimeClasses) isSandboxed(class string) bool {
	if class == "" || mesh.IsSandboxedRuntime(class) {
		return class != ""
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	handler, known := c.handlers[class]
	if !known && time.Since(c.asked[class]) > handlerRetry {
		select {
		case c.wanted <- class:
			c.asked[class] = time.Now()
		default:
		}
	}
	return mesh.IsSandboxedRuntime(handler)
}

// isUnread reports that only the class's name speaks for it.
func (c *runtimeClasses) isUnread(class string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, known := c.handlers[class]
	return class != "" && !known && !mesh.IsSandboxedRuntime(class)
}

func (c *runtimeClasses) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case class := <-c.wanted:
			c.read(ctx, class)
		}
	}
}

func (c *runtimeClasses) read(ctx context.Context, class string) {
	handler, err := c.api.RuntimeHandler(ctx, class)
	for err != nil {
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || !sleep(ctx, handlerPause) {
			return
		}
		handler, err = c.api.RuntimeHandler(ctx, class)
	}
	c.mu.Lock()
	c.handlers[class] = handler
	c.mu.Unlock()
	if mesh.IsSandboxedRuntime(handler) {
		c.learnt()
	}
}
