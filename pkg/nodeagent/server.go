package nodeagent

import (
	"context"
	"encoding/json"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/settings"
)

// requestTimeout bounds each request from the container runtime. It is shorter than the plugin's wait, so that the
// reason for a refusal reaches the pod's events.
const requestTimeout = 6 * time.Second

// The server decodes the requests of the plugin, the kubelet and the operator, and replies to them.
type server struct {
	log        *slog.Logger
	set        *settings.Settings
	phase      *phaseState
	reconciler *reconciler
	inspector  *inspect.Inspector
	health     *health
	calls      *pluginCalls
	metrics    *metrics
}

// handle serves one connection to the agent's socket.
func (s *server) handle(ctx context.Context, conn *net.UnixConn, accepted time.Time) {
	send := func(reply agentapi.Reply) {
		_ = conn.SetDeadline(time.Now().Add(requestTimeout))
		_ = json.NewEncoder(conn).Encode(reply)
	}
	_ = conn.SetDeadline(accepted.Add(requestTimeout))
	message, ns, err := agentapi.Receive(conn)
	if err != nil {
		s.log.Warn("bad request on the agent's socket", "error", err)
		reply := refuse(types.ErrDecodingFailure, "%v", err)
		s.metrics.countAdd(reply, time.Since(accepted))
		send(reply)
		return
	}
	req := &request{
		sandbox:    message.Sandbox,
		ns:         ns,
		asked:      accepted,
		callerGone: func() bool { return netns.PeerGone(conn) },
	}
	defer req.close()
	if slices.Contains(inspect.Questions, message.Op) {
		send(s.answerOperator(ctx, message))
		return
	}

	ctx, cancel := context.WithDeadline(ctx, accepted.Add(requestTimeout))
	defer cancel()
	reply, finish := s.answerPlugin(ctx, message, req)
	send(reply)
	finish()
}

// answerPlugin returns the reply, and the work that can wait until the plugin has it.
func (s *server) answerPlugin(
	ctx context.Context, message agentapi.Request, req *request,
) (reply agentapi.Reply, finish func()) {
	s.calls.pluginCalled()
	switch message.Op {
	case agentapi.Add:
		req.trigger = decide.Add
		reply, finish = s.checkAndAdmit(ctx, req)
		s.metrics.countAdd(reply, time.Since(req.asked))
		if reply.Error == "" {
			return reply, finish
		}
		// The runtime tries again at once, so a refused sandbox must be gone by then.
		finish()
		s.log.Warn("ADD refused", "pod", req.podName(), "error", reply.Error)
	case agentapi.Check:
		req.trigger = decide.Check
		reply, finish = s.checkAndAdmit(ctx, req)
		finish()
		if reply.Error != "" && reply.Code != agentapi.CodeDrift {
			// A runtime may destroy the pod if CHECK fails. The agent could not tell, so the plugin checks for itself.
			reply = decline("%s", reply.Error)
		}
	case agentapi.Del:
		s.reconciler.del(ctx, req)
	case agentapi.GC:
		s.reconciler.gc(ctx, req, message.Keep)
	case agentapi.Log:
		s.log.Warn("plugin", "pod", req.podName(), "message", message.Message)
		// The plugin may have recorded a sandbox.
		s.reconciler.wakeSandbox(req.sandbox)
	default:
		// It comes from a newer plugin, which can manage alone.
		reply = decline("the agent does not know the request %q", message.Op)
	}
	return reply, func() {}
}

// checkAndAdmit validates an ADD or a CHECK, waits briefly for an agent that is starting, and calls admit.
func (s *server) checkAndAdmit(ctx context.Context, req *request) (reply agentapi.Reply, finish func()) {
	switch {
	case req.ns == nil:
		reply = decline("the sandbox's descriptor did not reach the agent")
	case s.reconciler.isForbidden(req.ns.ID):
		reply = refuse(types.ErrInvalidNetNS, "%s is the network namespace of the host or of the agent", req.sandbox.Path)
	case !s.phase.awaitServing(ctx):
		reply = decline("the agent is starting, or %v", errNotListed)
	default:
		return s.reconciler.admit(ctx, req)
	}
	return reply, func() {}
}

func (s *server) answerOperator(ctx context.Context, question agentapi.Request) agentapi.Reply {
	if s.phase.get() == phaseDisplaced {
		return agentapi.Reply{Error: "another agent has taken over this node"}
	}
	return s.inspector.Answer(ctx, question)
}
