package integration

import (
	"errors"
	"testing"

	"github.com/cri-o/ocicni/pkg/ocicni"
	"github.com/sirupsen/logrus"

	. "istio-cni/test/internal/fixture"
)

// The runtimes' libraries, for CNI and for NRI, log each call, and each failure that they also return.
func init() { logrus.SetLevel(logrus.FatalLevel) }

// crio is the library through which CRI-O calls plugins. When it starts, it asks for each pod's
// status, and makes anew the pods for which that fails.
type crio struct {
	ocicni.CNIPlugin
	node *Node
}

// useCRIO gives the node a primary plugin that really runs, and changes nothing of a pod's network.
func useCRIO(t *testing.T, n *Node) func() crio {
	Write(t, n.Conflist, `{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "loopback"}]}`)
	Write(t, n.BinDir+"/loopback", "")
	return func() crio {
		plugin, err := ocicni.InitCNINoInotify("", n.ConfDir, n.Root+"/cache", Repo(".tools/bin"), n.BinDir)
		Must(t, err)
		t.Cleanup(func() { Must(t, plugin.Shutdown()) })
		return crio{plugin, n}
	}
}

func (c crio) call(p *Pod, verb func(ocicni.PodNetwork) ([]ocicni.NetResult, error)) error {
	pod := ocicni.PodNetwork{Name: p.Name, Namespace: p.Namespace, ID: p.ContainerID, UID: p.UID, NetNS: p.Netns}
	return c.node.NS.Do(func() error {
		_, err := verb(pod)
		return err
	})
}

func (c crio) check(pods ...*Pod) (err error) {
	for _, p := range pods {
		err = errors.Join(err, c.call(p, c.GetPodNetworkStatus))
	}
	return err
}

func TestCRIODestroysOnlyPodsThatAreNotCaptured(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		start := useCRIO(t, n)
		agent, z := n.StartAgent(backend), n.StartZtunnel()
		runtime := start()
		ambient, sidecar, plain := ambientPod(n), sidecarPod(n, nil), plainPod(n)
		for _, pod := range []*Pod{ambient, sidecar, plain} {
			Must(t, runtime.call(pod, runtime.SetUpPod))
			pod.Run()
		}
		Must(t, runtime.check(ambient, sidecar, plain))

		Must(t, z.Stop())
		Must(t, runtime.check(ambient))
		flush(t, ambient.NS)
		flush(t, sidecar.NS)
		Must(t, errors.Join(runtime.check(ambient, sidecar), ambient.Is(Ambient), sidecar.Is(Sidecar)))

		agent.Kill()
		Must(t, runtime.check(ambient, sidecar, plain))
		n.CutAPI()
		Must(t, runtime.check(ambient, sidecar))
		flush(t, ambient.NS)
		err := runtime.check(ambient)
		Must(t, Expect(err != nil && contains(err.Error(), "not in place") == nil, "CHECK of a flushed pod gives %v", err))
		Must(t, ambient.Is(Mode{"direct", "direct", "direct from-probe-address"}))
	})
}

func TestCheckTakesIstiosRulesForCapture(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly).Kill()
	pod := sidecarPod(n, nil).Run()
	refused(t, pod.Call(Call{Verb: "CHECK"}), 100, "not in place")
	asIstio(t, pod.NS, "iptables-nft", "sidecar-pod", pod)
	before := netState(t, pod.NS)
	pod.Must(Call{Verb: "CHECK"})
	Must(t, Expect(netState(t, pod.NS) == before, "the plugin alone changed the pod"))
}

func TestCheckCapturesAPodThatOnlyTheRuntimeCanName(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly)
	pod := sidecarPod(n, nil)
	pod.Must(Call{Verb: "CHECK"})
	Must(t, pod.Is(Sidecar))
	Eventually(t, soon, hasEvent(pod, "Repaired"))
}
