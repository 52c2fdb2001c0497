package cluster

import (
	"testing"

	"istio-cni/pkg/mesh"
)

func TestPending(t *testing.T) {
	const inject = "sidecar.istio.io/inject: "
	for _, c := range []struct {
		namespace string
		pod       podYAML
		want      string
	}{
		{"", podYAML{}, ""},
		{"istio-injection: enabled", podYAML{}, "the namespace label istio-injection=enabled"},
		{"istio.io/rev: canary", podYAML{}, "the namespace label istio.io/rev=canary"},
		{"istio.io/rev: canary, istio-injection: disabled", podYAML{}, ""},
		{"", podYAML{Labels: inject + `"true"`}, "the pod label sidecar.istio.io/inject=true"},
		{"", podYAML{Labels: "istio.io/rev: canary"}, "the pod label istio.io/rev=canary"},
		{"", podYAML{Annotations: inject + `"true"`}, ""},
		{"istio-injection: disabled", podYAML{Labels: inject + `"true"`}, ""},
		{"istio-injection: enabled", podYAML{Labels: inject + `"false"`}, ""},
		{"istio-injection: enabled", podYAML{Annotations: inject + `"false"`}, ""},
		{"istio-injection: enabled", podYAML{Annotations: injectedAnnotation}, ""},
		{"istio-injection: enabled", podYAML{Spec: "hostNetwork: true"}, ""},
	} {
		s := setup{NamespaceLabels: c.namespace, podYAML: c.pod}.Snapshot(t)
		if got := PendingInjection(&s.Pods[0].Pod, s.Namespaces["shop"].Labels); got != c.want {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}

func TestApplyMakesASidecarPodOfACopy(t *testing.T) {
	for templates, want := range map[string]mesh.Mode{"sidecar": mesh.Sidecar, "gateway": mesh.None} {
		pod := mesh.Pod{Meta: mesh.Meta{Annotations: map[string]string{templatesAnnotation: templates}}}
		pod.Spec.Containers = []mesh.Container{{Name: "app"}}
		plan, err := mesh.Settings{}.Decide(Inject(pod), nil)
		if err != nil || plan.Mode != want || IsInjected(&pod) {
			t.Errorf("the template %s gives %+v, %v, and leaves %+v", templates, plan, err, pod)
		}
	}
}
