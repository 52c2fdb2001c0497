package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

// An nriRuntime is the library that containerd and CRI-O use for their end of NRI.
type nriRuntime struct {
	*adaptation.Adaptation
	crash func()
}

func sandboxOf(p *Pod) *api.PodSandbox {
	return &api.PodSandbox{Id: p.ContainerID, Name: p.Name, Namespace: p.Namespace, Uid: p.UID,
		Linux: &api.LinuxPodSandbox{Namespaces: []*api.LinuxNamespace{{Type: "network", Path: p.Netns}}}}
}

func nameless(p *Pod) *api.PodSandbox {
	sandbox := sandboxOf(p)
	sandbox.Linux = nil
	return sandbox
}

// startRuntime waits until the gate refuses a pod that does not exist.
func startRuntime(t *testing.T, n *Node, existing ...*api.PodSandbox) nriRuntime {
	return startRuntimeAt(t, n, n.Root+"/run/nri/nri.sock", existing...)
}

func startRuntimeAt(t *testing.T, n *Node, socket string, existing ...*api.PodSandbox) nriRuntime {
	Must(t, os.MkdirAll(filepath.Dir(socket), 0o755))
	synchronize := func(ctx context.Context, plugin adaptation.SyncCB) error {
		_, err := plugin(ctx, existing, nil)
		return err
	}
	update := func(context.Context, []*api.ContainerUpdate) ([]*api.ContainerUpdate, error) { return nil, nil }
	a, err := adaptation.New("containerd", "2.4.0", synchronize, update, adaptation.WithSocketPath(socket+".behind"),
		adaptation.WithPluginPath(n.Root+"/none"), adaptation.WithPluginConfigPath(n.Root+"/none"))
	Must(t, err)
	Must(t, a.Start())
	listener, err := net.Listen("unix", socket)
	Must(t, err)
	disconnect := Relay(listener, "unix", socket+".behind")
	r := nriRuntime{a, func() { disconnect(); a.Stop() }}
	t.Cleanup(r.crash)
	missing := &Pod{Namespace: "default", Name: "missing", Netns: "/var/run/netns/missing"}
	Eventually(t, afterSweep, func() error {
		return contains(fmt.Sprint(r.create(sandboxOf(missing))), "has no pod")
	})
	return r
}

func (r nriRuntime) create(sandbox *api.PodSandbox) error {
	container := &api.Container{Id: "c", PodSandboxId: sandbox.Id}
	_, err := r.CreateContainer(context.Background(), &api.CreateContainerRequest{Pod: sandbox, Container: container})
	return err
}

func TestGateHoldsAPodUntilItIsCaptured(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	older, sidecar := sidecarPod(n, nil), sidecarPod(n, nil)
	ambient, slow := ambientPod(n), ambientPod(n)
	plain := plainPod(n)
	bad := sidecarPod(n, Object{traffic + "excludeOutboundPorts": "http"})
	cached(t, older, sidecar, ambient, slow, plain, bad)
	r := startRuntime(t, n, sandboxOf(older))
	Eventually(t, soon, is(older, Sidecar))
	passes := func(p *Pod, mode Mode) {
		t.Helper()
		Eventually(t, soon, func() error { return r.create(sandboxOf(p)) })
		Must(t, p.Is(mode))
	}
	held := func(sandbox *api.PodSandbox, why string) {
		t.Helper()
		Eventually(t, soon, func() error {
			err := r.create(sandbox)
			Must(t, Expect(err != nil, "%s was let through", sandbox.Name))
			return contains(err.Error(), "holds back", why)
		})
	}
	passes(sidecar, Sidecar)
	passes(plain, Free)
	held(sandboxOf(bad), "excludeOutboundPorts")
	held(sandboxOf(ambient), "no ztunnel")
	// containerd 2.3 lists no namespace for a sandbox that an earlier version made.
	Must(t, r.create(nameless(sidecar)))
	held(nameless(slow), "did not name its network namespace")

	// The runtime restarts, and the gate comes back.
	r.crash()
	r = startRuntime(t, n)
	z := connected(t, n, func(req ztunnel.Request) error {
		if req.Kind == ztunnel.Add && req.UID == slow.UID {
			<-t.Context().Done()
		}
		return nil
	})
	passes(ambient, Ambient)
	Must(t, ambient.ServedBy(z))

	// A call that outlasted the runtime's timeout would let the container through.
	Must(t, r.RunPodSandbox(t.Context(), &api.RunPodSandboxRequest{Pod: sandboxOf(slow)}))
	held(sandboxOf(slow), "has not finished")
}

