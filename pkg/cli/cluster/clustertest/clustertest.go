// Package clustertest builds the types of package cluster from YAML. Only tests import it.
package clustertest

import (
	"encoding/json"
	"errors"
	"testing"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/cli/cluster"
)

// Sidecar is the annotation that makes a pod with an istio-proxy container a sidecar pod.
const Sidecar = `sidecar.istio.io/status: "{}"`

// Decode reads an object as the API server would send it.
func Decode[T any](t testing.TB, text string) *T {
	t.Helper()
	value := new(T)
	data, err := yaml.YAMLToJSON([]byte(text))
	if err := errors.Join(err, json.Unmarshal(data, value)); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// Pod holds the insides of YAML mappings that go into the running pod shop/cart, on the node a.
type Pod struct{ Labels, Annotations, Spec, Status string }

// A Case is a cluster with one namespace, shop, and one pod.
type Case struct {
	// Variables and NamespaceLabels are the insides of YAML mappings. Ambient mode is on by default.
	Variables, NamespaceLabels string
	Pod
}

// Snapshot builds the cluster.
func (c Case) Snapshot(t testing.TB) *cluster.Snapshot {
	t.Helper()
	daemonSet := Decode[cluster.DaemonSet](t, `{metadata: {namespace: istio-system}, spec: {template: {spec:
		{containers: [{name: install-cni, image: old, envFrom: [{configMapRef: {name: istio-cni-config}}]}]}}}}`)
	config := Decode[map[string]string](t, `{AMBIENT_ENABLED: "true", `+c.Variables+`}`)
	namespace := Decode[cluster.Object](t, `{metadata: {name: shop, labels: {`+c.NamespaceLabels+`}}}`)
	// Of two equal keys, the later wins.
	pod := Decode[cluster.Pod](t, `{
		metadata: {name: cart, namespace: shop, uid: u1, labels: {`+c.Labels+`}, annotations: {`+c.Annotations+`}},
		spec: {nodeName: a, containers: [{name: app}, {name: istio-proxy}], `+c.Spec+`},
		status: {phase: Running, podIPs: [{ip: 10.0.0.1}], `+c.Status+`}}`)
	return &cluster.Snapshot{
		Install:    cluster.NewInstall("istio-system", daemonSet, *config),
		Nodes:      []string{"a"},
		Namespaces: map[string]cluster.Object{"shop": *namespace},
		Pods:       []*cluster.Pod{pod},
	}
}
