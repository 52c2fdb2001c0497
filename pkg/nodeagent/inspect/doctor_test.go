package inspect

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

func healthy() evidence {
	return evidence{
		settings:     &settings.Settings{Mesh: mesh.Settings{Ambient: true}, Install: settings.Install{Chained: true}},
		apiConnected: true,
		ztunnelReady: true,
		pods: []Pod{{Object: &kube.Pod{}, PodStatus: agentapi.PodStatus{
			Namespace: "shop", Name: "cart", Mode: mesh.Ambient, State: agentapi.Captured,
		}}},
	}
}

func TestChecks(t *testing.T) {
	broke := errors.New("it\nbroke")
	cilium := func(pairs ...string) func(*evidence) {
		return func(f *evidence) {
			f.cilium = map[string]string{}
			for i := 0; i < len(pairs); i += 2 {
				f.cilium[pairs[i]] = pairs[i+1]
			}
		}
	}
	for name, c := range map[string]struct {
		change func(*evidence)
		checks string
	}{
		"healthy":        {func(*evidence) {}, ""},
		"no modules":     {func(f *evidence) { f.failedTrials = []trial{{err: broke}} }, "kernel"},
		"no protection":  {func(f *evidence) { f.unprotectable = broke }, "protection"},
		"never called":   {func(f *evidence) { f.uncalledPods = 3 }, "plugin-not-called"},
		"no API server":  {func(f *evidence) { f.apiConnected = false }, "api-server"},
		"no gate":        {func(f *evidence) { f.gateExpected = true }, "nri"},
		"a failed probe": {func(f *evidence) { f.probes = []*probe{{err: broke}} }, "probe"},
		"uncaptured":     {func(f *evidence) { f.pods[0].State = agentapi.Uncaptured }, "pod"},
		"Multus":         {func(f *evidence) { f.settings.Install.Chained = false }, "multus"},
		"Multus, gated":  {func(f *evidence) { f.settings.Install.Chained, f.gateConnected = false, true }, ""},

		"no ztunnel is said once": {
			func(f *evidence) { f.ztunnelReady, f.pods[0].State = false, agentapi.Unserved }, "ztunnel"},
		"an annotation that stays on a released pod": {func(f *evidence) {
			f.pods[0].Mode, f.pods[0].State, f.pods[0].AnnotationErr = mesh.None, agentapi.Unserved, broke
		}, "annotation"},
		"Cilium's socket balancer":   {cilium("kube-proxy-replacement", "true"), "cilium-socket-lb"},
		"the same on the host alone": {cilium("bpf-lb-sock", "true", "bpf-lb-sock-hostns-only", "true"), ""},
	} {
		found := healthy()
		c.change(&found)
		var checks []string
		for _, finding := range runChecks(found) {
			checks = append(checks, finding.Check)
			if finding.Fix == "" || strings.Contains(finding.Problem, "\n") {
				t.Errorf("%s: %+v is not one line with a fix", name, finding)
			}
		}
		if got := strings.Join(checks, " "); got != c.checks {
			t.Errorf("%s: the findings are %q, want %q", name, got, c.checks)
		}
	}
}