// A pod that never restarts fails for good if one of its containers is refused.
func TestGateNeverRefusesAPodThatIsCaptured(t *testing.T) {
	n := newNode(t)
	_, z, pod := meshNode(n)
	r := startRuntime(t, n)
	Must(t, z.Stop())
	finding(t, n, "ztunnel")
	n.CutAPI()
	flush(t, pod.NS)
	Must(t, errors.Join(r.create(sandboxOf(pod)), pod.Is(Ambient)))
}

func TestDoctorLeavesAMultusPodToTheGate(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly, Env{"NRI_ENABLED": "true", "CHAINED_CNI_PLUGIN": "false"})
	pod := sidecarPod(n, nil)
	finding(t, n, "multus", pod.String())
	startRuntime(t, n)
	silent(t, n)
}

// Istio's chart does not mount the socket, and a runtime may get NRI long after the agent has started.
func TestGateFindsTheSocketThroughTheHostsRoot(t *testing.T) {
	n := newNode(t)
	agent, _, _ := meshNode(n)
	silent(t, n)
	Must(t, errors.Join(hasGuard(agent, agentapi.GuardNRI, false)(),
		Expect(agent.Metric("istio_cni_nri_connected") == -1, "a node without NRI has a series to alert on")))

	r := startRuntimeAt(t, n, n.HostRoot()+"/run/nri/nri.sock")
	pod := ambientPod(n)
	Eventually(t, soon, func() error { return r.create(sandboxOf(pod)) })
	Must(t, errors.Join(pod.Is(Ambient), hasGuard(agent, agentapi.GuardNRI, true)()))
	r.crash()
	finding(t, n, "nri")
}

func TestGateNeverHoldsWhatTheNodeNeedsOrWhatIsOutsideTheMesh(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	running := plainPod(n).Add().Run()
	r := startRuntime(t, n)
	n.CutAPI()
	unheard, recorded := plainPod(n), plainPod(n)

	static := sandboxOf(unheard)
	static.Annotations = map[string]string{"kubernetes.io/config.source": "file"}
	// CRI-O names the host's namespace by a path.
	onHost := sandboxOf(unheard)
	onHost.Linux.Namespaces[0].Path = "/proc/1/ns/net"
	// crictl can make a sandbox that is no pod's.
	noPod := sandboxOf(unheard)
	noPod.Namespace = ""
	// The plugin reaches the API server, and decides alone.
	Write(t, n.RunDir+"/sandboxes/"+recorded.UID+".json", JSON(Object{
		"version": 1, "boot": strings.TrimSpace(Read("/proc/sys/kernel/random/boot_id")),
		"containerID": recorded.ContainerID,
	}))
	for _, sandbox := range []*api.PodSandbox{
		static, onHost, noPod, nameless(unheard), sandboxOf(recorded), sandboxOf(running), nameless(running),
	} {
		Must(t, r.create(sandbox))
	}
	Must(t, Expect(r.create(sandboxOf(unheard)) != nil, "a pod that may be in the mesh was let through"))
}

// Multus calls a standalone plugin only for the pods that ask for it, as on OpenShift.
func TestGateHoldsNoPodOutsideTheMeshThatAStandalonePluginWouldNeverSee(t *testing.T) {
	subtests(t, map[string]bool{"sidecars only": false, "ambient": true}, func(t *testing.T, n *Node, isAmbient bool) {
		n.StartAgent(Env{"CHAINED_CNI_PLUGIN": "false", "AMBIENT_ENABLED": fmt.Sprint(isAmbient)})
		outside, inside := n.Namespace(false), n.Namespace(true)
		cached(t, n.NewPod(outside, Spec{}), n.NewPod(inside, Spec{}))
		r := startRuntime(t, n)
		n.CutAPI()
		isHeld := func(namespace string, labels, annotations map[string]string) bool {
			sandbox := sandboxOf(n.NewPod(namespace, Spec{}))
			sandbox.Labels, sandbox.Annotations = labels, annotations
			return r.create(sandbox) != nil
		}
		labelled := func(mode string) map[string]string { return map[string]string{"istio.io/dataplane-mode": mode} }
		Must(t, errors.Join(
			Expect(!isHeld(outside, nil, nil), "a pod outside the mesh is held"),
			Expect(!isHeld(inside, labelled("none"), nil), "a pod that has opted out is held"),
			Expect(isHeld(outside, nil, map[string]string{"sidecar.istio.io/status": "{}"}), "a sidecar pod starts"),
			Expect(isHeld(outside, labelled("ambient"), nil) == isAmbient, "a pod's label does not decide"),
			Expect(isHeld(inside, nil, nil) == isAmbient, "a namespace's label does not decide"),
			Expect(isHeld(n.Namespace(true), nil, nil) == isAmbient, "an unknown namespace does not decide")))
	})
}
