package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/node/kube"
	"istio-cni/internal/node/record"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

const (
	// addTimeout is shorter than the plugin's wait, so that the reason reaches the pod's events.
	addTimeout      = 6 * time.Second
	operatorTimeout = 30 * time.Second
)

var noDescriptor = agentapi.Reply{Declined: true, Error: "the sandbox's descriptor did not reach the agent"}

func refuse(code uint, format string, args ...any) agentapi.Reply {
	return agentapi.Reply{Code: code, Error: fmt.Sprintf(format, args...)}
}

// handle serves one connection to the agent's socket.
func (a *agent) handle(ctx context.Context, conn *net.UnixConn) {
	began := time.Now()
	_ = conn.SetDeadline(began.Add(addTimeout))
	req, ns, err := agentapi.Receive(conn)
	var reply agentapi.Reply
	if err != nil {
		reply = refuse(types.ErrDecodingFailure, "%v", err)
		a.log.Warn("bad request on the agent's socket", "error", err)
		a.metrics.countRequest(reply)
	} else {
		reply = a.answer(ctx, req, ns)
	}
	if req.Op == agentapi.Add {
		a.metrics.countRequest(reply)
		a.metrics.addSeconds.Observe(time.Since(began).Seconds())
	}
	_ = conn.SetDeadline(time.Now().Add(addTimeout))
	_ = json.NewEncoder(conn).Encode(reply)
}

