package fleet

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/fleet/fleettest"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// A world is a simulated cluster with the agent installed, and the ambient namespace shop.
type world struct {
	*fleettest.Cluster
	t testing.TB
}

func newWorld(t testing.TB) world {
	w := world{fleettest.Start(t), t}
	w.Add("namespaces", `{metadata: {name: istio-system}}`)
	w.Add("namespaces", `{metadata: {name: shop, labels: {istio.io/dataplane-mode: ambient}}}`)
	w.Add("daemonsets", `{metadata: {name: istio-cni-node, namespace: istio-system}, spec: {template: {spec: {containers:
		[{name: install-cni, image: "old/install-cni:1", envFrom: [{configMapRef: {name: istio-cni-config}}]}]}}}}`)
	w.Add("configmaps", `{metadata: {name: istio-cni-config, namespace: istio-system},
		data: {AMBIENT_ENABLED: "true", HOUSE_RULE: hunter2}}`)
	return w
}

// addNode adds a node with an agent's pod, in which nothing listens if the handler is nil.
func (w world) addNode(name string, handler http.Handler) {
	w.Add("nodes", fmt.Sprintf(`{metadata: {name: %s}}`, name))
	w.addAgentPod(name, "Running", "{}")
	w.serve(name, handler)
}

func (w world) addAgentPod(node, phase, annotations string) {
	w.Add("pods", fmt.Sprintf(`{metadata: {name: agent-%s, namespace: istio-system, labels: {k8s-app: istio-cni-node},
		annotations: %s}, spec: {nodeName: %[1]s}, status: {phase: %[3]s}}`, node, annotations, phase))
}

func (w world) serve(node string, handler http.Handler) {
	w.Listen("agent-"+node, agentapi.DefaultInspectPort, handler)
}

// addPod puts a running pod into shop, and returns what a healthy agent says of it.
func (w world) addPod(name, node, ip string) agentapi.Explanation {
	w.Add("pods", fmt.Sprintf(`{metadata: {name: %s, namespace: shop, uid: %[1]s}, spec: {nodeName: %s},
		status: {phase: Running, podIPs: [{ip: %s}]}}`, name, node, ip))
	return captured(name, netip.MustParseAddr(ip))
}

func captured(name string, addrs ...netip.Addr) agentapi.Explanation {
	return agentapi.Explanation{
		PodStatus: agentapi.PodStatus{
			Namespace: "shop", Name: name, Mode: mesh.Ambient, State: agentapi.Captured,
			Reason: "selected by the namespace label istio.io/dataplane-mode=ambient",
		},
		Capture:   rules.Capture{Ambient: &rules.Ambient{Probe: rules.DefaultProbeSource()}},
		Addresses: addrs,
	}
}

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

// An agent answers on the read-only port.
type agent struct {
	node     string
	pods     []agentapi.Explanation
	findings []agentapi.Finding
	files    map[string]string
	guards   []agentapi.Guard
	// before runs ahead of each answer.
	before func()
}

func (a agent) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if a.before != nil {
		a.before()
	}
	node := &agentapi.NodeStatus{Name: a.node, Version: "0.2.0", Backend: "nftables", Ambient: true, Ztunnels: 1}
	node.Guards = a.guards
	var reply agentapi.Reply
	switch agentapi.Op(strings.TrimPrefix(r.URL.Path, agentapi.InspectPath)) {
	case agentapi.Status:
		reply.Node = node
		for _, pod := range a.pods {
			node.Pods = append(node.Pods, pod.PodStatus)
		}
	case agentapi.Explain:
		at := slices.IndexFunc(a.pods, func(pod agentapi.Explanation) bool { return pod.Name == r.FormValue("name") })
		if at < 0 {
			reply.Error = "this node has no such pod"
		} else {
			reply.Pod, reply.Node = &a.pods[at], node
		}
	case agentapi.Doctor:
		reply.Findings = a.findings
	case agentapi.Report:
		reply.History = &agentapi.History{Node: a.node, Since: noon}
		for _, pod := range a.pods {
			record := agentapi.PodHistory{PodStatus: pod.PodStatus, CapturedSince: noon}
			record.UID = pod.Name
			reply.History.Pods = append(reply.History.Pods, record)
		}
	case agentapi.Bundle:
		reply.Files = a.files
	}
	_ = json.NewEncoder(w).Encode(reply)
}

// silent takes the question, and never answers.
var silent = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })

func saying(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, text) })
}

func (w world) run(ctx context.Context, args ...string) (text string, status int) {
	var out strings.Builder
	root := rootCommand()
	root.SetContext(ctx)
	root.SetArgs(append(args, "--kubeconfig", w.Kubeconfig))
	root.SetOut(&out)
	root.SetErr(&out)
	status = cli.Execute(root)
	return out.String(), status
}

// expect runs a command line, and checks its status and its phrases, with each run of white space
// made one space. A phrase that starts with ! must be absent.
func (w world) expect(line string, want int, phrases ...string) string {
	w.t.Helper()
	text, status := w.run(w.t.Context(), strings.Fields(line)...)
	if status != want {
		w.t.Errorf("%s exits with %d, not %d:\n%s", line, status, want, text)
	}
	words := strings.Join(strings.Fields(text), " ")
	for _, phrase := range phrases {
		bare, absent := strings.CutPrefix(phrase, "!")
		if strings.Contains(words, bare) == absent {
			w.t.Errorf("%s: want %q in:\n%s", line, phrase, text)
		}
	}
	return text
}

// healthyWorld has the pod cart on the node a, and db on b.
func healthyWorld(t testing.TB) (w world, a, b agent) {
	w = newWorld(t)
	files := map[string]string{agentapi.LogFile: "started\n"}
	a = agent{node: "a", files: files, pods: []agentapi.Explanation{w.addPod("cart", "a", "10.0.0.1")}}
	b = agent{node: "b", files: files, pods: []agentapi.Explanation{w.addPod("db", "b", "10.0.0.2")}}
	w.addNode("a", a)
	w.addNode("b", b)
	return w, a, b
}
