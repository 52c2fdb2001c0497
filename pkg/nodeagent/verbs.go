package nodeagent

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/sandbox/record"
)

var noDescriptor = decline("the sandbox's descriptor did not reach the agent")

func (s *server) add(ctx context.Context, c *call) agentapi.Reply {
	s.adds.Add(1)
	defer s.adds.Add(-1)
	p, refusal := s.claimForAdd(ctx, c)
	if p == nil {
		s.log.Warn("ADD refused", "pod", c.Sandbox.Namespace+"/"+c.Sandbox.Name, "error", refusal.Error)
		return refusal
	}
	defer s.pods.unlock(p)

	reply := s.admit(ctx, p, c, decide.Add)
	if reply.Error != "" {
		// The runtime will discard the sandbox, and ztunnel is unready while it holds a refused one.
		if box := p.slot.Current; box != nil && box.ContainerID == c.Sandbox.ContainerID {
			p.slot.End(context.WithoutCancel(ctx))
		}
		s.pods.wake(p.uid)
	}
	return reply
}

// claimForAdd is claim for a request that is sound, and still the newest word on its pod.
func (s *server) claimForAdd(ctx context.Context, c *call) (*pod, agentapi.Reply) {
	if c.ns == nil {
		return nil, noDescriptor
	}
	if s.sandboxes.Finder.Forbidden(c.ns.ID) {
		return nil, refuse(types.ErrInvalidNetNS,
			"%s is the network namespace of the host or of the agent", c.Sandbox.Path)
	}
	p, refusal := s.claim(ctx, c.Sandbox)
	if p != nil && (c.callerGone() || p.slot.Overtaken(c.Sandbox.ContainerID, c.asked)) {
		s.pods.unlock(p)
		return nil, refuse(types.ErrTryAgainLater, "the runtime has given this sandbox up")
	}
	return p, refusal
}

// admit makes the call's namespace the pod's sandbox, with a new plan, and captures it. On success it
// has replied already.
func (s *server) admit(ctx context.Context, p *pod, c *call, trigger decide.Trigger) agentapi.Reply {
	r := s.reconciler
	plan := r.forNewSandbox(p.obj, p.namespace)
	if plan.err != nil {
		refused := decide.Step{State: agentapi.Waiting, Problem: plan.err}
		r.reporter.report(p, outcome{refused, plan, decide.Facts{Trigger: trigger}})
		return refuse(types.ErrInvalidNetworkConfig, "%s", oneLine(plan.err))
	}
	if plan.Mode == mesh.None && s.sandboxes.OwnerOf(c.ns.ID).UID == "" {
		// Nothing that follows can change the answer.
		c.reply(agentapi.Reply{})
	}

	entry := record.Record{
		Sandbox:        c.Sandbox,
		Sidecar:        s.fixedSidecar(ctx, c, plan.Capture, trigger),
		Ambient:        plan.Mode == mesh.Ambient,
		AmbientCapture: plan.Capture.Ambient,
		Writer:         agentapi.Version,
	}
	if err := p.slot.Admit(ctx, entry, c.takeNS(), c.asked); err != nil {
		return failure(err, refuse(types.ErrInternal, "%v", err))
	}
	p.capture.unconfirmed = plan.Mode == mesh.None && !r.cache.Connected()
	o := r.converge(ctx, p, trigger)
	reply := replyTo(p, o)
	if reply.Error == "" {
		c.reply(reply)
	}
	r.reporter.report(p, o)
	return reply
}

// fixedSidecar returns the sidecar capture that the call's sandbox keeps for life, or nil.
func (s *server) fixedSidecar(
	ctx context.Context, c *call, planned rules.Capture, trigger decide.Trigger,
) *rules.Sidecar {
	fixed := redirect.ForNewSandbox(c.ns, planned, c.Sandbox.IPs, s.reconciler.settings.IPv6Primary)
	if fixed.ResetsIPv6() && trigger == decide.Gate {
		// The gate also sees a container restart in a running pod, which keeps the rules that it has.
		if captures, _ := (&redirect.Pod{NS: c.ns}).Captures(ctx, planned); captures {
			return planned.Sidecar
		}
	}
	return fixed.Sidecar
}

func replyTo(p *pod, o outcome) agentapi.Reply {
	if !o.Refuse {
		return agentapi.Reply{}
	}
	code := types.ErrInternal
	if o.State == agentapi.Unserved {
		code = types.ErrTryAgainLater
	}
	return failure(o.Problem, refuse(code, "%s cannot join the mesh: %s", p.name(), oneLine(o.Problem)))
}

// failure lets the plugin try if the fault is the agent's alone: it lacks SYS_ADMIN, or descriptors.
func failure(err error, reply agentapi.Reply) agentapi.Reply {
	reply.Declined = errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.EMFILE)
	return reply
}

