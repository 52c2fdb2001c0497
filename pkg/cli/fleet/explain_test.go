package fleet

import (
	"os"
	"path/filepath"
	"testing"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

func TestExplainShowsEachKindOfPodBehindAService(t *testing.T) {
	w, _, b := healthyWorld(t)
	w.Add("pods", `{metadata: {name: old, namespace: shop, labels: {istio.io/dataplane-mode: none}},
		spec: {nodeName: b}, status: {phase: Running, podIPs: [{ip: 10.0.0.4}]}}`)
	old := captured("old")
	old.Mode, old.State, old.Capture = mesh.None, agentapi.Outside, rules.Capture{}
	b.pods = append(b.pods, w.addPod("db2", "b", "10.0.0.3"), old)
	w.serve("b", b)
	w.Add("services", `{metadata: {name: sql, namespace: shop},
		spec: {clusterIPs: [10.96.0.7], ports: [{name: pg, protocol: TCP, port: 5432}]}}`)
	w.Add("endpointslices", `{metadata: {name: sql-1, namespace: shop, labels: {kubernetes.io/service-name: sql}},
		ports: [{name: pg, port: 6543}], endpoints: [
		{addresses: [10.0.0.2], targetRef: {kind: Pod, namespace: shop, name: db}},
		{addresses: [10.0.0.9], targetRef: {kind: Pod, namespace: shop, name: gone}},
		{addresses: [10.0.0.3], targetRef: {kind: Pod, namespace: shop, name: db2}},
		{addresses: [10.0.0.4], targetRef: {kind: Pod, namespace: shop, name: old}}]}`)

	for _, target := range []string{"sql.shop:5432", "sql:pg", "sql.shop.svc.cluster.local:5432", "10.96.0.7:5432"} {
		w.expect("explain shop/cart --to "+target, 0,
			"Client: shop/cart Service: sql.shop To: 10.96.0.7:5432", "Lands on: 15001",
			"Server: shop/db, shop/db2 Port: 6543 Mode: ambient", "Lands on: 15008",
			"Server: shop/old Port: 6543 Mode: none", "Lands on: its target, directly",
			"shop/gone is a pod that has gone", "Verdict: clear")
	}
	for _, target := range []string{"shop/db:80", "10.0.0.2:80"} {
		w.expect("explain old --to "+target, 0, "To: 10.0.0.2:80", "Server: shop/db", "Lands on: 15006", "!15008,")
	}
	w.expect("explain cart --to 192.0.2.1:443", 0, "only the client is traced", "!Server:")
	w.expect("explain cart --to sql:80", 2, "it has 5432/TCP")
	w.expect("explain cart --to sql:pg -o nftables", 2, "leave out --to")

	w.serve("b", nil)
	w.expect("explain cart --to sql:pg", 1, "State: unknown", "Would land on: 15008", "by the API alone")
	for _, name := range []string{"db", "db2", "old"} {
		w.Delete("pods", name)
	}
	w.expect("explain cart --to sql:pg", 1, "no ready endpoint")
}

func TestExplainOnePod(t *testing.T) {
	w, _, _ := healthyWorld(t)
	w.Add("pods", `{metadata: {name: new, namespace: shop}, status: {phase: Pending}}`)
	w.Add("pods", `{metadata: {name: job, namespace: shop}, spec: {nodeName: a}, status: {phase: Succeeded}}`)
	w.expect("explain cart", 0, "Pod: shop/cart Mode: ambient", "State: captured", "redirect to port 15001")
	w.expect("explain cart -o nftables", 0, "table inet istio-cni")
	w.expect("explain cart -n istio-system", 2, "no pod istio-system/cart")
	w.expect("explain new", 0, "State: waiting", "has no node yet")
	w.expect("explain job", 2, "has finished")
}

func TestManifestsNeedNoCluster(t *testing.T) {
	w := newWorld(t)
	w.Forbid("daemonsets")
	path := filepath.Join(t.TempDir(), "pod.yaml")
	pod := `kind: Pod
metadata:
  name: cart
  labels: {istio.io/dataplane-mode: ambient}
spec:
  containers: [{name: app}]
`
	if err := os.WriteFile(path, []byte(pod), 0o600); err != nil {
		t.Fatal(err)
	}
	w.expect("explain -f "+path, 0, "Pod: shop/cart Mode: ambient")
	w.expect("explain -n other -f "+path, 0, "Pod: other/cart")
	w.expect("explain -o name -f "+path, 2, "-o name is for pods in a cluster")
	w.expect("annotate -f "+path, 0, "default/istio-cni")
}
