package integration

import (
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const singleConf = `{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "bridge": "cni0"}`

// chainIs checks the types of the plugins that a runtime would run.
func chainIs(n *Node, want ...string) error {
	var types []string
	for _, plugin := range n.Chain() {
		name, _ := plugin["type"].(string)
		types = append(types, name)
	}
	return Expect(slices.Equal(types, want), "the chain is %q, want %q", types, want)
}

// primaryGets checks that the runtime gives the primary plugin this bridge, and then runs ours.
func primaryGets(n *Node, bridge string) func() error {
	return func() error {
		chain := n.Chain()
		follows := len(chain) == 2 && chain[0]["bridge"] == bridge && chain[1]["type"] == "istio-cni"
		return Expect(follows, "the chain is %v, want the bridge %s and then our entry", chain, bridge)
	}
}

func TestInstallerLetsAnotherInstallerBeLast(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent(sidecarOnly)
	entry := n.Config()
	var list Object
	Must(t, json.Unmarshal([]byte(Read(n.Conflist)), &list))
	list["plugins"] = append(list["plugins"].([]any), Object{"type": "other-mesh"})
	Write(t, n.Conflist, JSON(list))

	// The binary's return shows that the installer has made a pass since.
	for range 2 {
		Must(t, os.Remove(n.BinDir+"/istio-cni"))
		Eventually(t, soon, func() error { return unix.Access(n.BinDir+"/istio-cni", unix.X_OK) })
	}
	Eventually(t, soon, agent.Ready)
	Must(t, unchanged(n.Conflist, JSON(list)))
	pod := sidecarPod(n, nil)
	pod.Must(Call{Config: entry})
	Must(t, pod.Is(Sidecar))

	uninstall(n, agent)
	Must(t, chainIs(n, "bridge", "other-mesh"))
}

func TestSingleConfStaysWhereItsOwnerPutIt(t *testing.T) {
	n := newNode(t)
	conf := n.ConfDir + "/10-pods.conf"
	Must(t, os.Remove(n.Conflist))
	Write(t, conf, singleConf)
	agent := n.StartAgent(sidecarOnly)
	Must(t, errors.Join(unchanged(conf, singleConf), primaryGets(n, "cni0")()))

	changed := strings.Replace(singleConf, "cni0", "cni1", 1)
	Write(t, conf, changed)
	Eventually(t, soon, primaryGets(n, "cni1"))

	uninstall(n, agent)
	Must(t, errors.Join(unchanged(conf, changed), chainIs(n, "bridge")))
}

func TestSingleConfThatTheReleaseRenamedComesBack(t *testing.T) {
	n := newNode(t)
	conf := n.ConfDir + "/10-pods.conf"
	Must(t, os.Remove(n.Conflist))
	Write(t, conf, singleConf)
	before := files(n)
	n.UseBuild(Released(t, "9821cdd")).StartAgent().Stop()
	Must(t, unchanged(conf, ""))

	agent := n.UseBuild(Current()).StartAgent()
	Must(t, errors.Join(unchanged(conf, singleConf), unchanged(conf+".conflist", ""), primaryGets(n, "cni0")()))
	uninstall(n, agent)
	Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))
}

func TestCopyThatMultusNamesRunsThePluginOnce(t *testing.T) {
	n := newNode(t)
	Must(t, os.Remove(n.Conflist))
	Write(t, n.ConfDir+"/10-pods.conf", singleConf)
	agent := n.StartAgent(sidecarOnly)

	// Multus refers by path to the first config that it finds, which is our copy.
	delegate := n.ConfDir + "/10-pods.by-istio-cni.conflist"
	Must(t, contains(Read(delegate), "istio-cni"))
	Write(t, n.ConfDir+"/00-multus.conf",
		JSON(Object{"cniVersion": "1.0.0", "name": "multus", "type": "multus", "clusterNetwork": delegate}))
	isBare := func() error {
		text := Read(delegate)
		return Expect(strings.Contains(text, "bridge") && !strings.Contains(text, "istio-cni"), "it holds %q", text)
	}
	Eventually(t, soon, func() error { return errors.Join(chainIs(n, "multus", "istio-cni"), isBare()) })

	uninstall(n, agent)
	Must(t, errors.Join(chainIs(n, "multus"), isBare()))
}

func TestIstiosCopyDoesNotHideThePrimary(t *testing.T) {
	modes := map[string]Env{
		"inline":       {},
		"another copy": {"ISTIO_OWNED_CNI_CONFIG": "true", "ISTIO_OWNED_CNI_CONFIG_FILENAME": "01-mesh.conflist"},
	}
	subtests(t, modes, func(t *testing.T, n *Node, mode Env) {
		leftover := strings.Replace(Primary, `"cni0"}`, `"cni0"}, {"name": "istio-cni", "type": "istio-cni"}`, 1)
		Write(t, n.ConfDir+"/02-istio-cni.conflist", leftover)
		n.StartAgent(mode)
		Write(t, n.Conflist, strings.Replace(Primary, "cni0", "cni1", 1))
		Eventually(t, soon, primaryGets(n, "cni1"))
	})
}

func TestChainIsNotJoinedWithAReadOnlyRunDirectory(t *testing.T) {
	n := newNode(t)
	Must(t, unix.Mount("tmpfs", n.Root+n.RunDir, "tmpfs", unix.MS_RDONLY, ""))
	agent := n.LaunchAgent()
	Eventually(t, afterSweep, func() error { return contains(n.Log(), n.RunDir, "read-only file system") })
	time.Sleep(time.Second)
	Must(t, unchanged(n.Conflist, Primary))
	Must(t, Expect(agent.Exited() || agent.Ready() != nil, "the agent is ready"))
}
