package integration

import (
	"errors"
	"os"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

const ourImage = "hub.example:5000/mesh/install-cni:1.0"

func TestTheNodeIsHandedBackToAnotherRepositoryAlone(t *testing.T) {
	subtests(t, map[string]string{
		"another repository": "hub.example:5000/istio/install-cni:1.0",
		"a new tag":          "hub.example:5000/mesh/install-cni:1.1",
		"a digest":           "hub.example:5000/mesh/install-cni@sha256:" + strings.Repeat("a", 64),
	}, func(t *testing.T, n *Node, next string) {
		_, inPod := n.AgentPod(ourImage)
		agent, z, ambient := meshNode(n, inPod, Env{"ISTIO_OWNED_CNI_CONFIG": "false"})
		sidecar := sidecarPod(n, nil).Add().Run()
		state := func() string { return netState(t, n.NS) + netState(t, ambient.NS) + netState(t, sidecar.NS) }
		before := state()

		n.SetImage(next)
		traffic := watchTraffic(t, ambient, Ambient)
		agent.Stop()
		traffic.end()
		Must(t, errors.Join(n.Installed(), enrolled(ambient, z)(), sidecar.Is(Sidecar)))
		if !strings.Contains(next, "/istio/") {
			Must(t, Expect(state() == before, "an upgrade changed the rules to\n%s", state()))
			return
		}
		Must(t, errors.Join(
			contains(netState(t, n.NS), "ISTIO_POSTRT", "istio-inpod-probes-v4 "+ambient.IPs[0].String()),
			contains(netState(t, ambient.NS), "ISTIO_PRERT", "32764:", "lookup 100"),
			contains(netState(t, sidecar.NS), "ISTIO_OUTPUT"),
			Expect(!strings.Contains(state(), "table inet"), "a table of ours stays:\n%s", state())))

		// Coming back is no gap either.
		agent = n.StartAgent(inPod)
		Eventually(t, soon, shows(agent, ambient, agentapi.Captured))
		Must(t, Expect(ambient.Events() == nil && sidecar.Events() == nil, "%q %q", ambient.Events(), sidecar.Events()))
	})
}

func TestAnEvictionByATaintUninstallsUnlessItIsTolerated(t *testing.T) {
	subtests(t, map[string][]Object{
		"not tolerated":  {{"key": "dedicated", "value": "web"}},
		"tolerated":      {{"key": "dedicated", "value": "db"}},
		"tolerating all": {{"operator": "Exists"}},
	}, func(t *testing.T, n *Node, tolerations []Object) {
		_, inPod := n.AgentPod(ourImage)
		agent := n.StartAgent(inPod)
		template := Object{"spec": Object{"tolerations": tolerations}}
		n.API(t, "PATCH", n.DaemonSet(), Object{"spec": Object{"template": template}})
		taint := Object{"key": "dedicated", "value": "db", "effect": "NoExecute"}
		n.API(t, "PATCH", "/api/v1/nodes/"+n.Name, Object{"spec": Object{"taints": []Object{taint}}})
		agent.Stop()
		evicted := tolerations[0]["value"] == "web"
		Must(t, Expect((Read(n.Conflist) == Primary) == evicted, "the conflist is %s", Read(n.Conflist)))
	})
}

// All of these end the agent's token. What became of its own pod tells them apart.
func TestADeadTokenIsAnUninstallOnlyIfThePodIsTerminating(t *testing.T) {
	const uninstall = "?gracePeriodSeconds=30"
	cases := map[string]string{
		"force-deleted pod": "?gracePeriodSeconds=0", "helm uninstall": uninstall, "a new account, and a shutdown": "",
	}
	subtests(t, cases, func(t *testing.T, n *Node, deletion string) {
		ownPod, inPod := n.AgentPod(ourImage)
		agent := n.StartAgent(inPod)
		token := Read(n.Root + "/run/secrets/kubernetes.io/serviceaccount/token")
		if deletion != "" {
			n.API(t, "DELETE", ownPod+deletion, nil)
		}
		n.API(t, "DELETE", "/api/v1/namespaces/"+n.System+"/serviceaccounts/istio-cni", nil)
		Eventually(t, 2*afterSweep, func() error {
			out := Command(nil, nil, "", "kubectl", "--token", token, "get", "--raw", n.DaemonSet())
			return contains(out.Stderr, "Unauthorized")
		})
		agent.Stop()
		Must(t, Expect((n.Installed() != nil) == (deletion == uninstall), "the conflist is %s", Read(n.Conflist)))
	})
}

func TestUninstallCleansUpAfterADeadAgent(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		uninstall := func(envs ...Env) int {
			return n.LaunchCommand([]string{"uninstall"}, append(envs, backend)...).Wait()
		}
		agent, z, staying := meshNode(n, backend)
		ended := ambientPod(n).Add().Run()
		Must(t, errors.Join(Expect(uninstall() == 2, "it ran beside an agent"), n.Installed()))
		Must(t, contains(n.Log(), "an agent is running on this node"))

		agent.Kill()
		n.CutAPI()
		ended.DestroySandbox()
		Must(t, Expect(uninstall() == 0, "it failed"))
		_, socketErr := os.Stat(n.ZtunnelSocket())
		host := netState(t, n.NS)
		Must(t, errors.Join(unchanged(n.Conflist, Primary), staying.Is(Ambient), staying.ServedBy(z),
			Expect(socketErr != nil && !strings.Contains(host, ended.IPs[0].String()), "something is left:\n%s", host)))

		Must(t, Expect(uninstall(Env{"RELEASE_PODS_ON_UNINSTALL": "true"}) == 0, "it failed"))
		host = netState(t, n.NS)
		records, _ := os.ReadDir(n.RunDir + "/sandboxes")
		Must(t, staying.Is(Free))
		Must(t, Expect(len(records) == 0, "the records %v are left", records))
		Must(t, Expect(!strings.Contains(host, "169.254.7.127"), "the node still has\n%s", host))
	})
}

