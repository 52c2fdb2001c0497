package integration

import (
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	clicluster "istio-cni/pkg/cli/cluster"
	. "istio-cni/test/internal/fixture"
)

// says checks a command's status, and its words with each run of spaces made one.
func says(out Output, status int, words ...string) error {
	return errors.Join(Expect(out.Status == status, "status %d, want %d: %+v", out.Status, status, out),
		contains(strings.Join(strings.Fields(out.Stdout+out.Stderr), " "), words...))
}

func TestStatusAndExplain(t *testing.T) {
	n := newNode(t)
	Must(t, says(n.Operator("status"), 2, "no agent answers"))
	_, z, ambient := meshNode(n)
	sidecar := sidecarPod(n, Object{traffic + "excludeOutboundPorts": "5432"}).Add().Run()
	plain := plainPod(n).Add().Run()
	explain := func(pod *Pod, flags string) Output {
		return n.Operator(append([]string{"explain", pod.String()}, strings.Fields(flags)...)...)
	}
	Must(t, errors.Join(
		says(n.Operator("status"), 0, "10-pods.conflist", "nftables, because the kernel took a trial", "1 connected",
			ambient.String()+" ambient captured selected by the namespace label",
			sidecar.String()+" sidecar captured", "exempt:", "5432", plain.String()+" none outside"),
		says(n.Operator("doctor"), 0, "No problems found."),
		says(explain(sidecar, ""), 0, "Mode: sidecar", "Exempt:", "TCP, to port 5432: pass", "redirect to port 15001"),
		says(explain(sidecar, "--to 10.96.0.10:5432"), 0, "its target", `excludeOutboundPorts: "5432"`),
		says(explain(sidecar, "--to 10.96.0.10:80 --uid 1337"), 0, "its target", "the proxy sent it"),
		says(explain(ambient, "--to 10.96.0.10:53 --protocol udp"), 0, "15053", "AMBIENT_DNS_CAPTURE"),
		says(explain(ambient, "--inbound 8080"), 0, "15006"),
		says(explain(plain, "--to example:80"), 2, "not an address and a port"),
		says(n.Operator("explain", "shop/missing"), 2, "has no pod shop/missing"),
	))

	sidecar.Patch("annotations", Object{traffic + "excludeOutboundPorts": "3306"})
	Eventually(t, soon, func() error {
		return says(explain(sidecar, "--to 10.96.0.10:5432"), 0, "its target", "excludeOutboundPorts, as it was when")
	})

	Must(t, z.Stop())
	Eventually(t, soon, func() error {
		return says(n.Operator("status"), 1, "0 connected", ambient.String()+" ambient unserved no ztunnel")
	})
	Must(t, says(n.Operator("doctor"), 1, "ztunnel", "Fix:"))
	var status agentapi.NodeStatus
	Must(t, json.Unmarshal([]byte(n.Operator("status", "-o", "json").Stdout), &status))
	isRight := status.Name == n.Name && len(status.Pods) == 3 && status.Pods[0].State == agentapi.Unserved
	Must(t, Expect(isRight, "the JSON says %+v", status))
	for _, command := range []string{"status", "explain", "doctor", "report", "annotate"} {
		Must(t, says(n.Operator(command, "--help"), 0, "Examples:", "install-cni "+command))
	}
}

