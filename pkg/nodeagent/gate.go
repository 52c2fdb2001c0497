package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	nrilog "github.com/containerd/nri/pkg/log"
	"github.com/containerd/nri/pkg/stub"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/pure/netconf"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/zds"
)

// A gate is an NRI plugin that holds back a mesh pod's containers until the pod is captured, even
// if the CNI plugin never ran. The runtime holds a node-wide lock during each call, and lets the
// container through if the call times out, so the calls only start work and wait briefly.
type gate struct {
	agent *agent
	ctx   context.Context
	// timeout returns the runtime's limit for one call.
	timeout func() time.Duration
	running sync.WaitGroup

	mu       sync.Mutex
	attempts map[string]*attempt // those in flight, by sandbox id
}

type attempt struct {
	done chan struct{}
	err  error
}

// runGate stays connected to the runtime until ctx is done.
func (a *agent) runGate(ctx context.Context) {
	nrilog.Set(nriLogger{a.log})
	for complained := false; ; {
		connected, err := a.gateSession(ctx)
		if (connected || !complained) && ctx.Err() == nil {
			a.log.Warn("NRI gate is not connected, so it holds nothing back; trying again", "socket", a.set.NRISocket, "error", err)
			complained = true
		}
		if !sleep(ctx, 500*time.Millisecond) {
			return
		}
	}
}

var errHungUp = errors.New("the runtime closed the connection")

// gateSession serves one connection to its end.
func (a *agent) gateSession(ctx context.Context) (connected bool, err error) {
	conn, err := net.DialTimeout("unix", a.set.NRISocket, time.Second)
	if err != nil {
		return false, err
	}
	g := &gate{agent: a, ctx: ctx, attempts: map[string]*attempt{}}
	defer g.running.Wait()
	defer func() { _ = conn.Close() }()
	session, closed := context.WithCancel(ctx)
	defer closed()
	plugin, err := stub.New(g, stub.WithPluginName(netconf.Type), stub.WithPluginIdx("10"), stub.WithConnection(conn), stub.WithOnClose(closed))
	if err != nil {
		return false, err
	}
	g.timeout = plugin.RequestTimeout
	// The library waits for ever if the runtime dies before it has configured us, so we cannot wait for it.
	started := make(chan error, 1)
	go func() { started <- plugin.Start(session) }()
	select {
	case err = <-started:
	case <-session.Done():
		err = errHungUp
	case <-time.After(2 * stub.DefaultRegistrationTimeout):
		err = errors.New("the runtime did not answer")
	}
	if err != nil {
		return false, err
	}
	defer plugin.Stop()
	a.log.Info("NRI gate connected")
	a.gated.Store(true)
	defer a.gated.Store(false)
	<-session.Done()
	return true, errHungUp
}

// Synchronize is NRI's call with the sandboxes that exist already.
func (g *gate) Synchronize(_ context.Context, pods []*api.PodSandbox, _ []*api.Container) ([]*api.ContainerUpdate, error) {
	for _, pod := range pods {
		// The list includes the stopped sandboxes of deleted pods, which are not worth a request each.
		if g.agent.cache.PodNamed(pod.GetNamespace(), pod.GetName()) != nil {
			// A pod that this fails for is the reconciler's to report.
			g.running.Go(func() { _ = g.capture(pod, "") })
		}
	}
	return nil, nil
}

// RunPodSandbox never fails, because some versions of containerd then leak the sandbox.
func (g *gate) RunPodSandbox(_ context.Context, pod *api.PodSandbox) error {
	g.start(pod)
	return nil
}

// CreateContainer refuses the container unless its pod is captured or outside the mesh.
func (g *gate) CreateContainer(_ context.Context, pod *api.PodSandbox, _ *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	try, err := g.start(pod), errors.New("the agent has not finished capturing it")
	if g.cachedMode(pod) == mesh.Ambient && !g.agent.ztunnel.Ready() {
		// Waiting would hold up every other container, ztunnel's own among them.
		err = zds.ErrNoZtunnel
	} else {
		select {
		case <-try.done:
			err = try.err
		case <-time.After(cmp.Or(g.timeout(), stub.DefaultRequestTimeout)/2 - 20*time.Millisecond):
		}
	}
	if err != nil {
		return nil, nil, fmt.Errorf("istio-cni holds back the pod %s/%s: %w", pod.GetNamespace(), pod.GetName(), err)
	}
	return nil, nil, nil
}

