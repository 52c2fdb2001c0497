package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/sandbox"
)

const (
	// addTimeout is shorter than the plugin's wait, so that the reason reaches the pod's events.
	addTimeout = 6 * time.Second
	// recheckTimeout is the wait for the API server when the cache has an answer, if a stale one.
	recheckTimeout = 2 * time.Second
	// startGrace is how long after the agent's start a request waits for it, and is not declined.
	startGrace = 3 * time.Second
)

// A server answers the runtime: through the plugin on the agent's socket, and through the NRI gate.
type server struct {
	log        *slog.Logger
	pods       *podTable
	reconciler *reconciler
	sandboxes  *sandbox.Registry
	metrics    *metrics
	// operator answers the requests that only look.
	operator func(context.Context, agentapi.Request) agentapi.Reply
	began    time.Time
	// ready is closed once every pod has been looked at.
	ready chan struct{}

	// adds counts those in flight.
	adds atomic.Int32
}

// A call is one request of the runtime's.
type call struct {
	agentapi.Request
	// ns is closed after the call, unless it has been taken.
	ns    *netns.NS
	asked time.Time
	// callerGone reports that nobody waits for the answer any more.
	callerGone func() bool
	// reply sends the answer. Only the first one counts, so work that need not hold up the pod can follow it.
	reply func(agentapi.Reply)
}

func (c *call) takeNS() *netns.NS {
	ns := c.ns
	c.ns = nil
	return ns
}

func refuse(code uint, format string, args ...any) agentapi.Reply {
	return agentapi.Reply{Code: code, Error: fmt.Sprintf(format, args...)}
}

// decline tells the plugin to manage alone.
func decline(format string, args ...any) agentapi.Reply {
	return agentapi.Reply{Declined: true, Error: fmt.Sprintf(format, args...)}
}

// handle serves one connection to the agent's socket.
func (s *server) handle(ctx context.Context, conn *net.UnixConn, accepted time.Time) {
	_ = conn.SetDeadline(accepted.Add(addTimeout))
	request, ns, err := agentapi.Receive(conn)
	c := &call{Request: request, ns: ns, asked: accepted, callerGone: func() bool { return netns.PeerGone(conn) }}
	defer func() { c.ns.Close() }()

	replied := false
	c.reply = func(reply agentapi.Reply) {
		if replied {
			return
		}
		replied = true
		if c.Op == agentapi.Add || err != nil {
			s.metrics.countRequest(reply, time.Since(accepted))
		}
		_ = conn.SetDeadline(time.Now().Add(addTimeout))
		_ = json.NewEncoder(conn).Encode(reply)
	}
	if err != nil {
		s.log.Warn("bad request on the agent's socket", "error", err)
		c.reply(refuse(types.ErrDecodingFailure, "%v", err))
		return
	}
	c.reply(s.answer(ctx, c))
}

func (s *server) answer(ctx context.Context, c *call) agentapi.Reply {
	verbs := map[agentapi.Op]func(context.Context, *call) agentapi.Reply{
		agentapi.Add: s.add, agentapi.Check: s.check, agentapi.Del: s.del, agentapi.GC: s.gc, agentapi.Log: s.logForPlugin,
	}
	verb := verbs[c.Op]
	if verb == nil {
		return s.operator(ctx, c.Request)
	}
	s.reconciler.starts.pluginCalled()
	ctx, cancel := context.WithDeadline(ctx, c.asked.Add(addTimeout))
	defer cancel()
	return verb(ctx, c)
}

func (s *server) isReady() bool {
	select {
	case <-s.ready:
		return true
	default:
		return false
	}
}

func (s *server) awaitReady() bool {
	if s.isReady() {
		return true
	}
	select {
	case <-s.ready:
		return true
	case <-time.After(time.Until(s.began.Add(startGrace))):
		return false
	}
}

// claim finds and locks the pod that a sandbox belongs to. If it returns no pod, the reply says why.
func (s *server) claim(ctx context.Context, named agentapi.Sandbox) (*pod, agentapi.Reply) {
	name := named.Namespace + "/" + named.Name
	if !s.awaitReady() {
		return nil, decline("the agent is waiting for the API server's list of pods and namespaces")
	}
	obj, err := s.lookUp(ctx, named)
	switch {
	case errors.Is(err, kube.ErrNoPod):
		// With "unknown container" the runtime would skip DEL, and leak the pod's address.
		return nil, refuse(types.ErrTryAgainLater,
			"the API server has no pod %s with the UID %q on this node", name, named.UID)
	case err != nil:
		return nil, decline("the agent cannot read %s from the API server: %v", name, err)
	}

	p, err := s.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return nil, refuse(types.ErrTryAgainLater, "the agent is still busy with %s", name)
	}
	// It may have changed while we waited for the lock.
	if !s.reconciler.refresh(p) {
		s.pods.unlock(p)
		return nil, refuse(types.ErrTryAgainLater, "the pod %s has been deleted", name)
	}
	return p, agentapi.Reply{}
}

// lookUp leaves the API server off the path of a start whenever the cache can be trusted.
func (s *server) lookUp(ctx context.Context, named agentapi.Sandbox) (*kube.Pod, error) {
	cache := s.reconciler.cache
	obj, namespace := s.cached(named)
	// A StatefulSet reuses names, so without a UID the cache proves nothing.
	known := obj != nil && named.UID != ""
	if known {
		// A stale cache may put a pod into the mesh. Only if the server is away may it leave one out.
		if cache.Fresh() || s.reconciler.forNewSandbox(obj, namespace).Mode != mesh.None {
			return obj, nil
		}
		// That was settled when this sandbox was added.
		if s.pods.lastOutcome(string(obj.UID), named.ContainerID).runtimeID != "" {
			return obj, nil
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, recheckTimeout)
		defer cancel()
	}

	err := cache.Refresh(ctx, named.Namespace, named.Name)
	if err != nil && (!known || errors.Is(err, kube.ErrNoPod) || cache.Busy()) {
		return nil, err
	}
	if obj, _ = s.cached(named); obj == nil {
		return nil, kube.ErrNoPod
	}
	return obj, nil
}

// cached returns a sandbox's pod and namespace, or neither.
func (s *server) cached(named agentapi.Sandbox) (*kube.Pod, *kube.Namespace) {
	cache := s.reconciler.cache
	obj, namespace := cache.PodNamed(named.Namespace, named.Name), cache.Namespace(named.Namespace)
	if obj == nil || namespace == nil || !obj.Mesh().Is(named.UID) {
		return nil, nil
	}
	return obj, namespace
}
