package fleet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
)

func TestStatusShowsGuardsAsFacts(t *testing.T) {
	w, a, b := healthyWorld(t)
	const needs = "it takes Linux 6.9"
	a.guards = []agentapi.Guard{{Name: agentapi.GuardNRI, On: true}, {Name: agentapi.GuardProtect, Detail: needs}}
	b.guards = a.guards[1:]
	w.serve("a", a)
	w.serve("b", b)
	text := w.expect("status", 0, "a healthy 0.2.0 nftables 1/1 nri", "b healthy 0.2.0 nftables 1/1 -",
		"No protect guard on a, b: "+needs, "No taint guard on a, b: it takes our chart")
	if strings.Count(text, needs) != 1 {
		t.Errorf("a text is repeated:\n%s", text)
	}
	w.expect("status -o json", 0, `"name": "protect", "on": false, "detail": "`+needs)

	for image, want := range map[string]string{"ours": "1/1 taint,nri", "another": "1/1 nri"} {
		w.Delete("daemonsets", "istio-cni-node")
		w.Add("daemonsets", fmt.Sprintf(`{metadata: {name: istio-cni-node, namespace: istio-system, annotations: {%s: ours}},
			spec: {template: {spec: {containers: [{image: %s, envFrom: [{configMapRef: {name: istio-cni-config}}]}]}}}}`,
			settings.TaintImageAnnotation, image))
		w.expect("status", 0, want)
	}
}

func TestDoctorNamesANodeThatStaysTainted(t *testing.T) {
	w, _, _ := healthyWorld(t)
	join := func(name, key, value string, age time.Duration) {
		w.Add("nodes", fmt.Sprintf(`{metadata: {name: %s, creationTimestamp: %q},
			spec: {taints: [{key: other, effect: NoSchedule}, {key: %s, value: %q, effect: NoSchedule}]}}`,
			name, time.Now().Add(-age).Format(time.RFC3339), key, value))
	}
	join("fresh", settings.KarpenterTaint, "", time.Minute)
	w.expect("doctor", 0, "No problems found")

	join("stuck", settings.AutoscalerTaint, "", time.Hour)
	join("custom", "example.com/mesh", settings.TaintValue, time.Hour)
	w.expect("doctor", 1, "kubectl taint node stuck "+settings.AutoscalerTaint+"-",
		"kubectl taint node custom example.com/mesh-", "!fresh", "!other-")
	w.expect("doctor shop/cart", 0, "No problems found")

	w.Delete("daemonsets", "istio-cni-node")
	w.expect("doctor", 1, "No agent is left", "kubectl taint node fresh "+settings.KarpenterTaint+"-")
}

func TestANodeThatCannotRunAnAgentIsAtFaultOnlyWithAMeshPod(t *testing.T) {
	for _, label := range []string{
		"kubernetes.io/os: windows", "eks.amazonaws.com/compute-type: fargate", "type: virtual-kubelet",
	} {
		w, _, _ := healthyWorld(t)
		w.Add("nodes", `{metadata: {name: odd, labels: {`+label+`}}}`)
		w.Add("pods", `{metadata: {name: dns, namespace: istio-system}, spec: {nodeName: odd}, status: {phase: Running}}`)
		w.expect("status --wait --timeout 1m", 0, "on 2 nodes")
		w.expect("status istio-system/dns", 0, "istio-system/dns odd none outside")
		w.expect("doctor", 0, "No problems found")
		w.expect("version", 0, "!odd")
		w.expect("bundle --file "+t.TempDir()+"/bundle.tar.gz", 0)
		w.expect("report", 0, "odd", "it cannot run an agent")

		w.addPod("stray", "odd", "10.0.0.3")
		for _, command := range []string{"status", "doctor", "report"} {
			w.expect(command, 1, "odd")
		}
	}

	w, _, _ := healthyWorld(t)
	w.Add("nodes", `{metadata: {name: plain, labels: {kubernetes.io/os: linux}}}`)
	w.expect("status", 1, "plain unknown")
}