// cachedMode takes no lock and makes no request. It is empty for a pod that the agent has not heard of.
func (g *gate) cachedMode(pod *api.PodSandbox) mesh.Mode {
	obj, namespace := g.agent.cache.PodNamed(pod.GetNamespace(), pod.GetName()), g.agent.cache.Namespace(pod.GetNamespace())
	if obj == nil || namespace == nil || !obj.Mesh().Is(pod.GetUid()) {
		return ""
	}
	plan, _ := g.agent.set.Mesh.Decide(obj.Mesh(), namespace.Labels)
	return plan.Mode
}

// start joins the sandbox's attempt, or begins one.
func (g *gate) start(pod *api.PodSandbox) *attempt {
	g.mu.Lock()
	defer g.mu.Unlock()
	try := g.attempts[pod.GetId()]
	if try == nil {
		try = &attempt{done: make(chan struct{})}
		g.attempts[pod.GetId()] = try
		g.running.Go(func() {
			try.err = g.capture(pod, "NRI")
			g.mu.Lock()
			delete(g.attempts, pod.GetId())
			g.mu.Unlock()
			close(try.done)
		})
	}
	return try
}

func (g *gate) capture(pod *api.PodSandbox, cause string) error {
	a := g.agent
	sb := agentapi.Sandbox{Namespace: pod.GetNamespace(), Name: pod.GetName(), UID: pod.GetUid(), ContainerID: pod.GetId()}
	namespaces := pod.GetLinux().GetNamespaces()
	at := slices.IndexFunc(namespaces, func(ns *api.LinuxNamespace) bool { return ns.GetType() == "network" })
	if mode := g.cachedMode(pod); at < 0 && (mode == mesh.Ambient || mode == mesh.Sidecar) {
		return errors.New("the runtime did not name its network namespace")
	}
	// A pod on the host's network has no namespace of its own.
	if at < 0 || a.set.Mesh.IsOwn(sb.Namespace, sb.Name) || slices.Contains(a.set.Mesh.ExcludeNamespaces, sb.Namespace) {
		return nil
	}
	sb.Path = namespaces[at].GetPath()

	ctx, cancel := context.WithTimeout(g.ctx, addTimeout)
	defer cancel()
	p, reply := a.claim(ctx, sb)
	if p == nil {
		return errors.New(reply.Error)
	}
	defer a.unlock(p)
	plan, _ := a.decide(p)
	ns := a.finder.byPath(sb.Path, func(netns.ID) bool { return true })
	switch s := p.sandbox; {
	case s != nil && (s.ContainerID == sb.ContainerID || ns != nil && s.NS == ns.ID && s.applied != (redirect.Capture{})):
		ns.Close()
		reply = replyTo(p, a.converge(ctx, p, ""))
		if reply.Error != "" && cause != "" {
			reply = replyTo(p, a.converge(ctx, p, cause))
		}
	case ns != nil && (cause != "" || s == nil && !p.obj.Finished()):
		reply = a.admit(ctx, p, sb, ns, cmp.Or(cause, "NRI"))
	case ns == nil && plan.Mode != mesh.None:
		return fmt.Errorf("the agent cannot open %s; set cniNetnsDir to its directory", sb.Path)
	default:
		ns.Close()
	}
	if reply.Error != "" {
		return errors.New(reply.Error)
	}
	return nil
}

// nriLogger keeps the library's chatter at debug level.
type nriLogger struct{ log *slog.Logger }

func (l nriLogger) Debugf(_ context.Context, f string, args ...any) {
	l.log.Debug(fmt.Sprintf(f, args...))
}
func (l nriLogger) Infof(_ context.Context, f string, args ...any) {
	l.log.Debug(fmt.Sprintf(f, args...))
}
func (l nriLogger) Warnf(_ context.Context, f string, args ...any) {
	l.log.Warn(fmt.Sprintf(f, args...))
}
func (l nriLogger) Errorf(_ context.Context, f string, args ...any) {
	l.log.Error(fmt.Sprintf(f, args...))
}
