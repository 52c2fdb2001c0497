package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"istio-cni/internal/pure/version"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
)

// inspect returns the pod's state as the kernel and ztunnel have it now. It writes nothing, and
// leaves what it finds wrong to the reconciler.
func (a *agent) inspect(ctx context.Context, p *pod) agentapi.PodStatus {
	status := p.status
	plan, err := a.decide(p)
	status.Namespace, status.Name, status.Mode, status.Reason = p.obj.Namespace, p.obj.Name, plan.Mode, plan.Reason
	switch {
	case err != nil:
		status.State, status.Problem = agentapi.Uncaptured, oneLine(err)
	case status.State == "" && plan.Mode == mesh.None:
		status.State = agentapi.Outside
	case status.State == "":
		status.State = agentapi.Waiting
	}
	if p.sandbox == nil || plan.Mode == mesh.None || err != nil {
		return status
	}
	drift, err := p.sandbox.kernel.Check(ctx, plan.Capture)
	switch {
	case err != nil:
		status.State, status.Problem = agentapi.Unknown, oneLine(err)
	case drift != redirect.InPlace && status.State != agentapi.Uncaptured:
		status.State, status.Problem = agentapi.Uncaptured, fmt.Sprintf("its rules are not in place (%s)", drift)
		a.queue.Add(p.uid)
	case drift != redirect.InPlace:
	case plan.Mode == mesh.Ambient && a.ztunnel.Served(p.uid) != nil:
		status.State, status.Problem = agentapi.Unserved, fmt.Sprint(a.ztunnel.Served(p.uid))
	default:
		status.State, status.Problem = agentapi.Captured, ""
	}
	return status
}

// eachPod calls f, under the pod's lock, for every pod that has not finished.
func (a *agent) eachPod(ctx context.Context, f func(*pod)) {
	for _, obj := range a.cache.Pods() {
		p, err := a.lock(ctx, string(obj.UID))
		if err != nil {
			return
		}
		if p.obj != nil && p.namespace != nil && !p.obj.Finished() {
			f(p)
		}
		a.unlock(p)
	}
}

func (a *agent) status(ctx context.Context) *agentapi.NodeStatus {
	node := &agentapi.NodeStatus{Name: a.set.Node, Version: version.Version, Backend: a.backend, BackendWhy: a.backendWhy,
		Ambient: a.set.Mesh.Ambient, Ztunnels: a.ztunnel.Connections(), Pods: []agentapi.PodStatus{}}
	node.Config, _ = a.installer.State()
	a.eachPod(ctx, func(p *pod) { node.Pods = append(node.Pods, a.inspect(ctx, p)) })
	if err := errors.Join(a.unready(), ctx.Err()); err != nil {
		node.Problem = oneLine(err)
	}
	sortByName(node.Pods)
	return node
}

func (a *agent) explain(ctx context.Context, namespace, name string) agentapi.Reply {
	obj, ns := a.cache.PodNamed(namespace, name), a.cache.Namespace(namespace)
	if obj == nil || ns == nil {
		return agentapi.Reply{Error: fmt.Sprintf("the node %s has no pod %s/%s; ask the agent on the pod's node", a.set.Node, namespace, name)}
	}
	p, reply := a.lockWith(ctx, obj, ns, time.Time{})
	if p == nil {
		return reply
	}
	defer a.unlock(p)
	plan, _ := a.decide(p)
	e := &agentapi.Explanation{PodStatus: a.inspect(ctx, p), Capture: plan.Capture, Addresses: obj.IPs(), Annotations: obj.Annotations}
	if p.sandbox != nil {
		current, _ := a.set.Mesh.Decide(p.obj.Mesh(), p.namespace.Labels)
		e.Addresses, e.Edited = p.sandbox.addrs, !reflect.DeepEqual(p.withFamily(current.Capture.Sidecar), plan.Capture.Sidecar)
	}
	return agentapi.Reply{Pod: e}
}
