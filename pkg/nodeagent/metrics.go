package nodeagent

import (
	"net/http"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/nri"
)

// metrics are listed in docs/reference.md, and a test keeps that true.
type metrics struct {
	registry     *prometheus.Registry
	installs     *prometheus.CounterVec
	repairedPods *prometheus.CounterVec
	requests     *prometheus.CounterVec
	reconciles   *prometheus.CounterVec
	repairs      *prometheus.CounterVec
	addSeconds   prometheus.Histogram
	gapSeconds   *prometheus.HistogramVec
}

func newMetrics() *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	m := &metrics{
		registry:   registry,
		installs:   counter("istio_cni_installs_total", "Attempts to install the plugin.", "result"),
		requests:   counter("istio_cni_plugin_requests_total", "ADD requests from the plugin.", "response_code"),
		reconciles: counter("nodeagent_reconcile_events_total", "Changes to pods and their namespaces.", "type"),
		repairs:    counter("istio_cni_repairs_total", "Times that rules had to be put right.", "cause"),
		repairedPods: counter("istio_cni_repair_pods_repaired_total",
			"Repairs of sidecar pods that started without rules.", "type", "result"),
		addSeconds: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "istio_cni_add_duration_seconds",
			Help:    "Time that the agent took over an ADD.",
			Buckets: prometheus.ExponentialBuckets(0.0005, 2, 15),
		}),
		gapSeconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "istio_cni_gap_seconds",
			Help:    "Time from noticing that a pod's rules were not in place to having them back.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"cause"}),
	}
	// A series that starts at zero lets increase() see its first step.
	m.requests.WithLabelValues("200")
	m.repairs.WithLabelValues(string(causeTakeover))
	m.repairs.WithLabelValues(string(causeHost))
	for _, why := range gapCauses {
		m.repairs.WithLabelValues(string(why))
		m.gapSeconds.WithLabelValues(string(why))
	}
	return m
}

func (m *metrics) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{DisableCompression: true}))
	return mux
}

// addGauges adds the metrics that are read from the agent's parts at each scrape.
func (m *metrics) addGauges(l *lifecycle) {
	with := promauto.With(m.registry)
	gauge := func(name, help string, value func() int) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	flag := func(name, help string, holds func() bool) {
		gauge(name, help, func() int {
			if holds() {
				return 1
			}
			return 0
		})
	}

	set := l.set
	m.registry.MustRegister(podCollector{l.reconciler})
	with.NewGauge(prometheus.GaugeOpts{
		Name:        "istio_cni_info",
		Help:        "Always 1.",
		ConstLabels: prometheus.Labels{"node": set.Node, "version": agentapi.Version, "backend": string(l.machine.Backend)},
	}).Set(1)
	flag("istio_cni_install_ready", "1 if the agent is ready.", func() bool { return l.health.WhyUnready() == nil })
	flag("istio_cni_api_connected", "1 if the agent is watching the API server.", l.cache.Connected)
	gauge("istio_cni_last_progress_timestamp_seconds", "When the agent's work last moved.", func() int {
		return int(l.queue.lastProgress().Unix())
	})
	gauge("istio_cni_pending_writes", "Annotations and Events that wait for the API server.", func() int {
		return l.reconciler.pendingPatches() + l.reporter.pendingEvents()
	})
	if set.Mesh.Ambient {
		gauge("ztunnel_connected", "Connections from ztunnel.", l.ztunnel.Connections)
		flag("istio_cni_probe_rule_ok", "1 if the node's probe rule is in place.", func() bool {
			return l.probes.Problem() == nil
		})
	}
	m.registry.MustRegister(gateCollector{l.gate})
}

// countAdd uses the HTTP codes of Istio's metric.
func (m *metrics) countAdd(reply agentapi.Reply, took time.Duration) {
	code := "500"
	switch {
	case reply.Error == "":
		code = "200"
	case reply.Code > 0 && reply.Code < types.ErrTryAgainLater:
		code = "400"
	}
	m.requests.WithLabelValues(code).Inc()
	m.addSeconds.Observe(took.Seconds())
}

func (m *metrics) countRepair(why cause) { m.repairs.WithLabelValues(string(why)).Inc() }

// A gateCollector has no series on a node whose runtime has no NRI socket, so that no alert fires there.
type gateCollector struct{ gate *nri.Gate }

var gateDesc = prometheus.NewDesc("istio_cni_nri_connected", "1 if the NRI gate is connected.", nil, nil)

func (gateCollector) Describe(out chan<- *prometheus.Desc) { out <- gateDesc }

func (c gateCollector) Collect(out chan<- prometheus.Metric) {
	switch {
	case c.gate.Connected():
		out <- prometheus.MustNewConstMetric(gateDesc, prometheus.GaugeValue, 1)
	case c.gate.Expected():
		out <- prometheus.MustNewConstMetric(gateDesc, prometheus.GaugeValue, 0)
	}
}

// A podCollector counts the pods by their last outcomes.
type podCollector struct{ pods *reconciler }

var (
	podsDesc      = prometheus.NewDesc("istio_cni_pods", "Pods on the node.", []string{"mode", "state"}, nil)
	contestedDesc = prometheus.NewDesc("istio_cni_contested_pods", "Pods whose rules keep being undone.", nil, nil)
)

func (podCollector) Describe(out chan<- *prometheus.Desc) {
	out <- podsDesc
	out <- contestedDesc
}

func (c podCollector) Collect(out chan<- prometheus.Metric) {
	type kind struct {
		mode  mesh.Mode
		state agentapi.State
	}
	counts := map[kind]float64{
		{mesh.Sidecar, agentapi.Uncaptured}: 0,
		{mesh.Ambient, agentapi.Uncaptured}: 0,
		{mesh.Ambient, agentapi.Unserved}:   0,
	}
	var contested float64
	for _, last := range c.pods.lastOutcomes() {
		if last.status.State != "" {
			counts[kind{last.status.Mode, last.status.State}]++
		}
		if last.contested {
			contested++
		}
	}
	for k, count := range counts {
		out <- prometheus.MustNewConstMetric(podsDesc, prometheus.GaugeValue, count, string(k.mode), string(k.state))
	}
	out <- prometheus.MustNewConstMetric(contestedDesc, prometheus.GaugeValue, contested)
}
