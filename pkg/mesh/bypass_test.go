package mesh

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func TestWhatTakesASidecarsTrafficAroundItsProxy(t *testing.T) {
	const traffic = `"traffic.sidecar.istio.io/`
	const asProxy = `"securityContext": {"runAsUser": 1337}`
	for name, c := range map[string]struct{ annotations, spec, app, want string }{
		"an ordinary pod":    {app: `"securityContext": {"runAsUser": 1000}`},
		"the proxy's uid":    {app: asProxy, want: "uid 1337"},
		"the proxy's gid":    {app: `"securityContext": {"runAsGroup": 1337}`, want: "gid 1337"},
		"inherited":          {spec: asProxy + ",", want: "uid 1337"},
		"overridden by root": {spec: asProxy + ",", app: `"securityContext": {"runAsUser": 0}`},
		"an init container":  {spec: `"initContainers": [{"name": "setup", ` + asProxy + `}],`},
		"one that keeps running": {
			spec: `"initContainers": [{"name": "logs", "restartPolicy": "Always", ` + asProxy + `}],`, want: "logs"},
		"no inbound capture": {annotations: traffic + `includeInboundPorts": "",`},
		"no capture": {
			annotations: traffic + `includeInboundPorts": "",` + traffic + `includeOutboundIPRanges": "",`, want: "no traffic"},
		"its interface excluded": {annotations: traffic + `excludeInterfaces": "eth0",`, want: "no traffic"},
		"by a wildcard":          {annotations: traffic + `excludeInterfaces": "net1,eth+",`, want: "no traffic"},
		"another interface":      {annotations: traffic + `excludeInterfaces": "eth1",`},
		"a second network":       {annotations: traffic + `excludeInterfaces": "eth0", "k8s.v1.cni.cncf.io/networks": "a",`},
		"both halves excluded": {
			annotations: traffic + `includeInboundPorts": "",` + traffic + `excludeOutboundIPRanges": "0.0.0.0/1,128.0.0.0/1",`,
			want:        "no traffic"},
		"one half excluded": {
			annotations: traffic + `includeInboundPorts": "",` + traffic + `excludeOutboundIPRanges": "0.0.0.0/1,10.0.0.0/8",`},
		"the included range excluded": {
			annotations: traffic + `includeInboundPorts": "",` + traffic + `excludeOutboundIPRanges": "10.0.0.0/8",` +
				traffic + `includeOutboundIPRanges": "10.96.0.0/12",`,
			want: "no traffic"},
		"all excluded": {
			annotations: traffic + `includeInboundPorts": "",` + traffic + `excludeOutboundIPRanges": "0.0.0.0/0",`,
			want:        "no traffic"},
	} {
		var pod Pod
		text := fmt.Sprintf(`{"metadata": {"annotations": {%s "sidecar.istio.io/status": "{}"}},
			"spec": {%s "containers": [{%s, "name": "app"}, {"name": "istio-proxy", %s}]}}`,
			c.annotations, c.spec, cmp.Or(c.app, `"image": "app"`), asProxy)
		if err := json.Unmarshal([]byte(text), &pod); err != nil {
			t.Fatal(name, err)
		}
		plan, err := Settings{}.Decide(&pod, nil)
		got := WhyBypassed(&pod, plan.Capture)
		if err != nil || !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s: got %q and %v, want %q", name, got, err, c.want)
		}
		if user := Application(&pod, plan.Capture); (user.UID == 1337) != strings.Contains(got, "uid 1337") {
			t.Errorf("%s: the application runs as %v, and the pod is bypassed because %q", name, user, got)
		}
	}
}
