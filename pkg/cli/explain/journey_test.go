package explain

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

func TestParseTarget(t *testing.T) {
	for text, want := range map[string]Target{
		"10.0.0.1:80":                   {Addr: netip.MustParseAddr("10.0.0.1"), Port: 80},
		"[::ffff:10.0.0.1]:80":          {Addr: netip.MustParseAddr("10.0.0.1"), Port: 80},
		"[fd00::1]:80":                  {Addr: netip.MustParseAddr("fd00::1"), Port: 80},
		"data/db-0:5432":                {Namespace: "data", Pod: "db-0", Port: 5432},
		"db:pg":                         {Namespace: "shop", Service: "db", PortName: "pg"},
		"db.data:5432":                  {Namespace: "data", Service: "db", Port: 5432},
		"DB.data:5432\r":                {Namespace: "data", Service: "db", Port: 5432},
		"db.data.svc.cluster.local.:80": {Namespace: "data", Service: "db", Port: 80},
	} {
		if got, err := ParseTarget(text, "shop"); got != want || err != nil {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{
		"", "db", "db:", ":80", "db:0", "db:65536", "db:-1", "10.0.0.1:0", "fd00::1:80", "/db:80", "data/db:pg",
		"db..data:80", "www.example.com:443", "http://db:80",
	} {
		if got, err := ParseTarget(text, "shop"); err == nil {
			t.Errorf("%q gives %+v", text, got)
		}
	}
}

func TestServiceRoutes(t *testing.T) {
	const dualStack = `clusterIPs: [10.96.0.1, "fd96::1"]`
	const ports = ", ports: [{name: web, protocol: TCP, port: 80}, {name: dns, protocol: UDP, port: 53}]"
	endpoint := func(ip, more string) string {
		return fmt.Sprintf(`{addresses: ["%s"], targetRef: {kind: Pod, namespace: shop, name: p}, %s}`, ip, more)
	}
	slice := func(endpoints ...string) *cluster.EndpointSlice {
		text := `{ports: [{name: web, port: 8080}], endpoints: [` + strings.Join(endpoints, ",") + `]}`
		return decode[cluster.EndpointSlice](t, text)
	}
	all := []*cluster.EndpointSlice{
		slice(endpoint("10.0.0.1", ""), endpoint("10.0.0.2", "conditions: {ready: false}")),
		slice(endpoint("10.0.0.1", ""), "{addresses: [192.0.2.1]}"),
		slice(endpoint("fd00::1", "")),
	}
	for _, c := range []struct {
		spec, client string
		port         uint16
		want         string
	}{
		{dualStack + ports, "10.0.0.9", 80, "10.96.0.1:80 [{shop p 10.0.0.1:8080}] [endpoints that"},
		{dualStack + ports, "fd00::9", 80, "[fd96::1]:80 [{shop p [fd00::1]:8080}] []"},
		{"clusterIPs: [None]" + ports, "10.0.0.9", 80, "10.0.0.1:80 [{shop p 10.0.0.1:80}] [the Service is headless"},
		{"clusterIPs: [None]", "10.0.0.9", 99, "10.0.0.1:99 [{shop p 10.0.0.1:99}]"},
		{"clusterIPs: [10.96.0.1]" + ports, "10.0.0.9", 53, "no such TCP port; it has 80/TCP, 53/UDP"},
		{"externalName: db.example", "10.0.0.9", 80, "another name for db.example"},
	} {
		route, err := ServiceQuery{
			Service: decode[cluster.Service](t, "spec: {"+c.spec+"}"), Slices: all,
			Target: Target{Port: c.port}, Protocol: "TCP", Client: []netip.Addr{netip.MustParseAddr(c.client)},
		}.Route()
		if got := fmt.Sprint(route.To, route.Backends, route.Notes, err); !strings.Contains(got, c.want) {
			t.Errorf("%+v gives %s", c, got)
		}
	}
}

// decode reads an object as the API server would send it.
func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.Unmarshal([]byte(text), value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// podYAML holds the insides of a pod's YAML mappings.
type podYAML struct{ Labels, Annotations string }

func explained(t *testing.T, pod podYAML, state agentapi.State) cluster.Explained {
	p := decode[cluster.Pod](t, `{metadata: {labels: {`+pod.Labels+`}, annotations: {`+pod.Annotations+`}},
		spec: {containers: [{name: app}, {name: istio-proxy}]}, status: {podIPs: [{ip: 10.0.0.1}]}}`)
	plan, err := mesh.Settings{Ambient: true, OwnNamespace: "mesh", Probe: rules.DefaultProbeSource()}.Decide(&p.Pod, nil)
	if err != nil {
		t.Fatal(err)
	}
	status := agentapi.PodStatus{Mode: plan.Mode, State: state}
	return cluster.Explained{Pod: agentapi.Explanation{
		PodStatus: status, Capture: plan.Capture, Addresses: p.IPs, Annotations: p.Annotations,
	}}
}

func TestFollowTracesBothEnds(t *testing.T) {
	const excludes = `sidecar.istio.io/status: "{}", traffic.sidecar.istio.io/exclude`
	ambient := podYAML{Labels: "istio.io/dataplane-mode: ambient"}
	to := netip.MustParseAddrPort("10.0.0.1:8080")
	var backends []Reached
	for i, pod := range []cluster.Explained{
		explained(t, ambient, agentapi.Captured),
		explained(t, podYAML{Annotations: excludes + `InboundPorts: "8080"`}, agentapi.Captured),
		explained(t, ambient, agentapi.Captured),
		explained(t, ambient, agentapi.Uncaptured),
	} {
		backends = append(backends, Reached{Backend: Backend{"shop", fmt.Sprint(i), to}, Explained: pod})
	}
	bypassing := podYAML{Annotations: excludes + `OutboundPorts: "80"`}
	for client, want := range map[podYAML]string{
		ambient:   "15001; [shop/0 shop/2] 15006 true true; [shop/1] 0 false true; [shop/3] 15006 false false",
		bypassing: "0; [shop/0 shop/2] 15006 false true; [shop/1] 0 false true; [shop/3] 15006 false false",
	} {
		route := Route{To: netip.MustParseAddrPort("10.96.0.1:80")}
		j := Follow(explained(t, client, agentapi.Captured), rules.Connection{}, route, backends)
		got := fmt.Sprint(j.Client.Connection.Port)
		for _, server := range j.Servers {
			got += fmt.Sprint("; ", server.Pods, server.Connection.Port, server.HBONE, server.Certain())
		}
		if got != want || j.Healthy {
			t.Errorf("%+v gives %s, and healthy is %v", client, got, j.Healthy)
		}
	}
}

func TestConnectionsThatNeverReachTheServersProxy(t *testing.T) {
	server := explained(t, podYAML{Labels: "istio.io/dataplane-mode: ambient"}, agentapi.Captured)
	route := Route{To: netip.MustParseAddrPort("10.0.0.1:8080")}
	backend := Reached{Backend: Backend{"shop", "cart", route.To}, Explained: server}
	if j := Follow(server, rules.Connection{}, route, []Reached{backend}); len(j.Servers) > 0 {
		t.Errorf("a pod's call to itself arrives as %+v", j.Servers[0].Connection)
	}

	onHost := cluster.Explained{Pod: agentapi.Explanation{PodStatus: agentapi.PodStatus{Mode: mesh.None}}}
	for fromItsNode, want := range map[bool]uint16{true: 0, false: InboundPort} {
		backend.FromItsNode = fromItsNode
		if got := Follow(onHost, rules.Connection{}, route, []Reached{backend}).Servers[0].Connection; got.Port != want {
			t.Errorf("from its own node: %t; it lands as %+v", fromItsNode, got)
		}
	}
	backend.FromItsNode = true
	j := Follow(onHost, rules.Connection{UID: 101}, route, []Reached{backend})
	if got := j.Servers[0].Connection; got.Port != InboundPort {
		t.Errorf("from another user of its own node, it lands as %+v", got)
	}
}
