package injection

import (
	"testing"

	"istio-cni/pkg/cli/cluster/clustertest"
	"istio-cni/pkg/mesh"
)

func TestPending(t *testing.T) {
	const inject = "sidecar.istio.io/inject: "
	for _, c := range []struct {
		namespace string
		pod       clustertest.Pod
		want      string
	}{
		{"", clustertest.Pod{}, ""},
		{"istio-injection: enabled", clustertest.Pod{}, "the namespace label istio-injection=enabled"},
		{"istio.io/rev: canary", clustertest.Pod{}, "the namespace label istio.io/rev=canary"},
		{"istio.io/rev: canary, istio-injection: disabled", clustertest.Pod{}, ""},
		{"", clustertest.Pod{Labels: inject + `"true"`}, "the pod label sidecar.istio.io/inject=true"},
		{"", clustertest.Pod{Labels: "istio.io/rev: canary"}, "the pod label istio.io/rev=canary"},
		{"", clustertest.Pod{Annotations: inject + `"true"`}, ""},
		{"istio-injection: disabled", clustertest.Pod{Labels: inject + `"true"`}, ""},
		{"istio-injection: enabled", clustertest.Pod{Labels: inject + `"false"`}, ""},
		{"istio-injection: enabled", clustertest.Pod{Annotations: inject + `"false"`}, ""},
		{"istio-injection: enabled", clustertest.Pod{Annotations: clustertest.Sidecar}, ""},
		{"istio-injection: enabled", clustertest.Pod{Spec: "hostNetwork: true"}, ""},
	} {
		s := clustertest.Case{NamespaceLabels: c.namespace, Pod: c.pod}.Snapshot(t)
		if got := Pending(&s.Pods[0].Pod, s.Namespaces["shop"].Labels); got != c.want {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}

func TestApplyMakesASidecarPodOfACopy(t *testing.T) {
	for templates, want := range map[string]mesh.Mode{"sidecar": mesh.Sidecar, "gateway": mesh.None} {
		pod := mesh.Pod{Meta: mesh.Meta{Annotations: map[string]string{templatesAnnotation: templates}}}
		pod.Spec.Containers = []mesh.Container{{Name: "app"}}
		plan, err := mesh.Settings{}.Decide(Apply(pod), nil)
		if err != nil || plan.Mode != want || Done(&pod) {
			t.Errorf("the template %s gives %+v, %v, and leaves %+v", templates, plan, err, pod)
		}
	}
}
