package inspect

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/settings"
)

func healthy() Facts {
	return Facts{
		Settings:     &settings.Settings{Mesh: mesh.Settings{Ambient: true}, Install: settings.Install{Chained: true}},
		APIConnected: true,
		ZtunnelReady: true,
		Pods: []Pod{{PodStatus: agentapi.PodStatus{
			Namespace: "shop", Name: "cart", Mode: mesh.Ambient, State: agentapi.Captured,
		}}},
	}
}

func TestJudge(t *testing.T) {
	broke := errors.New("it\nbroke")
	cilium := func(pairs ...string) func(*Facts) {
		return func(f *Facts) {
			f.Cilium = map[string]string{}
			for i := 0; i < len(pairs); i += 2 {
				f.Cilium[pairs[i]] = pairs[i+1]
			}
		}
	}
	for name, c := range map[string]struct {
		change func(*Facts)
		checks string
	}{
		"healthy":        {func(*Facts) {}, ""},
		"no modules":     {func(f *Facts) { f.FailedTrials = []Trial{{Err: broke}} }, "kernel"},
		"no protection":  {func(f *Facts) { f.Unprotectable = broke }, "protection"},
		"never called":   {func(f *Facts) { f.UncalledPods = 3 }, "plugin-not-called"},
		"no API server":  {func(f *Facts) { f.APIConnected = false }, "api-server"},
		"no gate":        {func(f *Facts) { f.GateExpected = true }, "nri"},
		"a failed probe": {func(f *Facts) { f.Probes = []*Probe{{Err: broke}} }, "probe"},
		"uncaptured":     {func(f *Facts) { f.Pods[0].State = agentapi.Uncaptured }, "pod"},
		"Multus":         {func(f *Facts) { f.Settings.Install.Chained = false }, "multus"},
		"Multus, gated":  {func(f *Facts) { f.Settings.Install.Chained, f.GateConnected = false, true }, ""},

		"no ztunnel is said once": {
			func(f *Facts) { f.ZtunnelReady, f.Pods[0].State = false, agentapi.Unserved }, "ztunnel"},
		"an annotation that stays on a released pod": {func(f *Facts) {
			f.Pods[0].Mode, f.Pods[0].State, f.Pods[0].AnnotationErr = mesh.None, agentapi.Unserved, broke
		}, "annotation"},
		"Cilium's socket balancer":   {cilium("kube-proxy-replacement", "true"), "cilium-socket-lb"},
		"the same on the host alone": {cilium("bpf-lb-sock", "true", "bpf-lb-sock-hostns-only", "true"), ""},
	} {
		facts := healthy()
		c.change(&facts)
		var checks []string
		for _, finding := range Judge(facts) {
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
