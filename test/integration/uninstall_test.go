package integration

import (
	"errors"
	"os"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

func uninstall(n *Node, a *Agent) {
	n.API(n.T, "DELETE", n.DaemonSet(), nil)
	a.Stop()
}

func TestUninstallRestoresTheDirectoryExactly(t *testing.T) {
	type layout struct {
		file, text string
		env        Env
	}
	const single = "{\r\n\t\"cniVersion\": \"0.4.0\", \"name\": \"pods\", \"type\": \"bridge\"\r\n}"
	ownedAndNamed := Env{"ISTIO_OWNED_CNI_CONFIG": "true", "ISTIO_OWNED_CNI_CONF_FILENAME": "01-x.conflist"}
	subtests(t, map[string]layout{
		"conflist":     {"05-a.conflist", strings.ReplaceAll(Primary, "\n", "\r\n"), nil},
		"single conf":  {"05-a.conf", single, nil},
		"json":         {"05-a.json", single, nil},
		"owned copy":   {"05-a.conflist", Primary, Env{"ISTIO_OWNED_CNI_CONFIG": "true"}},
		"owned single": {"05-a.conf", single, ownedAndNamed},
		"drop-in":      {"05-a.conflist", Primary, Env{"CNI_DROP_IN": "true"}},
		"pinned":       {"05-a.conflist", Primary, Env{"CNI_CONF_NAME": "05-a.conflist"}},
	}, func(t *testing.T, n *Node, l layout) {
		runtimeVersion(n, "containerd://2.1.0")
		Write(t, n.ConfDir+"/"+l.file, l.text)
		Must(t, os.Chmod(n.ConfDir+"/"+l.file, 0o640))
		before := files(n)
		agent := n.StartAgent(l.env)
		config, pod := n.Config(), sidecarPod(n, nil)
		Must(t, Expect(config["name"] == "pods" && len(n.Chain()) == 2, "the chain is %v", n.Chain()))
		Must(t, unchanged(n.Conflist, Primary))
		Must(t, pod.Add().Is(Sidecar))

		uninstall(n, agent)
		Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))
		Must(t, unchanged(n.RunDir+"/istio-cni-kubeconfig", ""))
		pod.Must(Call{Verb: "DEL", Config: config})
	})
}

func TestUpgradeAndUninstallAreToldApart(t *testing.T) {
	type exit struct {
		before     func(*Node)
		uninstalls bool
	}
	placement := func(spec Object) func(*Node) {
		return func(n *Node) {
			n.API(n.T, "PATCH", n.DaemonSet(), Object{"spec": Object{"template": Object{"spec": spec}}})
		}
	}
	affinity := func(operator string) func(*Node) {
		terms := []Object{{"matchExpressions": []Object{{"key": "mesh", "operator": operator}}}}
		required := Object{"requiredDuringSchedulingIgnoredDuringExecution": Object{"nodeSelectorTerms": terms}}
		return placement(Object{"affinity": Object{"nodeAffinity": required}})
	}
	startDeleting := func(n *Node) { n.API(n.T, "DELETE", n.DaemonSet()+"?propagationPolicy=Foreground", nil) }
	subtests(t, map[string]exit{
		"upgrade":            {func(*Node) {}, false},
		"API server silent":  {(*Node).CutAPI, false},
		"still has affinity": {affinity("DoesNotExist"), false},
		"lost affinity":      {affinity("Exists"), true},
		"other nodes":        {placement(Object{"nodeSelector": Object{"pool": "other"}}), true},
		"being deleted":      {startDeleting, true},
	}, func(t *testing.T, n *Node, e exit) {
		agent, z, pod := meshNode(n)
		e.before(n)
		agent.Stop()
		conflist := Read(n.Conflist)
		Must(t, Expect((conflist == Primary) == e.uninstalls, "the conflist is %s", conflist))
		Must(t, enrolled(pod, z)())
	})
}

func TestUninstallReleasesPodsWhenAsked(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, z, pod := meshNode(n, backend, Env{"RELEASE_PODS_ON_UNINSTALL": "true"})
		uninstall(n, agent)
		host := netState(t, n.NS)
		Must(t, released(pod, z)())
		Must(t, Expect(!strings.Contains(host, "169.254.7.127"), "the node still has\n%s", host))
	})
}

func TestUninstallAfterAChangeOfMode(t *testing.T) {
	owned := Env{"ISTIO_OWNED_CNI_CONFIG": "true"}
	ownedElsewhere := Env{"ISTIO_OWNED_CNI_CONFIG": "true", "ISTIO_OWNED_CNI_CONFIG_FILENAME": "03-new.conflist"}
	subtests(t, map[string][2]Env{
		"to standalone":   {nil, {"CHAINED_CNI_PLUGIN": "false"}},
		"from a copy":     {owned, nil},
		"to another copy": {owned, ownedElsewhere},
	}, func(t *testing.T, n *Node, modes [2]Env) {
		before := files(n)
		n.StartAgent(modes[0]).Stop()
		uninstall(n, n.StartAgent(modes[1]))
		Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))
	})
}

func TestAPodIsNotHalfReleased(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n, Env{"RELEASE_PODS_ON_UNINSTALL": "true", "AMBIENT_DISABLE_SAFE_UPGRADE": "true"})
	n.CutAPI()
	agent.Stop()
	Must(t, errors.Join(enrolled(pod, z)(), unchanged(n.Conflist, Primary), contains(n.Log(), "stays in the mesh")))
}
