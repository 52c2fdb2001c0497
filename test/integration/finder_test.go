package integration

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

func TestSandboxesAreFoundForEveryCgroupShape(t *testing.T) {
	n := newNode(t)
	var pods []*Pod
	for _, shape := range []string{
		"0::/kubepods/podUID/CID",
		"12:pids:/kubepods/burstable/podUID/CID\n11:cpu,cpuacct:/kubepods/burstable/podUID/CID\n0::/",
		"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_ID.slice/cri-containerd-CID.scope",
		"0::/kubepods.slice/kubepods-podU_ID.slice/crio-CID.scope",
		"1:name=systemd:/kubepods.slice/kubepods-podU_ID.slice/docker-CID.scope",
		"4:memory:/system.slice/containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:CID",
		"0::/docker/" + strings.Repeat("d", 64) + "/kubepods/besteffort/podUID/CID",
		"0::/kubepods/pod11111111-2222-3333-4444-555555555555/" + strings.Repeat("e", 64) + "/kubepods/podUID/CID",
		"0::/../../podUID/CID",
		"0::/../crio-CID.scope",
	} {
		pod := ambientPod(n)
		systemdUID := strings.ReplaceAll(pod.UID, "-", "_")
		cgroup := strings.NewReplacer("U_ID", systemdUID, "UID", pod.UID, "CID", pod.ContainerID).Replace(shape)
		pod.Spawn(pod.NS, cgroup)
		containers := []Object{{"name": "app", "containerID": "cri-o://" + pod.ContainerID}}
		pod.Report(Object{"phase": "Running", "containerStatuses": containers})
		pods = append(pods, pod)
	}
	n.StartAgent()
	z := n.StartZtunnel()
	for _, pod := range pods {
		Eventually(t, soon, enrolled(pod, z))
	}
}

func TestNestedAndBorrowedNamespacesGetNoIdentity(t *testing.T) {
	n := newNode(t)
	pod, neighbour := ambientPod(n), plainPod(n).Run()
	// The neighbour has given itself the pod's address, and the pod's older processes are elsewhere.
	ip(t, neighbour.NS, "addr add "+pod.IPs[0].String()+" dev eth0")
	nested := NewNS(t)
	pod.Spawn(n.NS, pod.Cgroup())
	pod.Spawn(nested, pod.Cgroup())
	pod.Report(Object{"phase": "Running"})
	untouched := netState(t, nested) + netState(t, neighbour.NS)

	n.StartAgent()
	z := n.StartZtunnel()
	Eventually(t, soon, func() error {
		return contains(n.Operator("explain", pod.String()).Stdout, "unknown", "still looking")
	})
	Must(t, Expect(len(z.Workloads()) == 0, "ztunnel was given %v", z.Workloads()))

	// A younger namespace inside the pod has the address too.
	pod.Spawn(pod.NS, pod.Cgroup())
	inner := NewNS(t)
	ip(t, inner, "link add eth0 up type veth", "addr add "+pod.IPs[0].String()+" dev eth0")
	pod.Spawn(inner, pod.Cgroup())
	Eventually(t, afterSweep, enrolled(pod, z))
	after := netState(t, nested) + netState(t, neighbour.NS)
	Must(t, Expect(after == untouched, "rules went into a namespace that is not the pod's"))
}

func TestRebootCatchesSandboxesThatMissedThePlugin(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	agent.Kill()
	pod.DestroySandbox()
	Must(t, errors.Join(z.Stop(), os.RemoveAll(n.RunDir+"/sandboxes")))
	flush(t, n.NS)

	agent = n.StartAgent()
	z = n.StartZtunnel()
	// The annotation is as it was, and the new sandbox brings no ADD and no change to the pod.
	pod.NewSandbox().Spawn(pod.NS, pod.Cgroup())
	Eventually(t, afterSweep, enrolled(pod, z))
	Eventually(t, soon, hasEvent(pod, "Repaired", "bypassed the mesh"))
	Must(t, Expect(agent.Metric(`istio_cni_repairs_total{cause="missed"}`) == 1, "the repair was not counted"))
}

func TestDamagedRecordsAreNotTrusted(t *testing.T) {
	n := newNode(t)
	agent, z, pod := meshNode(n)
	agent.Kill()
	Write(t, n.RunDir+"/sandboxes/"+pod.UID+".json", `{"version":1,"bo`)
	Must(t, z.Stop())
	n.StartAgent()
	Eventually(t, soon, enrolled(pod, n.StartZtunnel()))
	Must(t, contains(n.Log(), "ignoring a sandbox record"))
}

func TestALostSandboxIsNotTakenForNone(t *testing.T) {
	n := newNode(t)
	_, _, pod := meshNode(n)
	pod.Must(Call{Verb: "DEL"})
	pod.NewSandbox().Spawn(pod.NS, "0::/a-shape-that-we-do-not-know")
	Eventually(t, 4*afterSweep, func() error { return says(n.Operator("status"), 1, pod.String()+" ambient unknown") })
}

// Under CRI-O a pod has no process between two of its containers.
func TestAFoundSandboxOutlastsItsProcesses(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	pod := ambientPod(n).Run()
	Eventually(t, soon, enrolled(pod, z))
	pod.EndProcesses()
	pod.Patch("labels", Object{"look": "again"})
	for range 10 {
		time.Sleep(100 * time.Millisecond)
		Must(t, errors.Join(shows(agent, pod, agentapi.Captured)(), pod.ServedBy(z)))
	}
	// Its record leads to it even for an agent that cannot search.
	agent.Stop()
	Must(t, os.Remove(n.Root+"/host/proc/1/ns/net"))
	n.StartAgent(sidecarOnly)
	Eventually(t, soon, hasEvent(pod, "Released"))
}

func TestAnAgentThatCannotSearchKeepsASandboxWithNoAddress(t *testing.T) {
	n := newNode(t)
	Must(t, os.Remove(n.Root+"/host/proc/1/ns/net"))
	agent := n.StartAgent(sidecarOnly)
	pod := sidecarPod(n, nil).Add().Run()
	ip(t, pod.NS, "addr flush dev eth0")
	Eventually(t, soon, shows(agent, pod, agentapi.Unknown))
	ip(t, pod.NS, "addr add "+pod.IPs[0].String()+" dev eth0", "route add default dev eth0")
	flush(t, pod.NS)
	Eventually(t, soon, is(pod, Sidecar))
}