// check heals first. It fails only for a pod whose traffic is not captured, since CRI-O then destroys the pod.
func (s *server) check(ctx context.Context, c *call) agentapi.Reply {
	if c.ns == nil {
		return noDescriptor
	}
	p, refusal := s.claim(ctx, c.Sandbox)
	if p == nil {
		return decline("%s", refusal.Error)
	}
	defer s.pods.unlock(p)
	r, id := s.reconciler, c.ns.ID
	s.adopt(ctx, p, c)
	box := p.slot.Current
	switch {
	case r.of(p).Mode == mesh.None:
		return agentapi.Reply{}
	case box == nil || box.NS != id:
		return decline("the agent does not hold this sandbox")
	}

	o := r.converge(ctx, p, decide.Check)
	r.reporter.report(p, o)
	if o.rulesInPlace() || o.plan.err != nil {
		return agentapi.Reply{}
	}
	captures, err := box.Kernel.Captures(ctx, o.plan.Capture)
	switch {
	case err != nil:
		return decline("%v", err)
	case !captures:
		return refuse(agentapi.CodeDrift, "%s is %s: %s", p.name(), o.State, oneLine(o.Problem))
	}
	return agentapi.Reply{}
}

// adopt takes the call's namespace for a running pod whose sandbox the agent knows in no other way.
func (s *server) adopt(ctx context.Context, p *pod, c *call) {
	s.reconciler.locate(ctx, p, decide.Background)
	id := c.ns.ID
	isFree := s.sandboxes.OwnerOf(id).UID == "" && !s.sandboxes.Finder.Forbidden(id)
	if p.slot.Current == nil && isFree && !p.obj.Finished() && !p.obj.Spec.HostNetwork {
		if err := p.slot.Adopt(ctx, c.Sandbox, c.takeNS()); err != nil {
			s.log.Warn("cannot open the sandbox that the runtime names", "pod", p.name(), "error", err)
		}
	}
	if box := p.slot.Current; box != nil && box.NS == id {
		box.RuntimeID = c.Sandbox.ContainerID
	}
}

// del goes by sandbox, and not by pod. That keeps a late DEL for an old sandbox from hitting the new one.
func (s *server) del(ctx context.Context, c *call) agentapi.Reply {
	s.sandboxes.NoteDel(c.Sandbox.ContainerID, c.asked)
	matches := func(o sandbox.Owner) bool {
		if o.ContainerID != "" {
			return o.ContainerID == c.Sandbox.ContainerID
		}
		return c.ns != nil && o.NS == c.ns.ID
	}
	// An ADD that is under way owns nothing yet. Its pod's lock puts us behind it.
	if obj, _ := s.cached(c.Sandbox); obj != nil {
		s.drop(ctx, string(obj.UID), decide.Del, matches)
	}
	for _, owner := range s.sandboxes.Owners(matches) {
		s.drop(ctx, owner.UID, decide.Del, matches)
	}
	return agentapi.Reply{}
}

func (s *server) gc(ctx context.Context, c *call) agentapi.Reply {
	matches := func(o sandbox.Owner) bool {
		// The runtime's list says nothing of a sandbox that has come since.
		isCovered := o.ContainerID != "" && o.Network == c.Sandbox.Network && o.Since.Before(c.asked)
		return isCovered && !slices.Contains(c.Keep, o.ContainerID)
	}
	for _, owner := range s.sandboxes.Owners(matches) {
		if c.callerGone() {
			break
		}
		s.drop(ctx, owner.UID, decide.GC, matches)
	}
	return agentapi.Reply{}
}

// drop ends the pod's sandbox if it matches.
func (s *server) drop(ctx context.Context, uid string, trigger decide.Trigger, matches func(sandbox.Owner) bool) {
	p, err := s.pods.lock(ctx, uid)
	if err != nil {
		// The sweep will see that the sandbox has gone.
		return
	}
	defer s.pods.unlock(p)
	box := p.slot.Current
	if box == nil || !matches(s.sandboxes.OwnerOf(box.NS)) {
		return
	}
	p.slot.End(ctx)
	if r := s.reconciler; r.listed.Load() && r.refresh(p) {
		r.reporter.report(p, r.converge(ctx, p, trigger))
	}
}

func (s *server) logForPlugin(_ context.Context, c *call) agentapi.Reply {
	s.log.Warn("plugin", "pod", c.Sandbox.Namespace+"/"+c.Sandbox.Name, "message", c.Message)
	// It may have recorded a sandbox.
	if obj, _ := s.cached(c.Sandbox); obj != nil {
		s.pods.wake(string(obj.UID))
	}
	return agentapi.Reply{}
}
