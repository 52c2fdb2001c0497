package integration

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

const (
	startupTaint   = "startup-taint.cluster-autoscaler.kubernetes.io/istio-cni"
	karpenterTaint = "readiness.k8s.io/istio-cni"
	istiosTaint    = "cni.istio.io/not-ready"
	servesPolicy   = "--api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy "
)

func noSchedule(keys ...string) (taints []Object) {
	for _, key := range keys {
		taints = append(taints, Object{"key": key, "effect": "NoSchedule"})
	}
	return taints
}

type taintedNode struct {
	Spec struct{ Taints []struct{ Key string } }
}

// keys leaves out the taint that the API server gives every new node.
func (n taintedNode) keys() string {
	var keys []string
	for _, taint := range n.Spec.Taints {
		if taint.Key != "node.kubernetes.io/not-ready" {
			keys = append(keys, taint.Key)
		}
	}
	return strings.Join(keys, " ")
}

func hasTaints(node string, keys ...string) func() error {
	return func() error {
		var got taintedNode
		err := cluster.Try("GET", "/api/v1/nodes/"+node, nil, &got)
		return errors.Join(err, Expect(got.keys() == strings.Join(keys, " "), "the taints are %q", got.keys()))
	}
}

// A pool is a release of the chart that selects only the nodes of one test, since tests share the cluster.
type pool struct{ *Node }

func newPool(n *Node, values string) pool {
	render := func(template string) string {
		out := renderChart(servesPolicy+"-f - --set profile=ambient,nodeSelector.pool="+n.Name+
			" -n "+n.System+" -s templates/"+template, values)
		Must(n.T, Expect(out.Status == 0, "%s", out.Stderr))
		return out.Stdout
	}
	p := pool{n}
	policy := strings.ReplaceAll(render("taint.yaml"), "istio-cni-startup-taint", n.System)
	// Each policy takes the taint off the nodes that it does not select, so it must not see those of other tests.
	policy = strings.Replace(policy, "  matchConstraints:\n",
		"  matchConstraints:\n    objectSelector: {matchLabels: {test: "+n.Name+"}}\n", 1)
	Run(n.T, nil, render("daemonset.yaml"), "kubectl", "replace", "-f", "-")
	p.setReady(1)
	Run(n.T, nil, policy, "kubectl", "create", "--validate=strict", "-f", "-")
	return p
}

func (p pool) setReady(agents int) {
	p.API(p.T, "PATCH", p.DaemonSet()+"/status", Object{"status": Object{"numberReady": agents}})
}

func (p pool) manifest(labels Object, taints []Object) Object {
	all := Object{"kubernetes.io/os": "linux", "pool": p.Name, "test": p.Name}
	maps.Copy(all, labels)
	return Object{"metadata": Object{"name": p.Name + "-new", "labels": all}, "spec": Object{"taints": taints}}
}

// registers checks the taints that a new node would get.
func (p pool) registers(labels Object, taints []Object, want ...string) error {
	var got taintedNode
	err := p.Try("POST", "/api/v1/nodes?dryRun=All", p.manifest(labels, taints), &got)
	return errors.Join(err, Expect(got.keys() == strings.Join(want, " "),
		"a node with %v and %v gets %q, want %q", labels, taints, got.keys(), want))
}

func (p pool) await(want ...string) {
	p.T.Helper()
	Eventually(p.T, afterSweep, func() error { return p.registers(nil, nil, want...) })
}

func TestANewNodeIsTaintedIfItWillGetAnAgent(t *testing.T) {
	p := newPool(newNode(t), "nodeSelector: {kubernetes.io/os: null}")
	p.await(startupTaint)
	const unregistered, virtual = "karpenter.sh/unregistered", "virtual-kubelet.io/provider"
	Must(t, errors.Join(
		p.registers(nil, noSchedule("dedicated"), "dedicated", startupTaint),
		p.registers(nil, noSchedule(startupTaint), startupTaint),
		p.registers(Object{"karpenter.sh/nodepool": "a"}, nil, karpenterTaint),
		p.registers(nil, noSchedule(unregistered), unregistered, karpenterTaint),
		p.registers(Object{"pool": "other"}, nil),
		p.registers(Object{"kubernetes.io/os": "windows"}, nil),
		p.registers(Object{"eks.amazonaws.com/compute-type": "fargate"}, nil),
		p.registers(Object{"type": "virtual-kubelet"}, nil),
		p.registers(nil, noSchedule(virtual), virtual),
	))
}

