package nodeagent

import (
	"context"
	"sync"
	"time"

	"istio-cni/internal/node/kube"
	"istio-cni/internal/pure/decide"
)

// handlerRetry is the pause after a failed read. Istio's chart does not allow the read at all.
const handlerRetry = 5 * time.Minute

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
	if class == "" || decide.IsSandboxedRuntime(class) {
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
	return decide.IsSandboxedRuntime(handler)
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
	if err != nil {
		return
	}
	c.mu.Lock()
	c.handlers[class] = handler
	c.mu.Unlock()
	if decide.IsSandboxedRuntime(handler) {
		c.learnt()
	}
}
