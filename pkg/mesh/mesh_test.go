package mesh

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

type values = map[string]string

func injected(annotations values) *Pod {
	pod := &Pod{
		Meta: Meta{Namespace: "shop", Annotations: values{annotation.SidecarStatus: "{}"}},
		Spec: PodSpec{Containers: []Container{{Name: proxyContainer}}},
	}
	for key, value := range annotations {
		pod.Annotations[key] = value
	}
	return pod
}

// The cases that real packets can tell apart are in test/integration.
func TestEachDecisionGivesItsReason(t *testing.T) {
	ambient := values{annotation.DataplaneMode: "ambient"}
	for _, c := range []struct {
		pod       *Pod
		namespace values
		mode      Mode
		reason    string
	}{
		{&Pod{Meta: Meta{Namespace: "kube-system"}}, ambient, None, "kube-system is excluded"},
		{&Pod{Spec: PodSpec{HostNetwork: true}}, ambient, None, "host's network"},
		{&Pod{}, ambient, Ambient, "the namespace label istio.io/dataplane-mode=ambient"},
		{&Pod{Meta: Meta{Labels: ambient}}, nil, Ambient, "the pod label istio.io/dataplane-mode=ambient"},
		{&Pod{Meta: Meta{Labels: values{annotation.DataplaneMode: "none"}}}, ambient, None,
			"dataplane-mode=none keeps it out"},
		{&Pod{}, nil, None, "no ambient selector matches"},
		{injected(nil), ambient, Sidecar, "istio-proxy container"},
		{&Pod{Meta: injected(nil).Meta}, ambient, None, "but no istio-proxy"},
		{injected(values{annotation.InterceptionMode: " none "}), nil, None, "is NONE"},
		{injected(values{annotation.Inject: "False"}), nil, None, "the annotation sidecar.istio.io/inject is false"},
	} {
		plan, err := Settings{Ambient: true, ExcludeNamespaces: []string{"kube-system"}}.Decide(c.pod, c.namespace)
		captures := plan.Capture != rules.Capture{}
		if err != nil || plan.Mode != c.mode || !strings.Contains(plan.Reason, c.reason) || captures == (c.mode == None) {
			t.Errorf("got %+v, %v; want %s because of %q", plan, err, c.mode, c.reason)
		}
	}
}

func TestSelectors(t *testing.T) {
	for text, want := range map[string]Mode{
		`[]`:   None,
		`[{}]`: Ambient,
		`[{"podSelector":{"matchLabels":{"a":"1"}},"namespaceSelector":{"matchLabels":{"a":"1"}}}]`:    None,
		`[{"podSelector":{"matchExpressions":[{"key":"a","operator":"Exists"}]}}]`:                     Ambient,
		`[{"podSelector":{"matchExpressions":[{"key":"a","operator":"DoesNotExist"}]}}]`:               None,
		`[{"podSelector":{"matchExpressions":[{"key":"b","operator":"In","values":[""]}]}}]`:           None,
		`[{"namespaceSelector":{"matchExpressions":[{"key":"a","operator":"NotIn","values":["1"]}]}}]`: Ambient,
	} {
		s := Settings{Ambient: true}
		if err := json.Unmarshal([]byte(text), &s.Selectors); err != nil {
			t.Fatal(err)
		}
		if plan, _ := s.Decide(&Pod{Meta: Meta{Labels: values{"a": "1"}}}, nil); plan.Mode != want {
			t.Errorf("%s gives %s, want %s", text, plan.Mode, want)
		}
	}
}

func TestListsAsPeopleWriteThem(t *testing.T) {
	plan, err := Settings{}.Decide(injected(values{
		annotation.ExcludeOutboundPorts:    " 80 ,,\r\n8000 - 8100,\t80,",
		annotation.ExcludeOutboundIPRanges: "10.1.2.3/8, 192.0.2.7,\nFD00::1/64",
		annotation.IncludeInboundPorts:     "",
		annotation.IncludeOutboundIPRanges: " * ",
	}), nil)
	s := plan.Capture.Sidecar
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprint(s.ExcludeOutboundPorts, s.ExcludeOutboundRanges, s.AllInbound, s.InboundPorts, s.OutboundRanges)
	if want := "[80 8000-8100 80] [10.0.0.0/8 192.0.2.7/32 fd00::/64] false [] [0.0.0.0/0 ::/0]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// Any value is refused by name, or makes rules that it cannot break out of, and that a record can hold.
func FuzzAnnotations(f *testing.F) {
	keys := []string{
		annotation.InterceptionMode, annotation.IncludeInboundPorts, annotation.ExcludeInboundPorts,
		annotation.IncludeOutboundPorts, annotation.ExcludeOutboundPorts, annotation.IncludeOutboundIPRanges,
		annotation.ExcludeOutboundIPRanges, annotation.ExcludeInterfaces, annotation.KubevirtInterfaces,
		annotation.VirtualInterfaces,
	}
	samples := []string{
		"", "*", "TPROXY", "0-65535,80", "::/0, 255.255.255.255", "eth0,eth+", "a\n-F", `a"b`, "::ffff:1.2.3.4/100",
	}
	for i := range keys {
		for _, value := range samples {
			f.Add(uint8(i), value)
		}
	}
	addrs := []netip.Addr{netip.MustParseAddr("fd00::2")}
	f.Fuzz(func(t *testing.T, which uint8, value string) {
		key := keys[int(which)%len(keys)]
		plan, err := Settings{}.Decide(injected(values{key: value}), nil)
		if err != nil {
			if !strings.Contains(err.Error(), key) || plan.Capture.Sidecar != nil {
				t.Fatalf("%v, with the plan %+v", err, plan)
			}
			return
		}
		v4, v6, _ := plan.Capture.Iptables(addrs)
		for line := range strings.Lines(v4 + v6) {
			isRule := strings.HasPrefix(line, "-A ISTIO_") || strings.HasPrefix(line, "-I ")
			if isRule != (strings.Count(line, " -j ") == 1) {
				t.Fatalf("%q is not one rule", line)
			}
		}
		var stored rules.Capture
		data, _ := json.Marshal(plan.Capture)
		err = json.Unmarshal(data, &stored)
		if err != nil || !reflect.DeepEqual(stored, plan.Capture) || stored.Nftables(addrs) != plan.Capture.Nftables(addrs) {
			t.Fatalf("%s does not read back: %v", data, err)
		}
	})
}
