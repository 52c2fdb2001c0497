package cluster

import (
	"slices"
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

func TestOnlyFalseDeclinesInjection(t *testing.T) {
	for value, declines := range map[string]bool{"false": true, "no": false, "n": false, "off": false, "False": false} {
		wish := `sidecar.istio.io/inject: "` + value + `"`
		for _, pod := range []podYAML{{Labels: wish}, {Annotations: wish}} {
			s := setup{NamespaceLabels: "istio-injection: enabled", podYAML: pod}.Snapshot(t)
			if DeclinesInjection(&s.Pods[0].Pod) != declines || (len(CheckLabels(s, "")) == 0) != declines {
				t.Errorf("%+v is misread", pod)
			}
		}
	}
}

func TestWhatTheInjectorRefuses(t *testing.T) {
	for key, values := range map[string]struct{ good, bad []string }{
		traffic + "includeOutboundIPRanges": {
			[]string{"", "*", "10.0.0.1/8,fd00::/8"}, []string{"10.0.0.1", "10.0.0.0/8,", "*,10.0.0.0/8", " *"}},
		traffic + "excludeOutboundIPRanges": {[]string{""}, []string{"*", "::1", "10.0.0.0/8, 192.0.2.0/24"}},
		traffic + "includeInboundPorts":     {[]string{"", "*", "80, 443"}, []string{"80-90", "80,,90", "*,80"}},
		traffic + "excludeInboundPorts":     {[]string{"", "80"}, []string{"*", ",80", "65536"}},
		traffic + "excludeOutboundPorts":    {[]string{"80 ,443"}, []string{"3306,", " "}},
		traffic + "includeOutboundPorts":    {[]string{"80-90,"}, nil},
		traffic + "excludeInterfaces":       {[]string{"net1,eth0.5"}, []string{"net+", "net1,"}},
		"sidecar.istio.io/interceptionMode": {[]string{"TPROXY", "NONE"}, []string{"tproxy", "", "REDIRECT "}},
		"status.sidecar.istio.io/port":      {[]string{"0", "15020"}, []string{"http"}},
		proxyConfigAnnotation:               {[]string{"", "concurrency: 2", `{"a": {"b": 1}}`}, []string{"a: [", "text"}},
	} {
		for _, value := range slices.Concat(values.good, values.bad) {
			err := InjectorRefusal(&mesh.Pod{Meta: mesh.Meta{Annotations: map[string]string{key: value}}})
			if (err != nil) != slices.Contains(values.bad, value) {
				t.Errorf("%s=%q gives %v", key, value, err)
			}
		}
	}
}