func TestUninstallWaitsForTheAgentToGo(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent(Env{"HEALTH_PORT": "8000"})
	waiting := n.LaunchCommand([]string{"uninstall", "--wait"}, Env{"HEALTH_PORT": "8001"})
	Eventually(t, soon, func() error { return contains(n.Log(), "cannot uninstall yet") })
	Must(t, n.Installed())
	agent.Kill()
	Eventually(t, afterSweep, func() error { return contains(n.Log(), "msg=uninstalled") })
	Must(t, errors.Join(unchanged(n.Conflist, Primary), Expect(!waiting.Exited(), "a DaemonSet would restart it")))
	waiting.Stop()
}

func TestAStaleEntryPassesPodsOnlyAfterAnUninstall(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, _, old := meshNode(n, backend)
		stale := n.Config()
		uninstall(n, agent)
		n.CutAPI()
		pod := ambientPod(n)
		pod.Must(Call{Config: stale})
		Must(t, pod.Is(Free))

		// CRI-O ends a pod through the config that it was added with.
		old.Must(Call{Verb: "DEL", Config: stale})
		old.DestroySandbox()
		pod.IPs = old.IPs
		Must(t, pod.NewSandbox().Is(Free))

		n.RestoreAPI()
		n.StartAgent(backend).Kill()
		refused(t, ambientPod(n).Call(Call{Config: stale}), 11, "needs the agent")
	})
}

func TestSwitchingAmbientOffWarnsEachPod(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	agent.Stop()
	Must(t, z.Stop())
	allow := n.RefusePatches(pod)
	agent = n.StartAgent(sidecarOnly)
	Eventually(t, soon, is(pod, Free))
	Eventually(t, soon, hasEvent(pod, "Released", "Ambient mode is off"))
	Eventually(t, soon, shows(agent, pod, agentapi.Unserved, "cannot be removed"))
	finding(t, n, "annotation", pod.String())
	allow()
	Eventually(t, 2*afterSweep, func() error { return pod.Annotated(false) })
}