func TestReportKeepsItsGapsOverARestart(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent(sidecarOnly)
	flushed := sidecarPod(n, nil).Add().Run()
	calm := sidecarPod(n, nil).Add().Run()
	Must(t, errors.Join(
		says(n.Operator("report"), 0, flushed.String(), "No gap was seen in 2 mesh pods"),
		says(n.Operator("report", "--since", "1w"), 0, "it had joined, and istio-cni had yet to start"),
		says(n.Operator("report", "-o", "csv"), 0, "pod,no,"+n.Name+","+flushed.Namespace+","+flushed.Name),
	))
	read := func() (report clicluster.Report, pods map[string]clicluster.PodRecord) {
		Must(t, json.Unmarshal([]byte(n.Operator("report", "-o", "json").Stdout), &report))
		pods = map[string]clicluster.PodRecord{}
		for _, pod := range report.Pods {
			pods[pod.UID] = pod
		}
		return report, pods
	}
	// hasGaps waits until the flushed pod has so many gaps, and is captured again.
	hasGaps := func(count int) {
		t.Helper()
		Eventually(t, afterSweep, func() error {
			_, pods := read()
			pod := pods[flushed.UID]
			return Expect(len(pod.Gaps) == count && !pod.CapturedSince.IsZero(), "the record is %+v", pod)
		})
	}
	first, _ := read()

	flush(t, flushed.NS)
	hasGaps(1)
	agent.Stop()
	beforeFlush := time.Now()
	flush(t, flushed.NS)
	afterFlush := time.Now()
	n.StartAgent(sidecarOnly)
	hasGaps(2)

	report, pods := read()
	node, gap := report.Nodes[0], pods[flushed.UID].Gaps[1]
	Must(t, errors.Join(
		Expect(node.Since.Equal(first.Nodes[0].Since) && len(node.Absences) == 1, "the node is %+v", node),
		Expect(gap.LastGood.Before(beforeFlush) && gap.Noticed.After(afterFlush), "%+v leaves out the flush", gap),
		Expect(!pods[calm.UID].HasFault(), "the other pod is %+v", pods[calm.UID]),
		says(n.Operator("report"), 1, "no agent watched for", flushed.String()+" missing", "1 of 2 mesh pods"),
	))
}

func TestAHealthyStartIsQuiet(t *testing.T) {
	n := newNode(t)
	agent, _, ambient := meshNode(n, Env{"LOG_AS_JSON": "true"})
	sidecar := sidecarPod(n, nil).Add().Run()
	half := n.NewPod(sidecar.Namespace, Spec{Sidecar: true, Families: []int{6, 4}}).Add()
	Eventually(t, soon, hasEvent(half, "PartlyCaptured", "ISTIO_DUAL_STACK=true"))
	for _, pod := range []*Pod{ambient, sidecar} {
		lines := regexp.MustCompile(`(?m)^.*"`+pod.String()+`".*$`).FindAllString(n.Log(), -1)
		isQuiet := len(lines) == 1 && json.Valid([]byte(lines[0])) && pod.Events() == nil
		Must(t, Expect(isQuiet, "%s has the log lines %q and the events %q", pod, lines, pod.Events()))
	}
	for series, want := range map[string]float64{
		"istio_cni_install_ready":                              1,
		`istio_cni_installs_total{result="SUCCESS"}`:           1,
		"ztunnel_connected":                                    1,
		`istio_cni_plugin_requests_total{response_code="200"}`: 3,
		`nodeagent_reconcile_events_total{type="add"}`:         3,
		"istio_cni_add_duration_seconds_count":                 3,
		`istio_cni_pods{mode="sidecar",state="captured"}`:      2,
		`istio_cni_pods{mode="ambient",state="uncaptured"}`:    0,
	} {
		Must(t, Expect(agent.Metric(series) == want, "%s is %v, want %v", series, agent.Metric(series), want))
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{
		"AMBIENT_ENABLED":             "yes please",
		"AMBIENT_ENABLEMENT_SELECTOR": "- podSelecter: {}",
		"CNI_CONF_NAME":               "../x.conf",
		"FORCE_IPTABLES_BINARY":       "old",
		"HOST_PROBE_SNAT_IP":          "::1",
		"INSPECT_PORT":                "70000",
		"KUBECONFIG_MODE":             "rw",
		"LOG_OUTPUT_LEVEL":            "all:loud",
	} {
		Must(t, says(Command(nil, Env{"NODE_NAME": "node", name: value}, "", Repo("bin/install-cni")), 2, value))
	}
}
