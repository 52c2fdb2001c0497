package mesh

import "testing"

func TestWithKeepsTheOtherNetworks(t *testing.T) {
	const entry = `{"name":"istio-cni","namespace":"default"}`
	for before, want := range map[string]string{
		"":                                   "default/istio-cni",
		"macvlan-conf":                       "macvlan-conf,default/istio-cni",
		"a/b@net5, c,\n":                     "a/b@net5, c,default/istio-cni",
		"not-istio-cni":                      "not-istio-cni,default/istio-cni",
		"istio-cni/other":                    "istio-cni/other,default/istio-cni",
		"[]":                                 "[" + entry + "]",
		"[ {\"name\":\"a\",\"ips\":[]}\n]\n": "[ {\"name\":\"a\",\"ips\":[]}," + entry + "\n]\n",
	} {
		got, err := MultusWithPlugin(before)
		if got != want || err != nil || MultusListsPlugin(before) || !MultusListsPlugin(got) {
			t.Errorf("%q became %q, %v; want %q", before, got, err, want)
		}
	}
	for _, listed := range []string{
		"istio-cni", "a, default/istio-cni", " istio-system/istio-cni@net9 ,b", `[{"name":"istio-cni"}]`,
	} {
		if got, err := MultusWithPlugin(listed); got != listed || err != nil {
			t.Errorf("%q became %q, %v", listed, got, err)
		}
	}
	for _, broken := range []string{`[{"name":"a"}`, `{"name":"a"}`, `["a"]`, `"a"`} {
		if got, err := MultusWithPlugin(broken); err == nil {
			t.Errorf("%q became %q", broken, got)
		}
	}
}
