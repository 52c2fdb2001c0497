package fleet

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
)

func TestAHealthyCluster(t *testing.T) {
	w, _, b := healthyWorld(t)
	b.pods[0].Exemptions = []string{"all inbound traffic"}
	w.expect("status", 0, "a healthy 0.2.0 nftables 1/1", "Captured: 2 of 2 mesh pods, on 2 nodes.",
		"With exempt traffic, which --all shows: 1.", "!shop/cart")
	w.expect("status --all", 0, "shop/cart a ambient captured", "exempt: all inbound traffic", "agent-a a none outside")
	w.expect("status --all --node b -n shop", 0, "shop/db", "!shop/cart", "!agent-b")
	w.expect("doctor", 0, "No problems found on 2 nodes.")
	w.expect("report", 0, "shop/db b ambient captured 2026-01-02T12:00:00Z 0 exempt: all inbound", "No gap was seen")
	w.expect("precheck --image new/cni:2", 0, "Switched: partly: our agent already runs on a, b", "RollingUpdate")

	var status cluster.Status
	err := json.Unmarshal([]byte(w.expect("status -o json", 0)), &status)
	if err != nil || !status.Healthy || len(status.Nodes) != 2 || len(status.Pods) != 4 {
		t.Errorf("the JSON gives %+v, %v", status, err)
	}
	for _, line := range []string{"doctor", "report", "precheck", "explain cart", "explain cart --to shop/db:80"} {
		if text := w.expect(line+" -o json", 0); !json.Valid([]byte(text)) {
			t.Errorf("%s prints no JSON: %s", line, text)
		}
	}
}

func TestANodeThatGivesNoAnswerIsUnknown(t *testing.T) {
	listening := func(handler http.Handler) func(world) { return func(w world) { w.serve("b", handler) } }
	withPod := func(phase, port string) func(world) {
		return func(w world) {
			w.Delete("pods", "agent-b")
			w.addAgentPod("b", phase, fmt.Sprintf("{%s: %q}", agentapi.InspectPortAnnotation, port))
		}
	}
	for reason, spoil := range map[string]func(world){
		"the node has no agent":         func(w world) { w.Delete("pods", "agent-b") },
		"pod is Pending":                withPod("Pending", "15016"),
		"port is turned off":            withPod("Running", "0"),
		"is not a port":                 withPod("Running", "70000"),
		"does not listen on port 15099": withPod("Running", "15099"),
		"so it is too old":              listening(nil),
		"too old to answer":             listening(http.NotFoundHandler()),
		"did not answer in 1s":          listening(silent),
		"an empty answer":               listening(saying("{}")),
		"cannot be read":                listening(saying("<html>")),
		"the agent says: busy":          listening(saying(`{"error": "busy"}`)),
		"longer than 32 MiB":            listening(saying(strings.Repeat(" ", maxAnswer))),
		"status 307":                    listening(http.RedirectHandler("/elsewhere", http.StatusTemporaryRedirect)),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			w, _, _ := healthyWorld(t)
			spoil(w)
			flags := " --node b"
			if strings.HasSuffix(reason, "1s") {
				flags += " --agent-timeout 1s"
			}
			w.expect("status"+flags, 1, "b unknown - - ?/1", "shop/db b ambient unknown", reason, "!healthy")
			w.expect("doctor"+flags, 1, "The node b is unknown", reason)
			w.expect("report"+flags, 1, "shop/db b ambient unknown", reason, "history of 1 node does not cover")
			w.expect("explain db --inbound 80"+strings.TrimPrefix(flags, " --node b"), 1,
				"State: unknown", reason, "Would land on: 15006")
		})
	}
}

func TestAPodThatItsAgentOverlooks(t *testing.T) {
	w, _, b := healthyWorld(t)
	b.pods = nil
	w.serve("b", b)
	for _, command := range []string{"status", "doctor", "report"} {
		w.expect(command, 1, "shop/db", "the agent does not list it")
	}
}

func TestAPodThatGoesMeanwhileIsNoAlarm(t *testing.T) {
	for _, command := range []string{"status", "doctor", "report"} {
		w, _, b := healthyWorld(t)
		b.pods, b.before = nil, func() { w.Delete("pods", "db") }
		w.serve("b", b)
		w.expect(command, 0, "!shop/db")
	}
}

func TestAPodThatComesMeanwhileIsNoAlarm(t *testing.T) {
	for _, command := range []string{"status", "doctor", "report"} {
		w, _, b := healthyWorld(t)
		w.serve("b", agent{node: "b", before: func() { w.serve("b", b) }})
		w.expect(command, 0, "!unknown")
	}
}

func TestDoctorFoldsFindingsAndChecksIntent(t *testing.T) {
	w := newWorld(t)
	for i := range 7 {
		node := fmt.Sprint("n", i)
		finding := agentapi.Finding{Check: "ztunnel", Problem: "No ztunnel on " + node + ".", Fix: "Start one."}
		w.addNode(node, agent{node: node, findings: []agentapi.Finding{finding}})
	}
	w.Add("namespaces", `{metadata: {name: typo, labels: {istio.io/dataplane-mode: Ambient}}}`)
	w.expect("doctor", 1, "No ztunnel on n0.", "!No ztunnel on n1", "Nodes: n0, n1, n2, n3, n4 and 2 more",
		"misspelt-label The namespace typo", "found 2 problems")
	w.expect("doctor -n shop --node n3", 1, "Node: n3", "!typo")
}

