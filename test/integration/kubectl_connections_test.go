package integration

import (
	"errors"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

// defineIstioKind defines one of Istio's policies until the test ends.
func defineIstioKind(t *testing.T, version, plural, kind string) {
	path := foreignKind{"security.istio.io", version, plural, kind, "Namespaced"}.define(t)
	t.Cleanup(func() {
		cluster.API(t, "DELETE", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/"+plural+".security.istio.io", nil)
		Eventually(t, afterSweep, func() error { return Expect(cluster.Try("GET", path, nil, nil) != nil, "%s stays", kind) })
	})
}

// This test runs alone, since the kinds that it defines would change what others print.
func TestKubectlJudgesAConnection(t *testing.T) {
	n := cluster.NewNode(t)
	_, z, client := meshNode(n)
	shop, v := client.Namespace, newViewer(n)
	app := []Object{{"name": "app", "image": "app", "ports": []Object{{"name": "web", "containerPort": 8080}}}}
	server := n.NewPod(shop, Spec{Labels: Object{"app": "web"}, Fields: Object{"containers": app}}).Add().Run()
	outsider := plainPod(n).Add().Run()
	caller := n.NewPod(shop, Spec{Sidecar: true}).Add().Run()
	excluded := Object{traffic + "excludeInboundPorts": "9090"}
	sidecar := n.NewPod(shop, Spec{Sidecar: true, Labels: Object{"app": "web"}, Annotations: excluded}).Add().Run()
	Eventually(t, soon, enrolled(server, z))
	expose(n, "web", server)
	expose(n, "old", sidecar)
	toWeb := func(from *Pod) Output { return v.run("explain %s --to web.%s:80", from, shop) }
	create := func(version, kind, namespace, name, spec string) {
		Run(t, nil, "apiVersion: "+version+"\nkind: "+kind+"\nmetadata: {name: "+name+"}\nspec: "+spec,
			"kubectl", "create", "-n", namespace, "-f", "-")
	}
	const clear, blocked = "Verdict: clear", "Verdict: blocked"

	Eventually(t, soon, func() error { return says(toWeb(client), 0, clear, "Next: kubectl logs") })
	Must(t, errors.Join(
		says(toWeb(outsider), 0, "Verdict: undecided", "Not checked: PeerAuthentication", "does not have this kind"),
		omits(toWeb(client), "Not seen"),
	))

	const networking = "networking.k8s.io/v1"
	create(networking, "NetworkPolicy", shop, "app-port",
		"{podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: web}, {port: 8080, protocol: UDP}]}]}")
	Must(t, says(toWeb(client), 1, blocked, "NetworkPolicy "+shop+"/app-port allows port 8080 into the server", "15008",
		"Next: kubectl edit networkpolicies.networking.k8s.io -n "+shop+" app-port"))
	create(networking, "NetworkPolicy", shop, "number", "{podSelector: {}, ingress: [{ports: [{port: 8080}]}]}")
	Must(t, says(v.run("explain %s --to old:80", caller), 0, clear, "NetworkPolicy "+shop+"/number"))
	create(networking, "NetworkPolicy", shop, "hbone", "{podSelector: {}, ingress: [{ports: [{port: 15008}]}]}")
	Must(t, says(toWeb(client), 0, clear, shop+"/app-port", shop+"/hbone"))

	defineIstioKind(t, "v1", "authorizationpolicies", "AuthorizationPolicy")
	defineIstioKind(t, "v1beta1", "peerauthentications", "PeerAuthentication")
	create("security.istio.io/v1", "AuthorizationPolicy", shop, "deny",
		"{selector: {matchLabels: {app: web}}, action: DENY, rules: [{}]}")
	Must(t, says(toWeb(client), 0, clear, "AuthorizationPolicy "+shop+"/deny (DENY, by selector) selects the server",
		"Next: kubectl describe authorizationpolicies.security.istio.io -n "+shop+" deny"))

	root := n.Namespace(false)
	n.API(t, "POST", "/api/v1/namespaces/"+n.System+"/configmaps",
		Object{"metadata": Object{"name": "istio"}, "data": Object{"mesh": "rootNamespace: " + root}})
	create("security.istio.io/v1beta1", "PeerAuthentication", root, "default", "{mtls: {mode: STRICT}}")
	Must(t, errors.Join(
		says(toWeb(outsider), 1, blocked, "outside the mesh", "PeerAuthentication "+root+"/default requires mTLS"),
		says(v.run("explain %s --to web.%s:80 -o json", outsider, shop), 1, `"healthy": false`, `"strict-mtls"`, "notSeen"),
		says(toWeb(client), 0, clear, "(STRICT, mesh-wide)"),
		says(v.run("explain %s --to %s:9090", outsider, sidecar), 0, clear),
	))
	create("security.istio.io/v1beta1", "PeerAuthentication", shop, "web",
		`{selector: {matchLabels: {app: web}}, portLevelMtls: {"8080": {mode: PERMISSIVE}}}`)
	Must(t, says(toWeb(outsider), 0, clear, "port 8080 PERMISSIVE"))

	n.API(t, "PATCH", "/api/v1/namespaces/"+shop+"/services/web",
		Object{"metadata": Object{"labels": Object{"istio.io/use-waypoint": "gate"}}})
	Must(t, says(toWeb(client), 0, "Waypoint: "+shop+"/gate, by the label on the Service "+shop+"/web"))

	role := Run(t, nil, "", "kubectl", "get", "clusterrole", v.name, "-o", "json")
	Run(t, nil, strings.ReplaceAll(role, "networkpolicies", "nothing"), "kubectl", "replace", "-f", "-")
	Eventually(t, soon, func() error {
		return says(toWeb(client), 0, "Verdict: undecided", "Not checked: NetworkPolicy in "+shop+": you may not list")
	})
}

func TestStatusFindsProbesThatAreDropped(t *testing.T) {
	n := newNode(t)
	_, z, pod := meshNode(n)
	neighbour := ambientPod(n).Add().Run()
	Eventually(t, soon, enrolled(neighbour, z))
	v := newViewer(n)
	both := func(status int, words ...string) func() error {
		return func() error {
			return errors.Join(
				says(n.Operator("status"), status, words...), says(v.survey("status", pod.Namespace), status, words...))
		}
	}
	const deny = "table ip deny { chain in { type filter hook input priority 0; ip saddr 169.254.7.127 drop; }; }"

	Run(t, pod.NS, deny, "nft", "-f", "-")
	pod.Report(Object{"conditions": []Object{{"type": "Ready", "status": "False"}}})
	Eventually(t, soon, both(0, pod.String(), "look at this pod's NetworkPolicies"))

	Run(t, neighbour.NS, deny, "nft", "-f", "-")
	Must(t, both(1, "health probes do not reach ambient pods, such as "+pod.String())())

	// Now the application is merely unready.
	Run(t, pod.NS, "", "nft", "delete", "table", "ip", "deny")
	Must(t, errors.Join(both(0)(), omits(n.Operator("status"), "health probe")))
}
