package cluster

import (
	"math/rand/v2"
	"strings"
	"testing"

	"istio-cni/pkg/annotation"
)

const (
	ambient  = "istio.io/dataplane-mode: ambient"
	injected = "istio-injection: enabled"
	excludes = `traffic.sidecar.istio.io/excludeOutboundPorts: "5432"`
)

// problems returns each finding as "CHECK: PROBLEM", on a cluster whose injector follows istio-injection.
func problems(t *testing.T, c setup) (lines []string) {
	injector := decode[Webhook](t,
		`{name: namespace.sidecar-injector.istio.io, namespaceSelector: {matchLabels: {`+injected+`}}}`)
	snapshot := c.Snapshot(t)
	snapshot.Intent.Webhooks = []Webhook{*injector}
	if outside := CheckLabels(snapshot, "elsewhere"); len(outside) > 0 {
		t.Errorf("another scope has the findings %+v", outside)
	}
	for _, f := range CheckLabels(snapshot, "") {
		lines = append(lines, f.Check+": "+f.Problem)
	}
	return lines
}

func TestEachMistakeIsFoundOnce(t *testing.T) {
	in := func(namespace string, p podYAML) setup { return setup{NamespaceLabels: namespace, podYAML: p} }
	for want, c := range map[string]setup{
		`misspelt-label: The namespace shop has the label istio.io/dataplane-mode="Ambient"`: in(
			"istio.io/dataplane-mode: Ambient", podYAML{}),
		"shop/cart has the label istio.io/dataplane_mode=":  in("", podYAML{Labels: "istio.io/dataplane_mode: ambient"}),
		"has the label dataplane-mode=ambient":              in("dataplane-mode: ambient", podYAML{}),
		"as an annotation":                                  in("", podYAML{Annotations: ambient}),
		`istio-injection="true", which turns injection off`: in(`istio-injection: "true"`, podYAML{}),
		"both-modes: ":                   in(ambient+", "+injected, podYAML{Annotations: injectedAnnotation}),
		"the injector passed it over":    in(injected, podYAML{}),
		"no injector's webhook":          in("istio.io/rev: gone", podYAML{}),
		"beats its own":                  in("istio-injection: disabled", podYAML{Labels: `sidecar.istio.io/inject: "true"`}),
		"selects by labels":              in("", podYAML{Annotations: `sidecar.istio.io/inject: "true"`}),
		"host-network: shop/cart has":    in("", podYAML{Labels: ambient, Spec: "hostNetwork: true"}),
		"is selected for the ambient":    in(ambient, podYAML{Spec: "hostNetwork: true"}),
		"is meant to have a sidecar":     in(injected, podYAML{Spec: "hostNetwork: true"}),
		"ignored-annotation: ":           in(ambient, podYAML{Annotations: excludes}),
		`redirection="disabled" by hand`: in(ambient, podYAML{Annotations: "ambient.istio.io/redirection: disabled"}),
		"makes its peers send it HBONE": in("", podYAML{Annotations: `kubectl.kubernetes.io/last-applied-configuration:
			'{"metadata":{"annotations":{"ambient.istio.io/redirection":"enabled"}}}'`}),
		"excluded-namespace: The namespace": {Variables: "EXCLUDE_NAMESPACES: shop", NamespaceLabels: ambient},
		"excluded-namespace: shop/cart":     {Variables: "EXCLUDE_NAMESPACES: shop", podYAML: podYAML{Labels: ambient}},
		"ambient-off: ":                     {Variables: `AMBIENT_ENABLED: "false"`, NamespaceLabels: ambient},
		"none of the agent's selectors": {
			Variables: `AMBIENT_ENABLEMENT_SELECTOR: "[{podSelector: {matchLabels: {mesh: in}}}]"`, NamespaceLabels: ambient,
		},
	} {
		if got := problems(t, c); len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("want %q, got %q", want, got)
		}
	}
}

func TestAMisrememberedKeyIsFound(t *testing.T) {
	for label, want := range map[string]int{
		"istio-inject: enabled": 1, "istio.io/injection: enabled": 1, "istio.io/dataplane: ambient": 1,
		`sidecar.istio.io/inject: "true"`: 1, "example.com/injection: enabled": 0, "example.com/dataplane: ambient": 0,
	} {
		if got := problems(t, setup{NamespaceLabels: label}); len(got) != want {
			t.Errorf("%s gives %q", label, got)
		}
	}
}

func TestWhatIsMeantIsNoFinding(t *testing.T) {
	for _, c := range []setup{
		{},
		{NamespaceLabels: ambient, podYAML: podYAML{Annotations: "ambient.istio.io/redirection: enabled"}},
		{NamespaceLabels: ambient, podYAML: podYAML{Labels: "istio.io/dataplane-mode: none", Spec: "hostNetwork: true"}},
		{NamespaceLabels: injected, podYAML: podYAML{Annotations: injectedAnnotation + ", " + excludes}},
		{NamespaceLabels: injected, podYAML: podYAML{Labels: `sidecar.istio.io/inject: "false"`}},
		{NamespaceLabels: "example.com/dataplane-mode: dpdk"},
		{
			NamespaceLabels: "istio.io/dataplane-mode: canary",
			Variables: `AMBIENT_ENABLEMENT_SELECTOR: "[{namespaceSelector:
				{matchLabels: {istio.io/dataplane-mode: canary}}}]"`,
		},
	} {
		if got := problems(t, c); len(got) > 0 {
			t.Errorf("%+v gives %q", c, got)
		}
	}
}

func TestAnyThreeSlipsAreRecognised(t *testing.T) {
	random := rand.New(rand.NewPCG(13, 0))
	for range 2000 {
		key := annotation.DataplaneMode
		for range 1 + random.IntN(3) {
			at := random.IntN(len(key))
			added := []string{"", "x", "-", "/"}[random.IntN(4)]
			key = key[:at] + added + key[at+random.IntN(2):]
		}
		if !resembles(key, "ambient") {
			t.Fatalf("%s is not taken for a misspelling", key)
		}
	}
}
