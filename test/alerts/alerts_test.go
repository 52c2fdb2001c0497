// Package alerts tests the chart's alert rules with promtool, on invented series. The integration tests show that
// a real agent gives such series. Run it with make test.
package alerts

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

const (
	ruleFile = "../../deploy/charts/istio-cni/files/alerts.yaml"
	manual   = "../../docs/troubleshooting.md"
	// nodeName is how an annotation names the node.
	nodeName = "{{ or $labels.node $labels.instance }}"
)

type (
	object = map[string]any
	labels = map[string]string
	// series gives each series' values in promtool's notation, one for each minute from 0 to 40.
	// "1x9" is ten ones, "0+60x9" rises by 60 nine times, and "stale" ends the series.
	series = map[string]string
)

type rule struct {
	Alert       string
	Labels      labels
	Annotations labels
}

const (
	progress = "istio_cni_last_progress_timestamp_seconds"
	// kubeNode is the one series that does not come from the agent's target.
	kubeNode   = "kube_node_info"
	uncaptured = `istio_cni_pods{mode="sidecar",state="uncaptured"}`
	unserved   = `istio_cni_pods{mode="ambient",state="unserved"}`
	flushes    = `istio_cni_repairs_total{cause="missing"}`
	hostFixes  = `istio_cni_repairs_total{cause="host"}`
)

var healthy = series{
	kubeNode:                     "1x40",
	"up":                         "1x40",
	"istio_cni_info":             "1x40",
	"process_start_time_seconds": "7x40",
	progress:                     "0+60x40",
	"istio_cni_install_ready":    "1x40",
	"ztunnel_connected":          "1x40",
	"istio_cni_probe_rule_ok":    "1x40",
	"istio_cni_nri_connected":    "1x40",
	"istio_cni_api_connected":    "1x40",
	"istio_cni_contested_pods":   "0x40",
	uncaptured:                   "0x40",
	unserved:                     "0x40",
	flushes:                      "0x40",
	hostFixes:                    "0x40",
}

// The values of a gauge that goes wrong for the last ten minutes, or only for the last sample.
const (
	falls, justFell = "1x30 0x9", "1x39 0"
	rises, justRose = "0x30 1x9", "0x39 1"
)

// gone ends each of the agent's series at minute 31, but for those that kept gives.
func gone(kept series) series {
	all := series{}
	for name := range healthy {
		all[name] = strings.Replace(healthy[name], "x40", "x30 stale", 1)
	}
	maps.Copy(all, kept)
	return all
}

// An incident happens on node1, while node2 stays healthy. At minute 40 its alert fires, if it has one, and no other.
type incident struct {
	series series
	alert  string
	// labels are the alert's own, where they are not just those of the agent's target.
	labels labels
}

func target(node string, more labels) labels {
	all := labels{"job": "istio-system/istio-cni", "instance": node + ":15014", "node": node}
	maps.Copy(all, more)
	return all
}

func fires(alert, name, values string) incident { return incident{series{name: values}, alert, nil} }
func quiet(name, values string) incident        { return incident{series: series{name: values}} }

