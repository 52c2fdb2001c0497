package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
)

const helmRelease = "annotations: {meta.helm.sh/release-namespace: mesh, meta.helm.sh/release-name: cni}"

// An installed holds the insides of YAML mappings that describe the DaemonSet.
type installed struct{ Metadata, PodSpec, Container, Variables string }

func (i installed) snapshot(t *testing.T) *Snapshot {
	t.Helper()
	join := func(parts ...string) string {
		return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
	}
	container := join("name: install-cni, image: old, envFrom: [{configMapRef: {name: istio-cni-config}}]", i.Container)
	daemonSet := decode[DaemonSet](t, fmt.Sprintf("{metadata: {%s}, spec: {template: {spec: {%s}}}}",
		join("namespace: mesh", i.Metadata), join("containers: [{"+container+"}]", i.PodSpec)))
	config := decode[map[string]string](t, "{"+join(`AMBIENT_ENABLED: "true"`, i.Variables)+"}")
	return &Snapshot{Install: NewInstall("mesh", daemonSet, *config), Agents: map[string]*Pod{}}
}

func has(findings []Folded, check string) bool {
	return slices.ContainsFunc(findings, func(f Folded) bool { return f.Check == check })
}

func TestAnImageInIstiosRepositoryIsRefused(t *testing.T) {
	for image, refused := range map[string]bool{
		"old:2": true, "old:2@sha256:ab": true, "docker.io/istio/install-cni:9": true, "istio/install-cni": true,
		"gcr.io/istio-release/install-cni:9": true, "old:1.28.0": true, "old:5000/cni": false, "mine/install-cni:1": false,
	} {
		s := installed{Container: `image: "old:1.28.0"`, Variables: "CURRENT_AGENT_VERSION: 1.28.0"}.snapshot(t)
		got := Precheck(s, nil, "v1.34.1", SwitchTarget{Image: image})
		if has(got.Blockers, "rollback") != refused || got.Ready == refused {
			t.Errorf("%s gives %+v", image, got.Blockers)
		}
	}
}

func TestTheCommandIsTheNextStepForTheToolThatInstalled(t *testing.T) {
	const sail = "ownerReferences: [{kind: IstioCNI, name: default}], "
	for _, c := range []struct {
		metadata, want string
		trial          bool
	}{
		{helmRelease, "helm upgrade cni ./chart -n mesh --reset-then", true},
		{sail + helmRelease, `kubectl patch istiocni default --type merge -p '{"spec":{"values":{"cni":{"image":`, false},
		{strings.Replace(helmRelease, "cni}", "umbrella}", 1), "# The release umbrella has other pods", true},
		{strings.Replace(helmRelease, "cni}", "'cni; reboot'}", 1), "kubectl patch -n mesh daemonset/", true},
		{"labels: {install.operator.istio.io/owning-resource: unknown}", "kubectl patch -n mesh daemonset/", true},
		{"labels: {install.operator.istio.io/owning-resource: x}", "istioctl install", false},
		{"labels: {helm.toolkit.fluxcd.io/name: x}", "# In Git", true},
	} {
		s := installed{Metadata: c.metadata}.snapshot(t)
		s.Pods = []*Pod{
			decode[Pod](t, "metadata: {labels: {app.kubernetes.io/instance: umbrella}}"),
			decode[Pod](t, "metadata: {labels: {app.kubernetes.io/instance: cni, k8s-app: istio-cni-node}}"),
		}
		got := Precheck(s, nil, "v1.34.1", target)
		if !strings.HasPrefix(got.Command, c.want) || !strings.Contains(got.Command, "new:2") ||
			got.Trial != c.trial || strings.Contains(got.Command, "OnDelete") != c.trial {
			t.Errorf("%s gives %s", c.metadata, got.Command)
		}
	}
}

func TestTheCommandSettlesTheBackEnd(t *testing.T) {
	for native, want := range map[string]string{"": "nftables", "true": "nftables", "false": "iptables"} {
		install := installed{Metadata: helmRelease}
		if native != "" {
			install.Variables = fmt.Sprintf("NATIVE_NFTABLES: %q", native)
		}
		got := Precheck(install.snapshot(t), nil, "v1.34.1", target)
		if got.Backend != want || strings.Contains(got.Command, "cni.global.nativeNftables="+native) != (native != "") {
			t.Errorf("%q gives %s with %s", native, got.Backend, got.Command)
		}
	}
}

