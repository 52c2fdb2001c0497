package integration

import (
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

// afterScrapes bounds the time until Prometheus knows what the agent has found.
const afterScrapes = 30 * time.Second

// A monitoredNode is a healthy node with every feature that has a metric, and a Prometheus.
type monitoredNode struct {
	*Node
	agent      *Agent
	ztunnel    *ztunnel.Ztunnel
	pod        *Pod
	runtime    nriRuntime
	prometheus *Prometheus
}

func monitor(t *testing.T) *monitoredNode {
	m := &monitoredNode{Node: newNode(t)}
	m.agent, m.ztunnel, m.pod = meshNode(m.Node, Env{"NRI_ENABLED": "true"})
	m.runtime = startRuntime(t, m.Node)
	m.prometheus = m.StartPrometheus()
	return m
}

// raised returns the alerts whose condition holds on the node. test/alerts covers how long each then waits to fire.
func (m *monitoredNode) raised() (names []string) {
	samples, err := m.prometheus.Query(`ALERTS{node="` + m.Name + `"}`)
	Must(m.T, err)
	for _, sample := range samples {
		names = append(names, sample.Labels["alertname"])
	}
	return names
}

func TestRealIncidentsRaiseTheirAlerts(t *testing.T) {
	m := monitor(t)
	// Each incident lasts, so each alert must be absent until its own.
	incident := func(cause func(), alerts ...string) {
		t.Helper()
		before := m.raised()
		for _, alert := range alerts {
			Must(t, Expect(!slices.Contains(before, alert), "%s is raised before its incident", alert))
		}
		cause()
		Eventually(t, afterScrapes, func() error { return contains(strings.Join(m.raised(), " "), alerts...) })
	}
	Eventually(t, afterScrapes, func() error {
		samples, err := m.prometheus.Query("count_over_time(up[1m]) >= 3")
		return errors.Join(err, Expect(len(samples) > 0, "Prometheus has too few scrapes"))
	})
	raised := m.raised()
	Must(t, Expect(len(raised) == 0, "a healthy node raises %q", raised))

	incident(func() {
		for deadline := time.Now().Add(afterScrapes); len(m.raised()) == 0 && time.Now().Before(deadline); {
			Run(t, m.pod.NS, "", "nft", "flush", "ruleset")
			Eventually(t, afterScrapes, is(m.pod, Ambient))
		}
	}, "IstioCNIRulesKeepVanishing")
	incident(func() { flush(t, m.NS) }, "IstioCNIProbeRuleDropped")
	incident(m.runtime.crash, "IstioCNIGateDisconnected")
	incident(func() { Must(t, m.ztunnel.Stop()) }, "IstioCNINoZtunnel", "IstioCNIPodUnserved")
	incident(m.CutAPI, "IstioCNINoAPIServer")
	incident(func() { Must(t, m.agent.Suspend()) }, "IstioCNIAgentDown")
}

// dashboardQueries returns the dashboard's queries, as Grafana sends them when one node is picked.
func dashboardQueries(t *testing.T, node string) (queries []string) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	Must(t, json.Unmarshal([]byte(Read(Repo("deploy/grafana/istio-cni.json"))), &dashboard))
	variables := strings.NewReplacer("$node", node, "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		Must(t, Expect(len(panel.Targets) > 0, "the panel %q has no query", panel.Title))
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			// label_values is Grafana's own function.
			metric, label, _ := strings.Cut(strings.TrimPrefix(variable.Query, "label_values("), ", ")
			queries = append(queries, metric+"{"+strings.TrimSuffix(label, ")")+`!=""}`)
		}
	}
	Must(t, Expect(len(queries) > 1, "the dashboard has no panels"))
	return queries
}

func TestEachQueryOfTheDashboardReturnsData(t *testing.T) {
	m := monitor(t)
	// A quantile is a number only if something was observed between two scrapes.
	Eventually(t, soon, is(sidecarPod(m.Node, nil).Add().Run(), Sidecar))
	flush(t, m.pod.NS)
	Eventually(t, afterSweep, is(m.pod, Ambient))

	isNumber := func(s Sample) bool { return !math.IsNaN(s.Value) }
	for _, query := range dashboardQueries(t, m.Name) {
		Eventually(t, afterScrapes, func() error {
			samples, err := m.prometheus.Query(query)
			Must(t, err)
			return Expect(slices.ContainsFunc(samples, isNumber), "%s returns %v", query, samples)
		})
	}
}
