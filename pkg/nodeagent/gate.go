package nodeagent

import (
	"context"
	"errors"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/sandbox"
)

// gateAgent is the server as the NRI gate sees it.
type gateAgent struct {
	*server
	// displaced reports that another agent has the node. That one has a gate of its own.
	displaced func() bool
}

// Capture is ADD for a sandbox that the plugin may or may not have announced.
func (g gateAgent) Capture(ctx context.Context, described nri.Sandbox) error {
	named := described.Sandbox
	if g.needsNoCapture(described) || g.displaced() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, addTimeout)
	defer cancel()
	c := newGateCall(named)
	defer func() { c.ns.Close() }()
	p, refusal := g.claim(ctx, named)
	if p == nil {
		return errors.New(refusal.Error)
	}
	defer g.pods.unlock(p)

	if p.slot.Current == nil {
		// The plugin, working alone, may have recorded it.
		p.slot.Locate(ctx, g.reconciler.subject(p), sandbox.RecordOnly)
	}
	var openErr error
	c.ns, openErr = g.sandboxes.Finder.Open(named.Path)
	var reply agentapi.Reply
	switch {
	case holds(p, c):
		p.slot.Current.RuntimeID = named.ContainerID
		reply = g.confirm(ctx, p)
	case openErr == nil:
		reply = g.admit(ctx, p, c, decide.Gate)
	case g.reconciler.forNewSandbox(p.obj, p.namespace).Mode == mesh.None:
	case named.Path == "":
		return errors.New("the runtime did not name its network namespace")
	default:
		return openErr
	}
	if reply.Error != "" {
		return errors.New(reply.Error)
	}
	return nil
}

// needsNoCapture reports, without the API server, that the plugin would not hold the sandbox, or has let it through.
func (g gateAgent) needsNoCapture(sandbox nri.Sandbox) bool {
	named := sandbox.Sandbox
	if g.isExempt(named) || g.sandboxes.Finder.IsHostNetwork(named.Path) {
		return true
	}
	obj, namespace := g.cached(named)
	switch {
	case obj != nil && g.reconciler.forNewSandbox(obj, namespace).Mode != mesh.None:
		return false
	case sandbox.Static || named.Path == "":
		return true
	case obj != nil:
		return obj.Spec.HostNetwork
	}
	// The plugin may reach the API server while the agent does not.
	recorded, _ := g.sandboxes.Records.Load(named.UID)
	return recorded != nil && recorded.ContainerID == named.ContainerID
}

func newGateCall(named agentapi.Sandbox) *call {
	return &call{Request: agentapi.Request{Sandbox: named}, asked: time.Now(), reply: func(agentapi.Reply) {}}
}

// holds reports that the call is about the pod's present sandbox, whose plan is fixed already.
func holds(p *pod, c *call) bool {
	box := p.slot.Current
	if box == nil {
		return false
	}
	// A sandbox that the runtime cannot name is older than the runtime's upgrade, so it is the one that we found.
	isNameless := c.Sandbox.Path == "" && box.RuntimeID == ""
	return isNameless || box.RuntimeID == c.Sandbox.ContainerID || c.ns != nil && box.NS == c.ns.ID && box.HasRules
}

// confirm answers for a container in a sandbox that the agent holds already.
func (g gateAgent) confirm(ctx context.Context, p *pod) agentapi.Reply {
	r := g.reconciler
	o := r.converge(ctx, p, decide.Background)
	// With its rules in place nothing gets past the mesh, so a restart of ztunnel must not fail the pod.
	wasServed := p.capture.served || isAnnotated(p.obj)
	if o.rulesInPlace() && wasServed {
		r.reporter.report(p, o)
		return agentapi.Reply{}
	}
	if o.Refuse {
		o = r.converge(ctx, p, decide.Gate)
	}
	r.reporter.report(p, o)
	return replyTo(p, o)
}

func (g gateAgent) isExempt(named agentapi.Sandbox) bool {
	settings := g.reconciler.settings
	return settings.IsOwn(named.Namespace, named.Name) || slices.Contains(settings.ExcludeNamespaces, named.Namespace)
}

// Adopt saves a search. A pod that it fails for is the reconciler's to find and to report.
func (g gateAgent) Adopt(ctx context.Context, sandbox nri.Sandbox) {
	named := sandbox.Sandbox
	// The runtime also lists the stopped sandboxes of deleted pods, which are not worth a request each.
	obj, _ := g.cached(named)
	if obj == nil || g.isExempt(named) || g.displaced() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, addTimeout)
	defer cancel()
	p, err := g.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return
	}
	defer g.pods.unlock(p)
	if !g.reconciler.refresh(p) {
		return
	}
	c := newGateCall(named)
	defer func() { c.ns.Close() }()
	if c.ns, err = g.sandboxes.Finder.Open(named.Path); err == nil {
		g.adopt(ctx, p, c)
		g.pods.wake(p.uid)
	}
}

// KnowsEnough goes by the cache, and by the pod's last outcome.
func (g gateAgent) KnowsEnough(sandbox nri.Sandbox) bool {
	obj, namespace := g.cached(sandbox.Sandbox)
	if obj == nil {
		return false
	}
	last := g.pods.lastOutcome(string(obj.UID), sandbox.ContainerID)
	if last.rulesInPlace {
		return last.status.State == agentapi.Captured || isAnnotated(obj)
	}
	if cache := g.reconciler.cache; !cache.Fresh() && cache.Busy() && last.runtimeID == "" {
		return false
	}
	return last.status.Mode != mesh.Sidecar && g.reconciler.forNewSandbox(obj, namespace).Mode == mesh.None
}