func TestChangesOfChartAreNamedWhereTheyApply(t *testing.T) {
	chart := func(version string) string { return helmRelease + ", labels: {helm.sh/chart: cni-" + version + "}" }
	const host, noDNS = "hostNetwork: true", `AMBIENT_DNS_CAPTURE: "false"`
	for _, c := range []struct {
		installed
		want string
	}{
		{installed{Metadata: chart("1.25.2"), PodSpec: host}, "agent-network"},
		{installed{Metadata: chart("1.0.0"), PodSpec: host}, "agent-network"},
		{installed{Metadata: chart("1.25.2")}, ""},
		{installed{Metadata: chart("1.27.0"), PodSpec: host, Variables: noDNS}, ""},
		{installed{PodSpec: host, Variables: noDNS}, ""},
		{installed{Metadata: chart("1.24.6"), Variables: noDNS}, "dns-capture"},
		{installed{Metadata: chart("1.24.6"), Variables: `AMBIENT_DNS_CAPTURE: "true"`}, ""},
		{installed{Metadata: chart("1.26.0"), Variables: reconcileSetting + `: "true"`}, "reconcile"},
		{installed{Metadata: chart("1.29.0")}, "reconcile"},
		{installed{Metadata: chart("1.29.0"), Variables: reconcileSetting + `: "false"`}, ""},
		{installed{Metadata: chart("1.29.0"), Variables: `AMBIENT_ENABLED: "false"`}, ""},
	} {
		got := Precheck(c.snapshot(t), nil, "v1.34.1", target)
		for _, check := range []string{"agent-network", "dns-capture", "reconcile"} {
			if has(got.Differences, check) != (check == c.want) || !got.Ready {
				t.Errorf("%+v gives %+v", c, got)
			}
		}
	}
}

func TestANamespaceThatWouldRefuseTheAgentBlocks(t *testing.T) {
	for level, ready := range map[string]bool{"privileged": true, "baseline": false, "restricted": false} {
		s := installed{}.snapshot(t)
		s.Namespaces = map[string]Object{
			"mesh": *decode[Object](t, "metadata: {labels: {"+podSecurityLabel+": "+level+"}}"),
		}
		if got := Precheck(s, nil, "v1.34.1", target); got.Ready != ready || has(got.Differences, "pod-security") {
			t.Errorf("%s gives %+v", level, got)
		}
	}
}

func TestAClusterThatHasSwitchedIsNoticed(t *testing.T) {
	istios := installed{Metadata: helmRelease, Container: `image: "new:1"`}
	ours := installed{
		Metadata:  helmRelease + ", labels: {app.kubernetes.io/name: istio-cni}",
		Container: `image: "new:1", livenessProbe: {}`,
	}
	for _, c := range []struct {
		installed
		images  []string
		answers bool
		want    Progress
	}{
		{installed{Metadata: helmRelease}, []string{"old", "old"}, true, NotSwitched},
		{istios, []string{"new:1", "old"}, true, PartlySwitched},
		{istios, []string{"new:1", "new:1"}, true, Switched},
		{installed{Metadata: helmRelease, Container: `image: "new:2"`}, []string{"new:2"}, false, Switched},
		{ours, []string{"old", "old"}, false, PartlySwitched},
		{ours, []string{"new:1", "new:1"}, false, Switched},
	} {
		s := c.snapshot(t)
		var answers []Answer
		for i, image := range c.images {
			node := fmt.Sprint("node-", i)
			s.Agents[node] = decode[Pod](t, `{metadata: {labels: {k8s-app: istio-cni-node}},
				spec: {containers: [{name: install-cni, image: "`+image+`"}]}}`)
			answer := Answer{Node: node, Err: errors.New("connection refused")}
			if c.answers && image != "old" {
				answer = Answer{Node: node, Reply: agentapi.Reply{Node: &agentapi.NodeStatus{Name: node}}}
			}
			answers = append(answers, answer)
		}
		got := Precheck(s, answers, "v1.34.1", target)
		if got.Switched != c.want || !got.Ready || got.Trial != (c.want == NotSwitched) ||
			(len(got.Differences) == 0) != (c.want == Switched) {
			t.Errorf("%+v gives %+v", c, got)
		}
	}
}

func TestBeforeAnUpgradePrecheckNamesThePodsThatTheGuardsChange(t *testing.T) {
	for check, pod := range map[string]podYAML{
		"host-network": {Spec: "hostNetwork: true, securityContext: {runAsUser: 1000}"},
		"dual-stack":   {Annotations: injectedAnnotation, Status: `podIPs: [{ip: 10.0.0.1}, {ip: "fd00::1"}]`},
	} {
		for want, guards := range map[int][]agentapi.Guard{1: nil, 0: {{Name: agentapi.GuardNRI}}} {
			s := setup{Variables: `NATIVE_NFTABLES: "true"`, podYAML: pod}.Snapshot(t)
			s.Agents = map[string]*Pod{"a": {AgentImage: "old"}}
			answer := Answer{Node: "a", Reply: agentapi.Reply{Node: &agentapi.NodeStatus{Name: "a", Guards: guards}}}
			got := Precheck(s, []Answer{answer}, "v1.34.1", SwitchTarget{Image: "old:2"})
			if !got.Ready || len(got.Differences) != want || want == 1 && got.Differences[0].Check != check {
				t.Errorf("for %s and the guards %v, precheck gives %+v", check, guards, got)
			}
		}
	}
}
