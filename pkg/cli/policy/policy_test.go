package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

func decode[T any](t *testing.T, format string, args ...any) *T {
	t.Helper()
	value := new(T)
	if err := yaml.Unmarshal(fmt.Appendf(nil, format, args...), value); err != nil {
		t.Fatalf("%v in %s", err, fmt.Sprintf(format, args...))
	}
	return value
}

// A scene is a connection from shop/client, through the Service data/db, to port 8080 of data/server.
type scene struct {
	// client and server are keys of podKinds. The default is ambient.
	client, server string
	// These are the insides of the labels of the Service, of its namespace and of the server.
	service, namespace, pod string
	// Each policy is "KIND NAMESPACE SPEC", and is named p0, p1 and so on.
	policies []string
	unread   []Unread
	// byAddress has the client connect to the server's own address.
	byAddress bool
	// root is the root namespace, if that is not "root".
	root string
}

const injected = `sidecar.istio.io/status: "{}"`

var podKinds = map[string]struct{ labels, annotations, container string }{
	"":         {labels: "istio.io/dataplane-mode: ambient,"},
	"outside":  {},
	"gateway":  {container: "{name: istio-proxy}"},
	"sidecar":  {"", injected, "{name: istio-proxy}"},
	"tunnel":   {tunnelLabel + ": http,", injected, "{name: istio-proxy}"},
	"excluded": {"", injected + `, traffic.sidecar.istio.io/excludeInboundPorts: "8080"`, "{name: istio-proxy}"},
}

func podOf(t *testing.T, kind, namespace, name, labels, ip string) (*cluster.Pod, cluster.Explained) {
	k := podKinds[kind]
	pod := decode[cluster.Pod](t, `{metadata: {namespace: %s, name: %s, labels: {app: %[2]s, %s %s}, annotations: {%s}},
		spec: {containers: [{name: app}, %s]}, status: {podIPs: [{ip: %s}]}}`,
		namespace, name, k.labels, labels, k.annotations, k.container, ip)
	settings := mesh.Settings{Ambient: true, OwnNamespace: "mesh", Probe: rules.DefaultProbeSource()}
	plan, err := settings.Decide(&pod.Pod, nil)
	if err != nil {
		t.Fatal(err)
	}
	status := agentapi.PodStatus{Namespace: namespace, Name: name, Mode: plan.Mode, State: agentapi.Captured}
	return pod, cluster.Explained{Pod: agentapi.Explanation{PodStatus: status, Capture: plan.Capture, Addresses: pod.IPs}}
}

func (s scene) judge(t *testing.T) Judged {
	client, ofClient := podOf(t, s.client, "shop", "client", "", "10.0.0.1")
	server, ofServer := podOf(t, s.server, "data", "server", s.pod, "10.0.0.2")
	service := decode[cluster.Service](t,
		"{metadata: {namespace: data, name: db, labels: {%s}}, spec: {clusterIPs: [10.96.0.1]}}", s.service)
	route := explain.Route{To: netip.MustParseAddrPort("10.96.0.1:80"), Service: service}
	backend := explain.Backend{Namespace: "data", Name: "server", To: netip.MustParseAddrPort("10.0.0.2:8080")}
	if s.byAddress {
		route, service = explain.Route{To: backend.To}, nil
	}
	reached := []explain.Reached{{Backend: backend, Explained: ofServer}}
	journey := explain.Follow(ofClient, rules.Connection{}, route, reached)

	c := Cluster{Root: cmp.Or(s.root, "root"), Unread: s.unread, Namespaces: map[string]cluster.Object{
		"shop": *decode[cluster.Object](t, "metadata: {labels: {team: shop}}"),
		"data": *decode[cluster.Object](t, "metadata: {labels: {%s}}", s.namespace),
	}}
	c.Ports = map[string][]corev1.ContainerPort{"data/server": {{Name: "web", ContainerPort: 8080}}}
	for i, text := range s.policies {
		parts := strings.SplitN(text, " ", 3)
		object := fmt.Sprintf("{metadata: {namespace: %s, name: p%d}, spec: {%s}}", parts[1], i, parts[2])
		switch Kind(parts[0]) {
		case Network:
			c.Network = append(c.Network, decode[networkingv1.NetworkPolicy](t, "%s", object))
		case Authorization:
			c.Authorization = append(c.Authorization, decode[IstioPolicy](t, "%s", object))
		case Authentication:
			c.Authentication = append(c.Authentication, decode[IstioPolicy](t, "%s", object))
		}
	}
	return c.Judge(Connection{journey, corev1.ProtocolTCP, client, service, []*cluster.Pod{server}})
}