func TestTheTaintFollowsTheDaemonSetsPlacement(t *testing.T) {
	const key, uninitialized = "example.com/mesh", "node.cloudprovider.kubernetes.io/uninitialized"
	n := newNode(t)
	p := newPool(n, `
untaintKey: example.com/mesh
tolerations: [{key: team, value: shop}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: mesh, operator: NotIn, values: ["off"]}, {key: gpu, operator: DoesNotExist}]
        - matchExpressions: [{key: gpu, operator: Gt, values: ["4"]}, {key: zone, operator: In, values: [a]}]
        - matchExpressions: [{key: named, operator: Exists}]
          matchFields: [{key: metadata.name, operator: In, values: [`+n.Name+`-new]}]
`)
	p.await(key)
	team := func(name string) []Object { return []Object{{"key": "team", "value": name, "effect": "NoSchedule"}} }
	Must(t, errors.Join(
		p.registers(Object{"karpenter.sh/nodepool": "a", "mesh": "on"}, nil, key),
		p.registers(Object{"mesh": "off"}, nil),
		p.registers(Object{"mesh": "off", "named": ""}, nil, key),
		p.registers(Object{"gpu": "8", "zone": "a"}, nil, key),
		p.registers(Object{"gpu": "8", "zone": "b"}, nil),
		p.registers(Object{"gpu": "2", "zone": "a"}, nil),
		p.registers(Object{"gpu": "many", "zone": "a"}, nil),
		p.registers(nil, team("shop"), "team", key),
		p.registers(nil, team("bank"), "team"),
		p.registers(nil, noSchedule(uninitialized), uninitialized, key),
	))

	name := p.API(t, "POST", "/api/v1/nodes", p.manifest(nil, team("shop"))).Name
	p.API(t, "PATCH", "/api/v1/nodes/"+name, Object{"metadata": Object{"labels": Object{"zone": "b"}}})
	Must(t, hasTaints(name, "team", key)())
	p.API(t, "PATCH", "/api/v1/nodes/"+name, Object{"metadata": Object{"labels": Object{"mesh": "off"}}})
	Must(t, hasTaints(name, "team")())
}

func TestTheTaintPolicyIsHarmlessWithoutOurAgent(t *testing.T) {
	const annotation = "istio-cni/startup-taint-image"
	subtests(t, map[string]func(pool){
		"no agent is ready": func(p pool) { p.setReady(0) },
		"deleted":           func(p pool) { p.API(p.T, "DELETE", p.DaemonSet(), nil) },
		"being deleted": func(p pool) {
			p.API(p.T, "DELETE", p.DaemonSet(), Object{"propagationPolicy": "Foreground"})
		},
		"another chart": func(p pool) {
			p.API(p.T, "PATCH", p.DaemonSet(), Object{"metadata": Object{"annotations": Object{annotation: nil}}})
		},
		"another image": func(p pool) {
			Run(p.T, nil, "", "kubectl", "set", "image", "-n", p.System, "ds/istio-cni-node", "install-cni=other")
		},
	}, func(_ *testing.T, n *Node, change func(pool)) {
		p := newPool(n, "")
		p.await(startupTaint)
		change(p)
		p.await()
	})
}

// limitAgent gives the node's agent the chart's right to patch nodes, and the policy that narrows it.
func limitAgent(n *Node, flags string) {
	policy := renderChart(flags+" -s templates/untaint.yaml -n "+n.System, "").Stdout
	Run(n.T, nil, strings.ReplaceAll(policy, "istio-cni-untaint", n.System), "kubectl", "create", "-f", "-")
	n.Grant(Rule("", "nodes", "patch"))
	Eventually(n.T, afterSweep, func() error {
		return says(Command(nil, nil, "", "kubectl", "label", "node", n.Name, "a=b", "--dry-run=server",
			"--as", "system:serviceaccount:"+n.System+":istio-cni"), 1, "nothing of a node but its taints")
	})
}

