package cluster

import (
	"fmt"
	"testing"

	"sigs.k8s.io/yaml"
)

func TestSettingsBesideAValueFrom(t *testing.T) {
	const spec = `spec: {template: {spec: {containers: [{
		envFrom: [{configMapRef: {name: istio-cni-config}}], env: [%s]}]}}}`
	config := map[string]string{"AMBIENT_ENABLED": "true", "HOST_PROBE_SNAT_IP": "overruled"}
	const address = `{name: HOST_PROBE_SNAT_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}},`
	for variable, isKnown := range map[string]bool{
		``: true,
		`{name: HTTPS_PROXY, valueFrom: {secretKeyRef: {name: proxy, key: url}}}`:                  true,
		`{name: AMBIENT_ENABLED, valueFrom: {configMapKeyRef: {name: istio-cni-config, key: x}}}`:  true,
		`{name: EXCLUDE_NAMESPACES, valueFrom: {configMapKeyRef: {name: mine, key: x}}}`:           false,
		`{name: EXCLUDE_NAMESPACES, valueFrom: {fieldRef: {fieldPath: "metadata.labels['not']"}}}`: false,
	} {
		var daemonSet DaemonSet
		if err := yaml.Unmarshal(fmt.Appendf(nil, spec, address+variable), &daemonSet); err != nil {
			t.Fatal(err)
		}
		install := NewInstall("istio-system", &daemonSet, config)
		if install.Known() != isKnown || len(install.Refused) > 0 || !install.Settings.Mesh.Ambient {
			t.Errorf("%s: unread %q, refused %q, ambient %t",
				variable, install.Unread, install.Refused, install.Settings.Mesh.Ambient)
		}
	}
}
