package nodeagent

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/inspect"
)

// listenHTTP opens the agent's ports. It returns a function for each that serves it until ctx is done, also
// beside an error.
func (s *server) listenHTTP() (servers []func(context.Context), err error) {
	listen := func(host string, port uint16, handler http.Handler) error {
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		if err == nil {
			servers = append(servers, func(ctx context.Context) { serveHTTP(ctx, listener, handler) })
		}
		return err
	}
	whyDead := func() error { return s.health.whyDead(time.Now()) }
	if err := listen("", s.set.HealthPort, healthHandler(whyDead, s.health.WhyUnready)); err != nil {
		return servers, fmt.Errorf("serving health: %w", err)
	}
	if s.set.MetricsPort != 0 {
		if err := listen(s.set.MetricsHost, s.set.MetricsPort, fewAtOnce(s.metrics.handler())); err != nil {
			return servers, fmt.Errorf("serving metrics: %w", err)
		}
	}
	if s.set.InspectPort != 0 {
		// On the host's network the port may be taken. That is no reason to leave pods uncaptured.
		if err := listen("127.0.0.1", s.set.InspectPort, s.inspectHandler()); err != nil {
			s.log.Error("kubectl istio-cni cannot reach this agent; set INSPECT_PORT", "error", err)
		}
	}
	return servers, nil
}

// inspectHandler offers the operator's requests, and none of the plugin's.
func (s *server) inspectHandler() http.Handler {
	mux := http.NewServeMux()
	for _, op := range inspect.Questions {
		mux.HandleFunc("GET "+agentapi.InspectPath+string(op), func(w http.ResponseWriter, r *http.Request) {
			query := r.URL.Query()
			pod := agentapi.Sandbox{Namespace: query.Get("namespace"), Name: query.Get("name")}
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(s.answerOperator(r.Context(), agentapi.Request{Op: op, Sandbox: pod}))
		})
	}
	return mux
}

// serveHTTP serves one port until ctx is done.
func serveHTTP(ctx context.Context, listener net.Listener, handler http.Handler) {
	server := &http.Server{
		Handler:        withoutBody(handler),
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   time.Minute,
		MaxHeaderBytes: maxHeaderBytes,
		ConnState:      new(connLimit).track,
	}
	// With one request to a connection, a client cannot hold a handler by leaving many answers unread.
	server.SetKeepAlivesEnabled(false)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	_ = server.Serve(listener)
}

// healthHandler answers the kubelet's probes. Each function returns why its probe fails.
func healthHandler(whyDead, whyUnready func() error) http.Handler {
	mux := http.NewServeMux()
	for path, problem := range map[string]func() error{"/healthz": whyDead, "/readyz": whyUnready} {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			if err := problem(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			}
		})
	}
	return mux
}
