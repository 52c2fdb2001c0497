package cluster

import (
	"encoding/json"
	"errors"
	"testing"

	"sigs.k8s.io/yaml"
)

// injectedAnnotation is the annotation that makes a pod with an istio-proxy container a sidecar pod.
const injectedAnnotation = `sidecar.istio.io/status: "{}"`

// decode reads an object as the API server would send it.
func decode[T any](t testing.TB, text string) *T {
	t.Helper()
	value := new(T)
	data, err := yaml.YAMLToJSON([]byte(text))
	if err := errors.Join(err, json.Unmarshal(data, value)); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// podYAML holds the insides of YAML mappings that go into the running pod shop/cart, on the node a.
type podYAML struct{ Labels, Annotations, Spec, Status string }

// A setup is a cluster with one namespace, shop, and one pod.
type setup struct {
	// Variables and NamespaceLabels are the insides of YAML mappings. Ambient mode is on by default.
	Variables, NamespaceLabels string
	podYAML
}

// Snapshot builds the cluster.
func (c setup) Snapshot(t testing.TB) *Snapshot {
	t.Helper()
	daemonSet := decode[DaemonSet](t, `{metadata: {namespace: istio-system}, spec: {template: {spec:
		{containers: [{name: install-cni, image: old, envFrom: [{configMapRef: {name: istio-cni-config}}]}]}}}}`)
	config := decode[map[string]string](t, `{AMBIENT_ENABLED: "true", `+c.Variables+`}`)
	namespace := decode[Object](t, `{metadata: {name: shop, labels: {`+c.NamespaceLabels+`}}}`)
	// Of two equal keys, the later wins.
	pod := decode[Pod](t, `{
		metadata: {name: cart, namespace: shop, uid: u1, labels: {`+c.Labels+`}, annotations: {`+c.Annotations+`}},
		spec: {nodeName: a, containers: [{name: app}, {name: istio-proxy}], `+c.Spec+`},
		status: {phase: Running, podIPs: [{ip: 10.0.0.1}], `+c.Status+`}}`)
	return &Snapshot{
		Install:    NewInstall("istio-system", daemonSet, *config),
		Nodes:      []string{"a"},
		Namespaces: map[string]Object{"shop": *namespace},
		Pods:       []*Pod{pod},
	}
}
