package integration

import (
	"errors"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

func setTaints(n *Node, keys ...string) {
	n.API(n.T, "PATCH", "/api/v1/nodes/"+n.Name, Object{"spec": Object{"taints": noSchedule(keys...)}})
}

func TestTheAgentRemovesStartUpTaintsByDefault(t *testing.T) {
	n := newNode(t)
	limitAgent(n, "--set untaintKey=example.com/mesh")
	setTaints(n, startupTaint, "other", karpenterTaint, istiosTaint, "example.com/mesh")
	agent := n.StartAgent(sidecarOnly, Env{"UNTAINT_KEY": "example.com/mesh"})
	Eventually(t, soon, hasTaints(n.Name, "other"))

	setTaints(n, startupTaint, istiosTaint)
	n.API(t, "DELETE", n.DaemonSet(), nil)
	agent.Stop()
	Must(t, hasTaints(n.Name, istiosTaint)())
}

func TestAnAgentThatMayNotPatchWarnsOnlyOfATaint(t *testing.T) {
	const warning = "cannot remove the node's start-up taint"
	n := newNode(t)
	tainted := cluster.NewNode(t)
	setTaints(tainted, startupTaint)
	n.StartAgent(sidecarOnly)
	tainted.StartAgent(sidecarOnly)
	Eventually(t, 2*afterSweep, func() error { return contains(tainted.Log(), warning) })
	time.Sleep(3 * time.Second)
	Must(t, errors.Join(
		Expect(strings.Count(tainted.Log(), warning) == 1, "the warning is repeated:\n%s", tainted.Log()),
		Expect(!strings.Contains(n.Log(), "taint"), "a node with no taint logs:\n%s", n.Log()),
	))
}

// The test is not parallel, since every install in the cluster would see its DaemonSet.
func TestChartAddsNoTaintThatWouldHoldBackThePrimaryCNI(t *testing.T) {
	n := cluster.NewNode(t)
	const policy = "kind: MutatingAdmissionPolicy"
	install := func(values string) string {
		return Run(t, nil, "", "helm", "install", "istio-cni", chart, "-n", n.Namespace(false), "--dry-run=server",
			"--set", "profile=ambient"+values)
	}
	tolerate := func(toleration Object) {
		pod := Object{"hostNetwork": true, "tolerations": []Object{toleration}}
		n.API(t, "PATCH", "/apis/apps/v1/namespaces/"+n.System+"/daemonsets/primary",
			Object{"spec": Object{"template": Object{"spec": pod}}})
	}
	labels := Object{"app": "primary"}
	template := Object{
		"metadata": Object{"labels": labels}, "spec": Object{"containers": []Object{{"name": "a", "image": "a"}}},
	}
	n.API(t, "POST", "/apis/apps/v1/namespaces/"+n.System+"/daemonsets", Object{
		"metadata": Object{"name": "primary"},
		"spec":     Object{"selector": Object{"matchLabels": labels}, "template": template},
	})
	Must(t, contains(install(""), policy))

	tolerate(Object{"key": "node.kubernetes.io/not-ready", "operator": "Exists"})
	Must(t, chartWith("", "!"+policy, "!startup-taint-image", "off them: "+n.System+"/primary.").check(install("")))
	Must(t, contains(install(",untaintNode=true"), policy))

	// The operator defaults to Equal, and the taint of a node that is not ready has no value.
	tolerate(Object{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"})
	Must(t, chartWith("", "!"+policy).check(install("")))

	tolerate(Object{"effect": "NoSchedule", "operator": "Exists"})
	Must(t, chartWith("", policy, "!Check your values").check(install("")))
}

// The test is not parallel, since no other test's policy may keep the API server watching DaemonSets.
func TestTheTaintPolicyWorksAfterAReinstall(t *testing.T) {
	p := pool{Node: cluster.NewNode(t)}
	p.API(t, "DELETE", p.DaemonSet(), nil)
	p.API(t, "DELETE", "/api/v1/namespaces/"+p.System+"/serviceaccounts/istio-cni", nil)
	t.Cleanup(func() {
		// Other tests install these names, and need the API server to go on watching, so the pair is renamed.
		policy := renderChart(servesPolicy+"--set profile=ambient -s templates/taint.yaml -n "+p.System, "").Stdout
		Run(t, nil, strings.ReplaceAll(policy, "istio-cni-startup-taint", p.System), "kubectl", "create", "-f", "-")
		Run(t, nil, policy, "kubectl", "delete", "-f", "-")
	})
	for range 2 {
		Run(t, nil, "", "helm", "install", "istio-cni", chart, "-n", p.System, "--set", "profile=ambient")
		p.setReady(1)
		p.await(startupTaint)
		Run(t, nil, "", "helm", "uninstall", "istio-cni", "-n", p.System)
		p.await()
		// The API server reads its policies again once a second.
		time.Sleep(2 * time.Second)
	}
}
