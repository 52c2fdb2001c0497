package cluster

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestPodKeepsWhatIsNeeded(t *testing.T) {
	pod := decode[Pod](t, `
metadata:
  deletionTimestamp: "2026-01-02T12:00:00Z"
  annotations:
    sidecar.istio.io/inject: "false"
    kubectl.kubernetes.io/last-applied-configuration:
      '{"metadata":{"annotations":{"ambient.istio.io/redirection":"off"}}}'
spec:
  hostUsers: false
  initContainers: [{name: vpn, securityContext: {capabilities: {add: [CAP_NET_ADMIN]}}}]
status: {phase: Running, podIPs: [{ip: 010.0.0.1}, {ip: "fd00::1"}]}`)
	if pod.Running() || !pod.UserNamespace || !pod.NetAdmin || pod.AppliedRedirection != "off" {
		t.Errorf("the pod is %+v", pod)
	}
	if len(pod.Annotations) != 1 || fmt.Sprint(pod.IPs) != "[10.0.0.1 fd00::1]" {
		t.Errorf("it keeps %q and %v", pod.Annotations, pod.IPs)
	}
}

func TestTheNewestRunningAgentAnswersForItsNode(t *testing.T) {
	pods := []*Pod{
		{Phase: "Running", Created: time.Unix(1, 0)},
		{Phase: "Running", Created: time.Unix(2, 0)},
		{Phase: "Running", Created: time.Unix(3, 0), Terminating: true},
		{Phase: "Pending", Created: time.Unix(4, 0)},
	}
	want := pods[1]
	for range 2 {
		if got := AgentsByNode(pods)[""]; got != want {
			t.Errorf("it chooses %+v", got)
		}
		slices.Reverse(pods)
	}
}

func installOf(t *testing.T, container string, config map[string]string) Install {
	text := `{spec: {template: {spec: {containers: [{name: other}, {name: install-cni, ` + container + `}]}}}}`
	return NewInstall("mesh", decode[DaemonSet](t, text), config)
}

func TestSettingsAreReadInTheKubeletsOrder(t *testing.T) {
	install := installOf(t, `command: [install-cni], args: [--ambient-ipv6=false],
		envFrom: [{configMapRef: {name: istio-cni-config}}], env: [{name: AMBIENT_DNS_CAPTURE, value: "false"},
		{name: AMBIENT_ENABLED, valueFrom: {configMapKeyRef: {name: istio-cni-config, key: mode}}}]`,
		map[string]string{"AMBIENT_DNS_CAPTURE": "true", "AMBIENT_IPV6": "true", "mode": " true\n", "EXCLUDE_NAMESPACES": ""})
	got := install.Settings.Mesh
	if !got.Ambient || got.DNSCapture || got.IPv6 || len(got.ExcludeNamespaces) > 0 || got.OwnNamespace != "mesh" {
		t.Errorf("the settings are %+v", got)
	}
	if !install.Known() || len(install.Refused) > 0 || !slices.Equal(install.Unused, []string{"mode"}) {
		t.Errorf("the install is %+v", install)
	}
}

func TestSettingsThatCannotBeReadKeepLabelledPodsInTheMesh(t *testing.T) {
	for _, install := range []Install{
		NewInstall("mesh", nil, nil),
		installOf(t, `envFrom: [{configMapRef: {name: istio-cni-config}}]`, nil),
		installOf(t, `envFrom: [{secretRef: {name: more}}]`, map[string]string{}),
	} {
		if install.Known() || !install.Settings.Mesh.Ambient {
			t.Errorf("the install is %+v", install)
		}
	}
}

func TestVariablesAreReadAsTheAgentReadsThem(t *testing.T) {
	install := installOf(t, `envFrom: [{configMapRef: {name: istio-cni-config}}]`, map[string]string{
		"ISTIO_OWNED_CNI_CONFIG_FILENAME": "01-ours.conflist",
		"ISTIO_OWNED_CNI_CONF_FILENAME":   "01-other.conflist",
		"HEALTH_PORT":                     "tcp://10.96.0.7:80",
	})
	if got := install.Settings.Install.OwnedName; got != "01-ours.conflist" {
		t.Errorf("the owned file is %s", got)
	}
	if len(install.Refused)+len(install.Unused) > 0 {
		t.Errorf("it refuses %q, and does not use %q", install.Refused, install.Unused)
	}
}