func TestTheAgentMayOnlyUntaintItsOwnNode(t *testing.T) {
	n := newNode(t)
	other := cluster.NewNode(t)
	all := noSchedule("other", startupTaint, karpenterTaint, istiosTaint, "example.com/mesh")
	for _, node := range []*Node{n, other} {
		n.API(t, "PATCH", "/api/v1/nodes/"+node.Name,
			Object{"metadata": Object{"labels": Object{"zone": "a"}}, "spec": Object{"taints": all}})
	}
	limitAgent(n, "--set untaintKey=example.com/mesh")
	pod := runningPod(n, "agent", Spec{Fields: Object{"serviceAccountName": "istio-cni"}})
	token := func(flags ...string) string {
		command := append([]string{"kubectl", "create", "token", "istio-cni", "-n", n.System}, flags...)
		return strings.TrimSpace(Run(t, nil, "", command...))
	}
	bound := token("--bound-object-kind=Pod", "--bound-object-name="+pod)
	patch := func(token string, node *Node, part string, fields Object) Output {
		return Command(nil, nil, "", "kubectl", "--token", token, "patch", "node", node.Name,
			"--type=merge", "-p", JSON(Object{part: fields}))
	}
	untaintWith := func(metadata Object) Output {
		return Command(nil, nil, "", "kubectl", "--token", bound, "patch", "node", n.Name,
			"--type=merge", "-p", JSON(Object{"metadata": metadata, "spec": Object{"taints": all[:3]}}))
	}
	owner := []Object{{"apiVersion": "v1", "kind": "Namespace", "name": "a", "uid": "a"}}
	evicting := []Object{all[0], {"key": startupTaint, "effect": "NoExecute"}}
	const notTaints, notRemoval = "nothing of a node but its taints", "only remove start-up taints"
	Must(t, errors.Join(
		says(patch(bound, other, "spec", Object{"taints": all[:1]}), 1, "only its own node"),
		says(patch(bound, n, "spec", Object{"unschedulable": true}), 1, notTaints),
		says(patch(bound, n, "spec", Object{"providerID": "a://b"}), 1, notTaints),
		says(patch(bound, n, "metadata", Object{"labels": nil}), 1, notTaints),
		says(patch(bound, n, "metadata", Object{"labels": Object{"zone": "b"}}), 1, notTaints),
		says(patch(bound, n, "metadata", Object{"annotations": Object{"a": "b"}}), 1, notTaints),
		says(patch(bound, n, "metadata", Object{"finalizers": []string{"a.example/b"}}), 1, notTaints),
		says(patch(bound, n, "metadata", Object{"ownerReferences": owner}), 1, notTaints),
		says(patch(bound, n, "spec", Object{"taints": nil}), 1, notRemoval),
		says(patch(bound, n, "spec", Object{"taints": evicting}), 1, notRemoval),
		says(patch(bound, n, "spec", Object{"taints": noSchedule("other", "new")}), 1, notRemoval),
		says(untaintWith(Object{"labels": Object{"zone": "b"}}), 1, notTaints),
		// A mutating webhook may annotate each update, and must not keep the node tainted.
		says(untaintWith(Object{"annotations": Object{"changed-by": "istio-cni"}}), 0),
		says(patch(bound, n, "spec", Object{"taints": all[:2]}), 0),
		// This token names no node, as on a Kubernetes 1.30 without that feature.
		says(patch(token(), n, "spec", Object{"taints": all[:1]}), 0),
		hasTaints(n.Name, "other")(),
	))
}

func TestAViewerForwardsOnlyToAgents(t *testing.T) {
	n := newNode(t)
	v := newViewer(n)
	istiod := runningPod(n, "istiod", Spec{})
	// Admission comes before the upgrade, so a request that passes it is refused for being no upgrade.
	forward := func(user, pod, want string) (err error) {
		path := fmt.Sprintf("/api/v1/namespaces/%s/pods/%s/portforward", n.System, pod)
		for _, verb := range []string{"get", "create -f -"} {
			command := strings.Fields("kubectl " + verb + " --raw " + path + " --as " + user)
			err = errors.Join(err, says(Command(nil, nil, "", command...), 1, want))
		}
		return err
	}
	const passes, denied = "Upgrade request required", "only to the pods of istio-cni-node"
	Eventually(t, afterSweep, func() error { return forward(v.name, istiod, denied) })
	Must(t, forward(v.name, "istio-cni-node-"+n.Name, passes))
	Must(t, forward(v.name, runningPod(n, "istio-cni-node-history-pruner-1-a", Spec{}), denied))
	Must(t, forward("admin --as-group system:masters", istiod, passes))
	for _, websockets := range []string{"true", "false"} {
		Must(t, says(Command(nil, nil, "", "env", "KUBECTL_PORT_FORWARD_WEBSOCKETS="+websockets, "timeout", "20",
			"kubectl", "port-forward", "-n", n.System, istiod, ":80", "--as", v.name), 1, denied))
	}

	for _, command := range []string{
		"create role debug --verb get,create --resource pods/portforward",
		"create rolebinding debug --role debug --user " + v.name,
	} {
		Run(t, nil, "", strings.Fields("kubectl -n "+n.System+" "+command)...)
	}
	Eventually(t, soon, func() error { return forward(v.name, istiod, passes) })
	// RBAC visits bindings in no fixed order, which must not matter.
	for range 5 {
		Must(t, forward(v.name, istiod, passes))
	}
}

// runningPod puts a pod beside the agent, in the API alone, and returns its name.
func runningPod(n *Node, name string, spec Spec) string {
	manifest := spec.Manifest()
	manifest["metadata"].(Object)["name"] = name
	n.API(n.T, "PATCH", n.Schedule(n.System, manifest).Path()+"/status", Object{"status": Object{"phase": "Running"}})
	return name
}
