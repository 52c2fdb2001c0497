package nodeagent

import (
	"context"
	"errors"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

func newGate(env environment, phase *phaseState, reconciler *reconciler) *nri.Gate {
	return &nri.Gate{
		// Istio's chart does not mount the socket, so the second path leads through the host's root.
		Sockets:  []string{env.set.NRISocket, settings.ThroughHostRoot(env.set.NRISocket)},
		Required: env.set.NRI == settings.On,
		Agent:    gateServer{phase: phase, reconciler: reconciler, finder: env.finder},
		Log:      env.log,
	}
}

// A gateServer answers the NRI gate. It implements nri.Agent.
type gateServer struct {
	phase      *phaseState
	reconciler *reconciler
	finder     *sandbox.Finder
}

// Capture is ADD for a sandbox that the plugin may or may not have announced.
func (g gateServer) Capture(ctx context.Context, described nri.Sandbox) error {
	// An agent that has taken over the node has a gate of its own.
	if !g.phase.hasNode() || g.finder.IsHostNetwork(described.Path) || g.reconciler.needsNoGate(described) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	req := g.newRequest(described)
	defer req.close()
	reply, finish := g.reconciler.admit(ctx, req)
	finish()
	if reply.Error == "" || reply.Declined && g.reconciler.isDescribedAsOutside(described) {
		return nil
	}
	return errors.New(reply.Error)
}

// Adopt saves a search for a sandbox that was running before the gate connected.
func (g gateServer) Adopt(ctx context.Context, described nri.Sandbox) {
	req := g.newRequest(described)
	defer req.close()
	if req.ns != nil && g.phase.hasNode() {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		g.reconciler.adopt(ctx, req)
	}
}

// IsKnownSafe is for a container whose Capture has not finished in time.
func (g gateServer) IsKnownSafe(described nri.Sandbox) bool {
	return g.reconciler.isKnownSafe(described.Sandbox) || g.reconciler.isDescribedAsOutside(described)
}

func (g gateServer) newRequest(described nri.Sandbox) *request {
	req := &request{trigger: decide.Gate, sandbox: described.Sandbox, asked: time.Now()}
	if described.Path == "" {
		req.nsErr = errors.New("the runtime did not name its network namespace")
		return req
	}
	req.ns, req.nsErr = g.finder.Open(described.Path)
	return req
}

// needsNoGate reports, without the API server, that the plugin would not hold the sandbox, or has let it through.
func (r *reconciler) needsNoGate(described nri.Sandbox) bool {
	named := described.Sandbox
	if r.isExempt(named) {
		return true
	}
	obj, namespace := r.cached(named)
	switch {
	case obj != nil && r.planForNewSandbox(obj, namespace).Mode != mesh.None:
		return false
	case described.Static || named.Path == "":
		return true
	case obj != nil:
		return obj.Spec.HostNetwork
	}
	// The plugin may reach the API server while the agent does not.
	recorded, _ := r.sandboxes.Records.Load(named.UID)
	return recorded != nil && recorded.ContainerID == named.ContainerID
}

// isDescribedAsOutside goes by the runtime's copy of the labels, for a pod that the agent can neither find nor read.
// A chained plugin would hold that pod too, but Multus calls a standalone one only for the pods that ask for it.
func (r *reconciler) isDescribedAsOutside(described nri.Sandbox) bool {
	_, isInjected := described.Annotations[annotation.SidecarStatus]
	if obj, _ := r.cached(described.Sandbox); obj != nil || isInjected || r.set.Install.Chained {
		return false
	}
	if !r.set.Mesh.Ambient {
		return true
	}
	namespace := r.cache.Namespace(described.Namespace)
	if namespace == nil || !r.cache.Fresh() && r.cache.Busy() {
		return false
	}
	pod := mesh.Pod{Meta: mesh.Meta{Namespace: described.Namespace, Name: described.Name, Labels: described.Labels}}
	plan, _ := r.set.Mesh.Decide(&pod, namespace.Labels) // only a sidecar's plan can fail
	return plan.Mode == mesh.None
}

// isExempt covers what the plugin always lets through, which includes a sandbox that is no pod's.
func (r *reconciler) isExempt(named agentapi.Sandbox) bool {
	return named.Namespace == "" || named.Name == "" || r.set.Mesh.IsOwn(named.Namespace, named.Name) ||
		slices.Contains(r.set.Mesh.ExcludeNamespaces, named.Namespace)
}

// isForbidden reports the namespaces that no pod's rules may go into.
func (r *reconciler) isForbidden(id netns.ID) bool { return r.sandboxes.Finder.Forbidden(id) }

// adopt takes a running sandbox that the runtime names. A pod that it fails for is found by a search.
func (r *reconciler) adopt(ctx context.Context, req *request) {
	// The runtime also lists the stopped sandboxes of deleted pods, which are not worth a request each.
	obj, _ := r.cached(req.sandbox)
	if obj == nil || r.isExempt(req.sandbox) {
		return
	}
	p, err := r.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return
	}
	defer r.pods.unlock(p)
	if r.refresh(p) && r.adoptSandbox(ctx, p, req) {
		r.queue.wakeUrgently(p.uid, 0)
	}
}

// isKnownSafe reports, without waiting, that the last pass found this very sandbox captured, or that its pod
// was outside the mesh when last heard of.
func (r *reconciler) isKnownSafe(named agentapi.Sandbox) bool {
	obj, namespace := r.cached(named)
	if obj == nil {
		return false
	}
	last := r.lastOutcome(obj, named)
	switch {
	case last == nil && !r.cache.Fresh() && r.cache.Busy():
		return false
	case last != nil && last.rulesInPlace:
		return last.status.Mode == mesh.Sidecar || last.status.State == agentapi.Captured || isAnnotated(obj)
	case last != nil && last.status.Mode == mesh.Sidecar:
		return false
	}
	return r.planForNewSandbox(obj, namespace).Mode == mesh.None
}
