package fleet

import (
	"fmt"
	"testing"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

func TestAHeldPodShowsAndItsNodeIsHealthy(t *testing.T) {
	w, _, b := healthyWorld(t)
	w.Add("pods", `{metadata: {name: typo, namespace: shop, uid: typo}, spec: {nodeName: b}, status: {phase: Pending}}`)
	held := captured("typo")
	held.State, held.Problem = agentapi.Waiting, "80;443 is no port"
	b.pods = append(b.pods, held)
	w.serve("b", b)
	w.expect("status", 0, "b healthy", "shop/typo b ambient waiting 80;443 is no port", "Held back: 1.")
	w.expect("report", 0, "shop/typo b ambient waiting")
	w.expect("explain typo", 1, "State: waiting Problem: 80;443 is no port")
}

func TestABypassedPodFailsAndItsNodeIsHealthy(t *testing.T) {
	w, _, b := healthyWorld(t)
	w.Add("pods", `{metadata: {name: uid, namespace: shop, uid: uid}, status: {phase: Running}, spec: {nodeName: b,
		containers: [{name: istio-proxy}, {name: helper}, {name: app, securityContext: {runAsUser: 1337}}]}}`)
	pod := captured("uid")
	pod.Mode, pod.State, pod.Problem = mesh.Sidecar, agentapi.Bypassed, "it runs as the proxy's uid"
	pod.Capture = rules.Capture{Sidecar: &rules.Sidecar{UID: 1337, GID: 1337}}
	pod.Capture.Sidecar.OutboundRanges = append(pod.Capture.Sidecar.OutboundRanges, rules.IPv4.Everything())
	b.pods = append(b.pods, pod)
	w.serve("b", b)
	w.expect("status", 1, "b healthy", "shop/uid b sidecar bypassed", "Captured: 2 of 3", "Passing their proxy by: 1.")
	w.expect("doctor", 1, "shop/uid is bypassed", "found 1 problem.")
	w.expect("report", 1, "shop/uid b sidecar bypassed")
	w.expect("explain uid --to 192.0.2.1:80", 1, "State: bypassed", "Lands on: its target, directly")
	w.expect("explain uid --to 192.0.2.1:80 --uid 5", 1, "Lands on: 15001")
}

func TestDoctorNamesZtunnelsPod(t *testing.T) {
	w := newWorld(t)
	for i := range 3 {
		node := fmt.Sprint("n", i)
		finding := agentapi.Finding{Check: "ztunnel", Problem: "No ztunnel is connected.", Fix: "Start one."}
		w.addNode(node, agent{node: node, findings: []agentapi.Finding{finding}})
	}
	for i := range 2 {
		w.Add("pods", fmt.Sprintf(`{metadata: {name: ztunnel-%d, namespace: istio-system, labels: {app: ztunnel}},
			spec: {nodeName: n%[1]d}, status: {phase: Running,
			conditions: [{type: Ready, status: "False", lastTransitionTime: "2026-01-02T12:00:0%[1]dZ"}],
			containerStatuses: [{state: {waiting: {reason: CrashLoopBackOff}}}]}}`, i))
	}
	w.expect("doctor", 1, "istio-system/ztunnel-0 is CrashLoopBackOff, and has been not ready since 2026-01-02T12:00:00Z",
		"Nodes: n0, n1", "no pod with the label app=ztunnel. Node: n2", "found 2 problems")
}

func TestALabelThatTheAgentsSettingsIgnoreKeepsPodsOut(t *testing.T) {
	for _, settings := range []string{
		`{AMBIENT_ENABLED: "false"}`,
		`{AMBIENT_ENABLED: "true", AMBIENT_ENABLEMENT_SELECTOR: "[{podSelector: {matchLabels: {mesh: 'on'}}}]"}`,
	} {
		w := newWorld(t)
		w.Delete("configmaps", "istio-cni-config")
		w.Add("configmaps", `{metadata: {name: istio-cni-config, namespace: istio-system}, data: `+settings+`}`)
		cart := w.addPod("cart", "a", "10.0.0.1")
		cart.Mode, cart.State, cart.Capture = mesh.None, agentapi.Outside, rules.Capture{}
		w.addNode("a", agent{node: "a", pods: []agentapi.Explanation{cart}})
		for _, command := range []string{"status", "doctor", "explain shop/cart"} {
			w.expect(command, 1, "The namespace shop has the label istio.io/dataplane-mode=ambient")
		}
	}
}
