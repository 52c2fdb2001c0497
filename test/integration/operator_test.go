package integration

import (
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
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
	sidecar, plain := sidecarPod(n, Object{traffic + "excludeOutboundPorts": "5432"}).Add().Run(), plainPod(n).Add().Run()
	Must(t, errors.Join(
		says(n.Operator("status"), 0, "10-pods.conflist", "nftables, because the kernel took a trial", "1 connected",
			ambient.String()+" ambient captured selected by the namespace label", sidecar.String()+" sidecar captured", plain.String()+" none outside"),
		says(n.Operator("explain", sidecar.String()), 0, "Mode: sidecar", "TCP, to port 5432: pass", "redirect to port 15001"),
		says(n.Operator("explain", sidecar.String(), "--to", "10.96.0.10:5432"), 0, "its target", `excludeOutboundPorts: "5432"`),
		says(n.Operator("explain", sidecar.String(), "--to", "10.96.0.10:80", "--uid", "1337"), 0, "its target", "the proxy sent it"),
		says(n.Operator("explain", ambient.String(), "--to", "10.96.0.10:53", "--protocol", "udp"), 0, "15053", "AMBIENT_DNS_CAPTURE"),
		says(n.Operator("explain", ambient.String(), "--inbound", "8080"), 0, "15006"),
		says(n.Operator("explain", "shop/missing"), 2, "has no pod shop/missing"),
		says(n.Operator("explain", plain.String(), "--to", "example:80"), 2, "not an address and a port")))

	sidecar.Patch("annotations", Object{traffic + "excludeOutboundPorts": "3306"})
	Eventually(t, soon, func() error {
		return says(n.Operator("explain", sidecar.String(), "--to", "10.96.0.10:5432"), 0, "its target", "excludeOutboundPorts, as it was when")
	})

	Must(t, z.Stop())
	Eventually(t, soon, func() error {
		return says(n.Operator("status"), 1, "0 connected", ambient.String()+" ambient unserved no ztunnel")
	})
	var status agentapi.NodeStatus
	Must(t, json.Unmarshal([]byte(n.Operator("status", "-o", "json").Stdout), &status))
	Must(t, Expect(status.Name == n.Name && len(status.Pods) == 3 && status.Pods[0].State == agentapi.Unserved, "the JSON says %+v", status))
	for _, command := range []string{"status", "explain", "doctor", "annotate"} {
		Must(t, says(n.Operator(command, "--help"), 0, "Examples:", "install-cni "+command))
	}
}

func TestAHealthyStartIsQuiet(t *testing.T) {
	n := newNode(t)
	agent, _, ambient := meshNode(n, Env{"LOG_AS_JSON": "true"})
	sidecar := sidecarPod(n, nil).Add().Run()
	half := n.NewPod(sidecar.Namespace, Spec{Sidecar: true, Families: dualStack}).Add()
	Eventually(t, soon, hasEvent(half, "PartlyCaptured", "ISTIO_DUAL_STACK=true"))
	for _, pod := range []*Pod{ambient, sidecar} {
		lines := regexp.MustCompile(`(?m)^.*"`+pod.String()+`".*$`).FindAllString(n.Log(), -1)
		Must(t, Expect(len(lines) == 1 && json.Valid([]byte(lines[0])) && pod.Events() == nil, "%s has the log lines %q and the events %q", pod, lines, pod.Events()))
	}
	for series, want := range map[string]float64{"istio_cni_install_ready": 1, `istio_cni_installs_total{result="SUCCESS"}`: 1, "ztunnel_connected": 1,
		`istio_cni_plugin_requests_total{response_code="200"}`: 3, `nodeagent_reconcile_events_total{type="add"}`: 3,
		"istio_cni_add_duration_seconds_count": 3, `istio_cni_pods{mode="sidecar",state="captured"}`: 2, `istio_cni_pods{mode="ambient",state="uncaptured"}`: 0} {
		Must(t, Expect(agent.Metric(series) == want, "%s is %v, want %v", series, agent.Metric(series), want))
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for name, value := range map[string]string{"AMBIENT_ENABLED": "yes please", "HOST_PROBE_SNAT_IP": "::1", "KUBECONFIG_MODE": "rw",
		"AMBIENT_ENABLEMENT_SELECTOR": "- podSelecter: {}", "FORCE_IPTABLES_BINARY": "old", "CNI_CONF_NAME": "../x.conf", "LOG_OUTPUT_LEVEL": "all:loud"} {
		Must(t, says(Command(nil, Env{"NODE_NAME": "node", name: value}, "", Repo("bin/install-cni")), 2, value))
	}
}