func TestWhatStopsACommandIsNamed(t *testing.T) {
	w, _, _ := healthyWorld(t)
	for line, reason := range map[string]string{
		"status --node c":            `no node "c"`,
		"status --node a,x=y":        `no node "a,x=y"`,
		"doctor -n shp":              `no namespace "shp"`,
		"status --agent-timeout 0":   "more than 0",
		"status -o toml":             "not one of table, json, name, wide",
		"status --context other":     `context "other" does not exist`,
		"precheck -n shop":           "--istio-namespace",
		"bundle -n shop":             "takes no -n",
		"explain":                    "NAMESPACE/POD or -f",
		"explain shop/":              "is not NAMESPACE/POD",
		"explain shop/gone":          "has no pod shop/gone",
		"explain shop/..":            "invalid resource name",
		"explain cart --to db":       "is not SERVICE.NAMESPACE:PORT",
		"explain cart --to db.no:80": "has no Service db",
		"stats":                      "Did you mean this?; status",
	} {
		w.expect(line, 2, reason)
	}
	for _, resource := range []string{"pods", "nodes", "portforward"} {
		w.Forbid(resource)
		w.expect("status", 2, resource+" is forbidden", "istio-cni-viewer")
	}
	w.Forbid("daemonsets")
	w.expect("doctor", 2, "daemonsets is forbidden", "istio-cni-viewer")
	w.expect("status", 1, "no agent was asked", "istio-cni-viewer")
	w.Forbid("configmaps")
	w.expect("status", 0, "warning: could not read the ConfigMap istio-cni-config")
	w.expect("precheck", 1, "STANDS AGAINST SWITCHING", "could not be read")
}

func TestPrecheckBesideIstiosAgents(t *testing.T) {
	w := newWorld(t)
	w.addNode("a", nil)
	check := func() {
		w.expect("precheck --image new/cni:2", 0, "Image: old/install-cni:1", "Switched: no", "Back end: nftables",
			"HOUSE_RULE is not a setting", "!Fix: Nothing", "Nothing stands against", "To start a trial", "OnDelete",
			"kubectl set image -n istio-system daemonset/istio-cni-node install-cni=new/cni:2")
	}
	check()
	w.expect("precheck --image old/install-cni:2", 1, "Istio's own repository", "!Nothing stands against")
	w.Forbid("portforward")
	check()
}

func TestEachKindOfPortForwardServesAlone(t *testing.T) {
	for _, refused := range []string{"spdy", "channels", "websocket"} {
		w, _, _ := healthyWorld(t)
		w.Forbid(refused)
		w.serve("b", nil)
		w.expect("status", 1, "a healthy", "does not listen on port 15016")
	}
}

func TestOneOfSeveralInstallsMustBeChosen(t *testing.T) {
	w, _, _ := healthyWorld(t)
	w.Add("daemonsets", `{metadata: {name: istio-cni-node, namespace: shop}}`)
	w.expect("status", 2, "istio-system, shop each have", "--istio-namespace")
	w.expect("status --istio-namespace istio-system", 0)
	w.expect("status --istio-namespace shop", 1, "the node has no agent")
}

func TestListsAreReadToTheirLastPage(t *testing.T) {
	w, a, _ := healthyWorld(t)
	for i := range 1200 {
		a.pods = append(a.pods, w.addPod(fmt.Sprint("p", i), "a", "10.0.1.1"))
	}
	w.addPod("last", "a", "10.0.1.2")
	w.serve("a", a)
	w.expect("status", 1, "shop/last a ambient unknown", "Captured: 1202 of 1203")
}

func TestSoManyAgentsAreAskedAtATime(t *testing.T) {
	w := newWorld(t)
	var asking atomic.Int32
	full := make(chan struct{})
	release := sync.OnceFunc(func() { close(full) })
	// None answers until that many have been asked.
	wait := func() {
		defer asking.Add(-1)
		switch count := asking.Add(1); {
		case count == statusAtOnce:
			release()
		case count > statusAtOnce:
			t.Errorf("%d agents are asked at once", count)
		}
		select {
		case <-full:
		case <-t.Context().Done():
		}
	}
	for i := range statusAtOnce + 10 {
		w.addNode(fmt.Sprint("n", i), agent{node: fmt.Sprint("n", i), before: wait})
	}
	w.expect("status --agent-timeout 30s", 0, fmt.Sprintf("on %d nodes", statusAtOnce+10))
}

func TestAnInterruptIsNoVerdict(t *testing.T) {
	w, _, b := healthyWorld(t)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	b.before = interrupt
	w.serve("b", b)
	if text, status := w.run(ctx, "status"); status != 2 || strings.Contains(text, "unknown") {
		t.Errorf("it exits with %d:\n%s", status, text)
	}
}

func TestProgressLeavesItsLineEmpty(t *testing.T) {
	var out strings.Builder
	bar := &progress{out: &out, total: 2}
	bar.advance()
	bar.erase()
	const line = "Asking agents [===============               ] 1/2"
	if want := "\r" + line + "\r" + strings.Repeat(" ", len(line)) + "\r"; out.String() != want {
		t.Errorf("it draws %q", out.String())
	}
}
