package nodeagent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"istio-cni/internal/pure/settings"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

type metrics struct {
	registry                                              *prometheus.Registry
	installs, repairedPods, requests, reconciles, repairs *prometheus.CounterVec
	addSeconds                                            prometheus.Histogram
}

func newMetrics(a *agent) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), podCollector{a})
	with := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	gauge := func(name, help string, value func() float64) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	gauge("istio_cni_install_ready", "1 if the agent is ready.", func() float64 {
		if a.unready() != nil {
			return 0
		}
		return 1
	})
	if a.set.Mesh.Ambient {
		gauge("ztunnel_connected", "Connections from ztunnel.", func() float64 { return float64(a.ztunnel.Connections()) })
	}
	m := &metrics{
		registry:     registry,
		installs:     counter("istio_cni_installs_total", "Attempts to install the plugin.", "result"),
		repairedPods: counter("istio_cni_repair_pods_repaired_total", "Repairs of sidecar pods that started without rules.", "type", "result"),
		requests:     counter("istio_cni_plugin_requests_total", "ADD requests from the plugin.", "response_code"),
		reconciles:   counter("nodeagent_reconcile_events_total", "Changes to pods and their namespaces.", "type"),
		repairs:      counter("istio_cni_repairs_total", "Times that rules had to be put right.", "cause"),
		addSeconds: with.NewHistogram(prometheus.HistogramOpts{Name: "istio_cni_add_duration_seconds",
			Help: "Time that the agent took over an ADD.", Buckets: prometheus.ExponentialBuckets(0.0005, 2, 15)}),
	}
	// A series that starts at zero lets increase() see its first step.
	m.requests.WithLabelValues("200")
	for _, cause := range []string{"missed", "missing", "changed", "routes", "foreign", "takeover", "host"} {
		m.repairs.WithLabelValues(cause)
	}
	return m
}

// countRequest uses the HTTP codes of Istio's metric.
func (m *metrics) countRequest(reply agentapi.Reply) {
	code := "500"
	if reply.Error == "" {
		code = "200"
	} else if reply.Code > 0 && reply.Code < types.ErrTryAgainLater {
		code = "400"
	}
	m.requests.WithLabelValues(code).Inc()
}

func (m *metrics) countRepair(mode settings.RepairMode, err error) {
	result := "success"
	if err != nil {
		result = "fail"
	}
	m.repairedPods.WithLabelValues(string(mode), result).Inc()
}

type podCollector struct{ agent *agent }

var podsDesc = prometheus.NewDesc("istio_cni_pods", "Pods on the node.", []string{"mode", "state"}, nil)

func (podCollector) Describe(out chan<- *prometheus.Desc) { out <- podsDesc }

func (c podCollector) Collect(out chan<- prometheus.Metric) {
	type key struct {
		mode  mesh.Mode
		state agentapi.State
	}
	counts := map[key]int{{mesh.Sidecar, agentapi.Uncaptured}: 0, {mesh.Ambient, agentapi.Uncaptured}: 0}
	for _, status := range c.agent.statuses() {
		counts[key{status.Mode, status.State}]++
	}
	for k, n := range counts {
		out <- prometheus.MustNewConstMetric(podsDesc, prometheus.GaugeValue, float64(n), string(k.mode), string(k.state))
	}
}

// serveHTTP serves health and metrics until ctx is done.
func (a *agent) serveHTTP(ctx context.Context, running *sync.WaitGroup) error {
	health, scrape := http.NewServeMux(), http.NewServeMux()
	health.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	health.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := a.unready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	scrape.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{DisableCompression: true}))
	serve := func(host string, port uint16, handler http.Handler) error {
		listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		if err != nil {
			return fmt.Errorf("serving health and metrics: %w", err)
		}
		server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
		context.AfterFunc(ctx, func() { _ = server.Close() })
		running.Go(func() { _ = server.Serve(listener) })
		return nil
	}
	if err := serve("", a.set.HealthPort, health); err != nil || a.set.MetricsPort == 0 {
		return err
	}
	return serve(a.set.MetricsHost, a.set.MetricsPort, scrape)
}