func (s scene) with(policies ...string) scene {
	s.policies = policies
	return s
}

func TestVerdicts(t *testing.T) {
	in := func(rules string) string {
		return "NetworkPolicy data policyTypes: [Ingress], ingress: [" + rules + "]"
	}
	out := func(rules string) string { return "NetworkPolicy shop policyTypes: [Egress], egress: [" + rules + "]" }
	app := in("{ports: [{port: 8080}]}")
	from := func(peer string) string { return in("{ports: [{port: 15008}], from: [" + peer + "]}") }
	mode := func(namespace, mode string) string {
		return "PeerAuthentication " + namespace + " mtls: {mode: " + mode + "}"
	}
	const selector = ", selector: {matchLabels: {app: server}}"
	port := func(number, mode string) string { return `, portLevelMtls: {"` + number + `": {mode: ` + mode + "}}" }
	strict := mode("root", "STRICT")
	ambient, outside, waypoint := scene{}, scene{client: "outside"}, scene{service: useWaypoint + ": gate"}
	unread := func(kind Kind, namespace string) []Unread { return []Unread{{kind, namespace, "forbidden"}} }
	rootUnread := scene{client: "outside", unread: unread(Authentication, "root")}
	inRoot := scene{client: "outside", root: "data"}
	const otherPods = "{namespaceSelector: {}, podSelector: {matchLabels: {a: b}}}"

	for want, scenes := range map[Outcome]map[string]scene{
		Blocked: {
			"only the application's port":  ambient.with(app),
			"a named port":                 ambient.with(in("{ports: [{port: web}]}")),
			"a range that ends too soon":   ambient.with(in("{ports: [{port: 8000, endPort: 15007}]}")),
			"15008 for UDP":                ambient.with(app, in("{ports: [{port: 15008, protocol: UDP}]}")),
			"egress":                       ambient.with(out("{ports: [{port: web}]}")),
			"15008 for the own namespace":  ambient.with(app, from("{podSelector: {}}")),
			"15008 for other pods":         ambient.with(app, from(otherPods)),
			"15008 but for the client":     ambient.with(app, from("{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.1/32]}}")),
			"15008 for no waypoint":        waypoint.with(app),
			"a sidecar calls ambient":      scene{client: "sidecar"}.with(app),
			"a sidecar that takes HBONE":   scene{server: "tunnel"}.with(app),
			"a strict mesh":                outside.with(strict),
			"a strict sidecar":             scene{client: "outside", server: "sidecar"}.with(strict),
			"UNSET inherits":               outside.with(strict, mode("data", "UNSET"), mode("data", "UNSET")+selector),
			"a strict workload":            outside.with(mode("data", "PERMISSIVE"), mode("data", "STRICT")+selector),
			"a strict port":                outside.with(mode("data", "DISABLE") + selector + port("8080", "STRICT")),
			"the Service's port is no use": outside.with(mode("data", "STRICT") + selector + port("80", "PERMISSIVE")),
			"ports need a selector":        outside.with(mode("data", "STRICT") + port("8080", "PERMISSIVE")),
			"the root ignores selectors":   inRoot.with(mode("data", "STRICT"), mode("data", "DISABLE")+selector),
			"the root does not matter":     rootUnread.with(mode("data", "STRICT")),
		},
		Clear: {
			"an address without STRICT":   {client: "sidecar", server: "sidecar", byAddress: true},
			"an address's excluded port":  scene{client: "sidecar", server: "excluded", byAddress: true}.with(strict),
			"no policy":                   ambient,
			"policies add up":             ambient.with(app, from("{namespaceSelector: {matchLabels: {team: shop}}}")),
			"an address block":            ambient.with(app, from("{ipBlock: {cidr: 10.0.0.0/8}}")),
			"no ports":                    ambient.with(app, in("{}")),
			"all of TCP":                  ambient.with(in("{ports: [{protocol: TCP}]}")),
			"a range":                     ambient.with(in("{ports: [{port: 8000, endPort: 16000}]}")),
			"a denial of everything":      ambient.with(in("")),
			"a policy for other pods":     ambient.with(app + ", podSelector: {matchLabels: {app: other}}"),
			"the server's egress":         ambient.with(strings.Replace(out("{ports: [{port: 8080}]}"), "shop", "data", 1)),
			"two sidecars":                scene{client: "tunnel", server: "tunnel"}.with(app, strict),
			"a sidecar without HBONE":     scene{server: "sidecar"}.with(app),
			"plaintext uses no 15008":     outside.with(app),
			"a server outside the mesh":   scene{client: "outside", server: "outside"}.with(strict),
			"a client in the mesh":        ambient.with(strict),
			"a permissive namespace":      outside.with(strict, mode("data", "PERMISSIVE")),
			"a permissive port":           outside.with(mode("data", "STRICT") + selector + port("8080", "PERMISSIVE")),
			"the client's namespace":      outside.with(mode("shop", "STRICT")),
			"a selector in the root":      outside.with(strict + selector),
			"also for a pod in the root":  inRoot.with(mode("data", "STRICT") + selector),
			"a port that is not captured": scene{client: "outside", server: "excluded"}.with(strict),
		},
		Undecided: {
			"a sidecar's mTLS meets no proxy": {client: "sidecar", server: "excluded"},
			"a sidecar passes an address on":  scene{client: "sidecar", server: "sidecar", byAddress: true}.with(strict),
			"a gateway speaks mTLS":           scene{client: "gateway"}.with(strict),
			"15008 for some waypoint":         waypoint.with(app, from("{podSelector: {}}")),
			"unread NetworkPolicies":          {unread: unread(Network, "data")},
			"an unread namespace's mode":      scene{client: "outside", unread: unread(Authentication, "data")}.with(strict),
		},
	} {
		for name, s := range scenes {
			if got := s.judge(t); got.Verdict.Outcome != want || got.Healthy == (want == Blocked) || got.Verdict.Next == "" {
				t.Errorf("%s: want %s, got %+v", name, want, got.Verdict)
			}
		}
	}
}