var incidents = map[string]incident{
	"all is well": {},

	"a pod is uncaptured": {series{uncaptured: rises}, "IstioCNIPodUncaptured",
		target("node1", labels{"mode": "sidecar", "state": "uncaptured"})},
	"a mesh pod's sandbox is lost": {series{`istio_cni_pods{mode="ambient",state="unknown"}`: rises},
		"IstioCNIPodUncaptured", target("node1", labels{"mode": "ambient", "state": "unknown"})},
	"a pod is being repaired":     quiet(uncaptured, justRose),
	"a plain pod's state is lost": quiet(`istio_cni_pods{mode="none",state="unknown"}`, rises),
	"a pod bypasses its proxy":    quiet(`istio_cni_pods{mode="sidecar",state="bypassed"}`, rises),

	"ztunnel does not serve a pod": {series{unserved: rises}, "IstioCNIPodUnserved",
		target("node1", labels{"mode": "ambient", "state": "unserved"})},
	"a pod waits a moment for ztunnel": quiet(unserved, justRose),
	"ztunnel is away":                  fires("IstioCNINoZtunnel", "ztunnel_connected", falls),
	"ztunnel restarts":                 quiet("ztunnel_connected", justFell),
	"ztunnel is rolled out":            quiet("ztunnel_connected", "1x30 2x9"),

	"a pod is flushed without a pause":  fires("IstioCNIRulesKeepVanishing", "istio_cni_contested_pods", rises),
	"a pod is flushed every 5 minutes":  fires("IstioCNIRulesKeepVanishing", flushes, "0x20 1x4 2x4 3x4 4x4"),
	"fifty pods are flushed once":       quiet(flushes, "0x30 20 50x8"),
	"pods were flushed a long time ago": quiet(flushes, "0+1x8 8x31"),
	"pods are taken over from Istio":    quiet(`istio_cni_repairs_total{cause="takeover"}`, "0+1x40"),

	"the agent is not ready": fires("IstioCNINotInstalled", "istio_cni_install_ready", falls),
	"the agent is starting":  quiet("istio_cni_install_ready", "1x37 0x2"),

	"the agent does not answer": {gone(series{"up": falls, kubeNode: "1x40"}), "IstioCNIAgentDown", nil},
	"the agent never answered": {gone(series{"up": "0x40", "istio_cni_info": "stale", kubeNode: "1x40"}),
		"IstioCNIAgentDown", nil},
	"the agent's pod is gone": {gone(series{kubeNode: "1x40"}), "IstioCNIAgentDown", labels{"node": "node1"}},
	"the node is gone":        {series: gone(nil)},
	"one scrape fails":        quiet("up", justFell),
	"another job is down":     quiet(`up{job="kubelet"}`, falls),

	"the agent is frozen":          fires("IstioCNIAgentFrozen", progress, "0+60x35 2100x4"),
	"the node's clock is far off":  quiet(progress, "-9000+60x40"),
	"the agent restarts and again": fires("IstioCNIAgentRestarting", "process_start_time_seconds", "7x25 8x4 9x4 10x4"),
	"the agent restarts once":      quiet("process_start_time_seconds", "7x30 8x9"),

	"the probe rule cannot be written":  fires("IstioCNIProbeRuleMissing", "istio_cni_probe_rule_ok", falls),
	"one write of the probe rule fails": quiet("istio_cni_probe_rule_ok", justFell),
	"the probe rule is dropped": {series{hostFixes: rises}, "IstioCNIProbeRuleDropped",
		target("node1", labels{"cause": "host"})},
	"the probe rule was dropped long ago": quiet(hostFixes, "0x5 1x34"),

	"the gate is disconnected": fires("IstioCNIGateDisconnected", "istio_cni_nri_connected", falls),
	"the runtime restarts":     quiet("istio_cni_nri_connected", justFell),
	"the gate is off":          quiet("istio_cni_nri_connected", "stale"),

	"the API server is away":  fires("IstioCNINoAPIServer", "istio_cni_api_connected", falls),
	"the API server restarts": quiet("istio_cni_api_connected", "1x37 0x2"),
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readRules(t *testing.T) []rule {
	data, err := os.ReadFile(ruleFile)
	must(t, err)
	var file struct{ Groups []struct{ Rules []rule } }
	must(t, yaml.Unmarshal(data, &file))
	return file.Groups[0].Rules
}

// inputs returns a node's series, with the labels that a scrape adds.
func inputs(node string, changed series) (list []object) {
	all := maps.Clone(healthy)
	maps.Copy(all, changed)
	for written, values := range all {
		name, own, _ := strings.Cut(strings.TrimSuffix(written, "}"), "{")
		added := target(node, nil)
		if name == kubeNode {
			added["job"], added["instance"] = "kube-state-metrics", "elsewhere:8080"
		}
		var pairs string
		for key, value := range added {
			if !strings.Contains(own, key+"=") {
				pairs += fmt.Sprintf("%s=%q,", key, value)
			}
		}
		list = append(list, object{"series": name + "{" + pairs + own + "}", "values": values})
	}
	return list
}

// expected returns the alerts that the rule must give in the incident.
func (i incident) expected(r rule) []object {
	if r.Alert != i.alert {
		return nil
	}
	all := maps.Clone(i.labels)
	if all == nil {
		all = target("node1", nil)
	}
	maps.Copy(all, r.Labels)
	annotations := maps.Clone(r.Annotations)
	annotations["summary"] = strings.ReplaceAll(annotations["summary"], nodeName, "node1")
	return []object{{"exp_labels": all, "exp_annotations": annotations}}
}

func TestEachIncidentFiresItsAlertAndNoOther(t *testing.T) {
	rules := readRules(t)
	var tests []object
	for name, i := range incidents {
		var checks []object
		for _, r := range rules {
			checks = append(checks, object{"eval_time": "40m", "alertname": r.Alert, "exp_alerts": i.expected(r)})
		}
		tests = append(tests, object{"name": name, "interval": "1m", "alert_rule_test": checks,
			"input_series": append(inputs("node1", i.series), inputs("node2", nil)...)})
	}
	rulePath, err := filepath.Abs(ruleFile)
	must(t, err)
	data, err := yaml.Marshal(object{"rule_files": []string{rulePath}, "evaluation_interval": "1m", "tests": tests})
	must(t, err)
	file := filepath.Join(t.TempDir(), "incidents.yaml")
	must(t, os.WriteFile(file, data, 0o644))
	printed, err := exec.CommandContext(t.Context(), "promtool", "test", "rules", file).CombinedOutput()
	if err != nil {
		t.Errorf("promtool, which tools/setup monitoring installs: %v\n%s", err, printed)
	}
}

func TestEachAlertHasAnIncident(t *testing.T) {
	var defined, tested []string
	for _, r := range readRules(t) {
		defined = append(defined, r.Alert)
	}
	for _, i := range incidents {
		if i.alert != "" && !slices.Contains(tested, i.alert) {
			tested = append(tested, i.alert)
		}
	}
	slices.Sort(defined)
	slices.Sort(tested)
	if !slices.Equal(defined, tested) {
		t.Errorf("the rules define %q, and the incidents fire %q", defined, tested)
	}
}

func TestEachAlertNamesTheNodeAndLinksToItsSection(t *testing.T) {
	text, err := os.ReadFile(manual)
	must(t, err)
	for _, r := range readRules(t) {
		if !strings.Contains(r.Annotations["summary"], nodeName) {
			t.Errorf("the summary of %s does not name the node", r.Alert)
		}
		link := "docs/troubleshooting.md#" + strings.ToLower(r.Alert)
		if r.Annotations["runbook_url"] != link {
			t.Errorf("%s links to %q, want %q", r.Alert, r.Annotations["runbook_url"], link)
		}
		if !strings.Contains(string(text), "\n### "+r.Alert+"\n") {
			t.Errorf("%s has no section for %s", manual, r.Alert)
		}
	}
}