// answer takes ownership of ns.
func (a *agent) answer(ctx context.Context, req agentapi.Request, ns *netns.NS) (reply agentapi.Reply) {
	limit := addTimeout
	if req.Op == agentapi.Status || req.Op == agentapi.Doctor {
		limit = operatorTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if req.Op == agentapi.Add {
		return a.add(ctx, req.Sandbox, ns)
	}
	defer ns.Close()
	switch sb := req.Sandbox; req.Op {
	case agentapi.Check:
		return a.check(ctx, sb, ns)
	case agentapi.Del:
		// A sandbox that a search found has no container id.
		a.drop(ctx, "DEL", func(id netns.ID, o owner) bool {
			return o.containerID != "" && o.containerID == sb.ContainerID || o.containerID == "" && ns != nil && id == ns.ID
		})
	case agentapi.GC:
		keep := map[string]bool{"": true}
		for _, id := range req.Keep {
			keep[id] = true
		}
		a.drop(ctx, "GC", func(_ netns.ID, o owner) bool { return o.network == sb.Network && !keep[o.containerID] })
	case agentapi.Log:
		a.log.Warn("plugin", "pod", sb.Namespace+"/"+sb.Name, "message", req.Message)
	case agentapi.Status:
		reply.Node = a.status(ctx)
	case agentapi.Explain:
		return a.explain(ctx, sb.Namespace, sb.Name)
	case agentapi.Doctor:
		reply.Findings = a.doctor(ctx)
	default:
		// It comes from a newer plugin, which can manage alone.
		return agentapi.Reply{Declined: true, Error: fmt.Sprintf("the agent does not know the request %q", req.Op)}
	}
	return reply
}

// claim finds and locks the pod that a sandbox belongs to. It trusts the cache only for the same
// UID, since a StatefulSet reuses names.
func (a *agent) claim(ctx context.Context, sb agentapi.Sandbox) (*pod, agentapi.Reply) {
	name := sb.Namespace + "/" + sb.Name
	obj, namespace := a.cache.PodNamed(sb.Namespace, sb.Name), a.cache.Namespace(sb.Namespace)
	var fetched time.Time
	var err error
	if obj == nil || sb.UID == "" || !obj.Mesh().Is(sb.UID) {
		obj, err = a.api.Pod(ctx, sb.Namespace, sb.Name)
		if apierrors.IsNotFound(err) || err == nil && (!obj.Mesh().Is(sb.UID) || obj.Spec.NodeName != a.set.Node) {
			return nil, refuse(types.ErrUnknownContainer, "the API server has no pod %s with the UID %q on this node", name, sb.UID)
		}
		fetched = time.Now()
	}
	if err == nil && namespace == nil {
		namespace, err = a.api.Namespace(ctx, sb.Namespace)
	}
	if err != nil {
		return nil, agentapi.Reply{Declined: true, Error: fmt.Sprintf("the agent cannot read %s from the API server: %v", name, err)}
	}
	return a.lockWith(ctx, obj, namespace, fetched)
}

func (a *agent) lockWith(ctx context.Context, obj *kube.Pod, namespace *kube.Namespace, fetched time.Time) (*pod, agentapi.Reply) {
	p, err := a.lock(ctx, string(obj.UID))
	if err != nil {
		return nil, refuse(types.ErrTryAgainLater, "the agent is still busy with %s", nameOf(obj))
	}
	p.obj, p.namespace, p.fetched = obj, namespace, fetched
	// Either may have changed while we waited for the lock, and its event may have been dealt with.
	if !a.refresh(ctx, p) {
		a.detach(ctx, p)
		a.unlock(p)
		return nil, refuse(types.ErrUnknownContainer, "the pod %s has been deleted", nameOf(obj))
	}
	return p, agentapi.Reply{}
}

// add answers the plugin's ADD, and takes ownership of ns.
func (a *agent) add(ctx context.Context, sb agentapi.Sandbox, ns *netns.NS) agentapi.Reply {
	var p *pod
	var reply agentapi.Reply
	switch {
	case ns == nil:
		reply = noDescriptor
	case a.isNodes(ns.ID):
		reply = refuse(types.ErrInvalidNetNS, "%s is the network namespace of the host or of the agent", sb.Path)
	default:
		p, reply = a.claim(ctx, sb)
	}
	if p == nil {
		ns.Close()
		a.log.Warn("ADD refused", "pod", sb.Namespace+"/"+sb.Name, "error", reply.Error)
		return reply
	}
	defer a.unlock(p)
	if reply = a.admit(ctx, p, sb, ns, "ADD"); reply.Error != "" {
		// The runtime will discard the sandbox, and ztunnel is unready while it holds a refused one.
		a.detach(context.WithoutCancel(ctx), p)
		a.queue.Add(p.uid)
	}
	return reply
}

// admit makes ns the pod's sandbox on the runtime's word, with a new plan, and captures it. It takes ownership of ns.
func (a *agent) admit(ctx context.Context, p *pod, sb agentapi.Sandbox, ns *netns.NS, cause string) agentapi.Reply {
	plan, err := a.set.Mesh.Decide(p.obj.Mesh(), p.namespace.Labels)
	if err != nil {
		ns.Close()
		a.report(p, plan, outcome{agentapi.Waiting, err}, cause)
		return refuse(types.ErrInvalidNetworkConfig, "%s", oneLine(err))
	}
	s, err := openSandbox(ns)
	if err != nil {
		// An agent without SYS_ADMIN cannot enter pods, and the plugin can.
		return agentapi.Reply{Code: types.ErrInternal, Error: err.Error(), Declined: errors.Is(err, os.ErrPermission)}
	}
	// A Multus delegate and the NRI gate are given no addresses.
	if sb.IPs = common(sb.IPs, s.addrs); len(sb.IPs) == 0 {
		sb.IPs = s.addrs
	}
	a.attach(ctx, p, record.Record{Sandbox: sb, Sidecar: plan.Capture.Sidecar, Ambient: plan.Mode == mesh.Ambient}, s)
	a.save(p)
	return replyTo(p, a.converge(ctx, p, cause))
}

func replyTo(p *pod, o outcome) agentapi.Reply {
	if o.err == nil {
		return agentapi.Reply{}
	}
	code := types.ErrInternal
	if o.state == agentapi.Unserved {
		code = types.ErrTryAgainLater
	}
	return refuse(code, "%s cannot join the mesh: %s", nameOf(p.obj), oneLine(o.err))
}

func (a *agent) check(ctx context.Context, sb agentapi.Sandbox, ns *netns.NS) agentapi.Reply {
	if ns == nil {
		return noDescriptor
	}
	p, reply := a.claim(ctx, sb)
	if p == nil {
		return reply
	}
	defer a.unlock(p)
	if p.sandbox == nil {
		a.reopen(ctx, p)
	}
	if plan, _ := a.decide(p); plan.Mode != mesh.None && (p.sandbox == nil || p.sandbox.NS != ns.ID) {
		return agentapi.Reply{Declined: true, Error: "the agent does not hold this sandbox"}
	}
	if status := a.inspect(ctx, p); !status.State.Healthy() {
		return refuse(agentapi.CodeDrift, "%s is %s: %s", nameOf(p.obj), status.State, status.Problem)
	}
	return agentapi.Reply{}
}

// drop releases the sandboxes that match. Going by sandbox, and not by pod, is what keeps a late
// DEL for an old sandbox from hitting the pod's new one.
func (a *agent) drop(ctx context.Context, cause string, matches func(netns.ID, owner) bool) {
	var uids []string
	a.mu.Lock()
	for id, o := range a.sandboxes {
		if matches(id, o) {
			uids = append(uids, o.uid)
		}
	}
	a.mu.Unlock()
	for _, uid := range uids {
		p, err := a.lock(ctx, uid)
		if err != nil {
			return
		}
		if s := p.sandbox; s != nil && matches(s.NS, owner{uid, s.ContainerID, s.Network}) {
			a.detach(ctx, p)
			a.converge(ctx, p, cause)
		}
		a.unlock(p)
	}
}
