package cluster

import (
	"slices"
	"strings"
	"testing"
)

const (
	enrolled = "ambient.istio.io/redirection: enabled"
	traffic  = "traffic.sidecar.istio.io/"
	twoIPs   = `podIPs: [{ip: 10.0.0.1}, {ip: "fd00::1"}]`
)

var target = SwitchTarget{Image: "new:2", Chart: "./chart"}

func sidecar(variables string, pod podYAML) setup {
	pod.Annotations = injectedAnnotation + ", " + pod.Annotations
	return setup{Variables: variables, podYAML: pod}
}

func annotated(annotations string) setup {
	return sidecar("", podYAML{Annotations: annotations})
}

func mentions(findings []Folded, words string) bool {
	return slices.ContainsFunc(findings, func(f Folded) bool { return strings.Contains(f.Problem, words) })
}

func TestWhatStandsAgainstSwitching(t *testing.T) {
	for want, c := range map[string]setup{
		"and would leave it":             {podYAML: podYAML{Annotations: enrolled}},
		"would be captured all the same": {podYAML: podYAML{Labels: ambient, Annotations: enrolled + "x"}},
		"would not start again":          annotated(traffic + "excludeInboundPorts: http"),
		`AMBIENT_IPV6="maybe"`:           {Variables: "AMBIENT_IPV6: maybe"},
		"Istio captures its IPv6":        sidecar(`NATIVE_NFTABLES: "true"`, podYAML{Status: twoIPs}),
		"only on nftables":               sidecar(`NATIVE_NFTABLES: "false"`, podYAML{Spec: "hostUsers: false"}),
	} {
		got := Precheck(c.Snapshot(t), nil, "v1.34.1", target)
		if got.Ready || len(got.Blockers) != 1 || !mentions(got.Blockers, want) {
			t.Errorf("want %q, got %+v", want, got.Blockers)
		}
	}
	plain := setup{}.Snapshot(t)
	if got := Precheck(plain, nil, "v1.29.9-gke.100", target); got.Ready || !mentions(got.Blockers, "needs 1.30") {
		t.Errorf("an old cluster gives %+v", got)
	}
	empty := &Snapshot{Install: NewInstall("istio-system", nil, nil)}
	if got := Precheck(empty, nil, "v1.34.1", target); got.Ready || got.Command != "" {
		t.Errorf("a cluster without Istio's CNI gives %+v", got)
	}
}

func TestWhatOnlyDiffers(t *testing.T) {
	for want, c := range map[string]setup{
		"Istio has not enrolled it":   {NamespaceLabels: ambient},
		"interception mode NONE":      annotated("sidecar.istio.io/interceptionMode: NONE"),
		"Istio's plugin refuses that": annotated(traffic + `excludeInboundPorts: "80, 90-95"`),
		"has a wildcard":              annotated(traffic + `excludeInterfaces: "net+"`),
		"IPv6 stays uncaptured":       sidecar("", podYAML{Status: twoIPs}),
		"TCP over IPv6 is reset":      sidecar("", podYAML{Status: twoIPs}),
		"runtime class gvisor":        sidecar("", podYAML{Spec: "runtimeClassName: gvisor"}),
		"NAT rules of its own": sidecar("",
			podYAML{Spec: "initContainers: [{name: vpn, securityContext: {privileged: true}}]"}),
		"host's network as uid 101": {Variables: `AMBIENT_ENABLED: "true"`,
			podYAML: podYAML{Spec: "hostNetwork: true, securityContext: {runAsUser: 101}"}},
		"MYSTERY is not a setting": {Variables: "MYSTERY: x"},
		"names several scopes":     {Variables: `LOG_OUTPUT_LEVEL: "a:info,b:debug"`},
		"turns the NRI gate on":    {Variables: `CHAINED_CNI_PLUGIN: "false"`},
	} {
		got := Precheck(c.Snapshot(t), nil, "v1.30.0", target)
		if !got.Ready || !mentions(got.Differences, want) {
			t.Errorf("want %q, got %+v", want, got)
		}
	}
}

func TestAnOrdinaryPodIsNotMentioned(t *testing.T) {
	for _, c := range []setup{
		{NamespaceLabels: ambient, podYAML: podYAML{Annotations: enrolled}},
		annotated(traffic + `excludeOutboundIPRanges: "10.0.0.0/8,192.0.2.1/32"`),
	} {
		got := Precheck(c.Snapshot(t), nil, "v1.34.1", target)
		if !got.Ready || got.MeshPods != 1 || mentions(got.Differences, "shop/cart") {
			t.Errorf("%+v gives %+v", c, got)
		}
	}
	for _, uid := range []string{"0", "101"} {
		c := setup{Variables: `AMBIENT_ENABLED: "true", HOST_PROBE_UIDS: "101"`,
			podYAML: podYAML{Spec: "hostNetwork: true, securityContext: {runAsUser: " + uid + "}"}}
		if got := Precheck(c.Snapshot(t), nil, "v1.34.1", target); mentions(got.Differences, "shop/cart") {
			t.Errorf("a pod that may probe as uid %s gives %+v", uid, got)
		}
	}
}
