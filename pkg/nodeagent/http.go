package nodeagent

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"istio-cni/pkg/agentapi"
)

// serveHTTP opens the agent's ports, which last as long as its life.
func (a *agent) serveHTTP() error {
	set := a.node.set
	if err := a.serve("", set.HealthPort, a.health.handler()); err != nil {
		return fmt.Errorf("serving health: %w", err)
	}
	if set.MetricsPort != 0 {
		scrape := http.NewServeMux()
		scrape.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{DisableCompression: true}))
		if err := a.serve(set.MetricsHost, set.MetricsPort, scrape); err != nil {
			return fmt.Errorf("serving metrics: %w", err)
		}
	}
	if set.InspectPort != 0 {
		// On the host's network the port may be taken. That is no reason to leave pods uncaptured.
		if err := a.serve("127.0.0.1", set.InspectPort, inspectHandler(a.operator.answer)); err != nil {
			a.log.Error("kubectl istio-cni cannot reach this agent; set INSPECT_PORT", "error", err)
		}
	}
	return nil
}

func (a *agent) serve(host string, port uint16, handler http.Handler) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:      handler,
		ReadTimeout:  10 * time.Second,
		WriteTimeout: 2 * operatorTimeout,
		IdleTimeout:  2 * time.Minute,
	}
	a.life.run(func(ctx context.Context) {
		context.AfterFunc(ctx, func() { _ = server.Close() })
		_ = server.Serve(listener)
	})
	return nil
}

func (h *health) handler() http.Handler {
	mux := http.NewServeMux()
	check := func(path string, problem func() error) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			if err := problem(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			}
		})
	}
	check("/healthz", func() error { return h.dead(time.Now()) })
	check("/readyz", h.unready)
	return mux
}

// inspectHandler offers the operator's requests, and none of the plugin's.
func inspectHandler(answer func(context.Context, agentapi.Request) agentapi.Reply) http.Handler {
	mux := http.NewServeMux()
	for _, op := range []agentapi.Op{agentapi.Status, agentapi.Explain, agentapi.Doctor, agentapi.Report, agentapi.Bundle} {
		mux.HandleFunc("GET "+agentapi.InspectPath+string(op), func(w http.ResponseWriter, r *http.Request) {
			pod := agentapi.Sandbox{Namespace: r.FormValue("namespace"), Name: r.FormValue("name")}
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(answer(r.Context(), agentapi.Request{Op: op, Sandbox: pod}))
		})
	}
	return mux
}