func TestPoliciesThatSelectAnEnd(t *testing.T) {
	for policy, want := range map[string]string{
		"NetworkPolicy shop podSelector: {}":                                                "[client] namespace-wide",
		"NetworkPolicy root podSelector: {}":                                                "",
		"AuthorizationPolicy root action: DENY":                                             "[client server] mesh-wide",
		"AuthorizationPolicy data selector: {}":                                             "[server] namespace-wide",
		"AuthorizationPolicy root selector: {matchLabels: {app: server}}":                   "[server] by selector",
		"AuthorizationPolicy data selector: {matchLabels: {app: client}}":                   "",
		"AuthorizationPolicy data targetRefs: [{kind: Service, name: db}]":                  "[Service] by targetRefs",
		"AuthorizationPolicy data targetRefs: [{kind: Service, name: other}]":               "",
		"AuthorizationPolicy data targetRef: {kind: Gateway, name: gate}":                   "[waypoint] by targetRefs",
		"AuthorizationPolicy root targetRefs: [{kind: GatewayClass, name: istio-waypoint}]": "[waypoint] by targetRefs",
		"PeerAuthentication root selector: {matchLabels: {app: server}}":                    "",
	} {
		got := ""
		for _, p := range (scene{service: useWaypoint + ": gate"}).with(policy).judge(t).Policies {
			got += fmt.Sprint(p.Selects, " ", p.Scope)
		}
		if got != want {
			t.Errorf("%s selects %q, want %q", policy, got, want)
		}
	}
}

func TestWaypoints(t *testing.T) {
	const use = useWaypoint + ": "
	for want, s := range map[string]scene{
		"[{data a namespace data }]":   {namespace: use + "a"},
		"[{edge b Service data/db }]":  {namespace: use + "a", service: use + "b, " + useWaypointNamespace + ": edge"},
		"[]":                           {namespace: use + "a", service: use + "none"},
		"[{data c pod data/server it ": {pod: use + "c"},
		"[{data a namespace data this": {namespace: use + "a", client: "outside"},
	} {
		if got := fmt.Sprint(s.judge(t).Waypoints); !strings.HasPrefix(got, want) {
			t.Errorf("%+v gives %s, want %s", s, got, want)
		}
	}
}
