package fleet

import (
	"fmt"
	"testing"

	"istio-cni/pkg/agentapi"
)

func TestWideIsForEachCommandAndCutsNoList(t *testing.T) {
	w, _, _ := healthyWorld(t)
	for _, line := range []string{
		"status", "doctor", "report", "precheck", "explain cart", "explain cart --to shop/db:80",
	} {
		w.expect(line+" -o wide", 0)
	}
	for i := range 6 {
		node := fmt.Sprint("n", i)
		w.addNode(node, agent{node: node, findings: []agentapi.Finding{{Check: "kernel", Problem: "Old.", Fix: "Renew."}}})
	}
	w.expect("version", 0, "n2 and 3 more")
	w.expect("version -o wide", 0, "n2, n3, n4, n5")
	w.expect("doctor -o wide", 1, "n4, n5")
}

func TestExplainServesWhoeverMayNotAskAnAgent(t *testing.T) {
	w, _, _ := healthyWorld(t)
	w.Forbid("portforward")
	w.expect("explain cart", 1, "Mode: ambient", "State: unknown", "portforward is forbidden")
	w.expect("explain cart --to shop/db:80", 1, "Verdict: undecided")
}

func TestWaitSaysWhatItWaitsFor(t *testing.T) {
	w, _, _ := healthyWorld(t)
	w.expect("status --wait", 0, "!Waiting.")
	w.serve("b", nil)
	w.expect("status --wait --timeout 0s", 1, "Waiting. Captured: 1 of 2 mesh pods, on 2 nodes. Unknown: 1 node.")
}
