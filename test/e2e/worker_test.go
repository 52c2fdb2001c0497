package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const (
	// workerVariable tells this program that it is a worker's machine, and gives the worker's number.
	workerVariable   = "E2E_WORKER"
	workerKubeconfig = "/var/lib/kubelet/kubeconfig"
	// Each version of the primary config hands out this many addresses, which no other version does.
	addressesPerConfig = 32
)

// A worker is another node, as the tests see it from the first. Its kubelet and containerd run in
// namespaces of their own, and its disk outlasts a reboot.
type worker struct {
	number int
	// owner is the test that the worker lasts for.
	owner   T
	machine *Process
	// configs counts the versions of the primary config.
	configs int
}

func (w *worker) name() string { return fmt.Sprint("node", w.number) }
func (w *worker) ip() string   { return fmt.Sprint("10.244.0.", w.number) }

func (w *worker) podAddress(host int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 245, byte(w.number), byte(host)})
}

func (w *worker) podSubnet() string { return netip.PrefixFrom(w.podAddress(0), 24).String() }

// disk returns the path by which the first node reaches a file in one of the worker's own directories.
func (w *worker) disk(path string) string { return "/var/lib/disks/" + w.name() + path }

// runWorker is the main function of a worker's machine. It does not return.
func runWorker(t T, number string) {
	parsed, err := strconv.Atoi(number)
	Must(t, err)
	w := &worker{number: parsed}
	for _, dir := range ownDirs {
		Must(t, unix.Unmount(dir, unix.MNT_DETACH))
		Must(t, unix.Mount(w.disk(dir), dir, "", unix.MS_BIND, ""))
	}
	n := &node{name: w.name(), ip: w.ip(), owner: t}
	n.prepare(t)
	Eventually(t, 30*time.Second, func() error {
		_, err := net.InterfaceByName("node0")
		return err
	})
	network := fmt.Sprintf("link set node0 up\naddr add %s/24 dev node0\nroute add default via %s", n.ip, NodeIP)
	Run(t, nil, network, "ip", "-batch", "-")
	n.start(t, workerKubeconfig)
	for {
		_ = unix.Pause()
	}
}

// join boots a new node, and waits until it is ready. It has a primary CNI, but not the agent's image.
func join(t T, number int) *worker {
	w := &worker{number: number, owner: t}
	makeDisk(t, w.disk(""))
	kubeconfig := kubectl(t, "config", "view", "--flatten")
	Write(t, w.disk(workerKubeconfig), strings.Replace(kubeconfig, "localhost", NodeIP, 1))
	w.writeConfig(t, usualConflist, "pods")
	w.boot(t)
	Eventually(t, patience, func() error {
		taints, err := live.taints(w.name())
		ready := err == nil && !strings.Contains(taints, "not-ready")
		return Expect(ready, "%s has the taints %s (%v)\n%s", w.name(), taints, err, w.logs())
	})
	return w
}

func (w *worker) boot(t T) {
	cmd := Machine()
	cmd.Env = append(cmd.Env, fmt.Sprint(workerVariable, "=", w.number))
	inCgroup(w.owner, cmd, func() { w.machine = Start(w.owner, nil, w.disk(logs+"/machine"), cmd) })
	network := fmt.Sprintf(`link add %[1]s up type veth peer name node0 netns %[2]d
		route add %[3]s dev %[1]s
		route add %[4]s via %[3]s dev %[1]s`, w.name(), w.machine.PID(), w.ip(), w.podSubnet())
	Run(t, nil, network, "ip", "-batch", "-")
}

// powerOff kills every process of the node. Its /run, its sandboxes and its rules are lost.
func (w *worker) powerOff(t T) {
	w.machine.Kill()
	// The kernel removes the link too, but in its own time.
	Eventually(t, 30*time.Second, func() error {
		Command(nil, nil, "", "ip", "link", "delete", w.name())
		_, err := net.InterfaceByName(w.name())
		return Expect(err != nil, "the link to %s remains", w.name())
	})
}

// leave takes the node and its pods out of the cluster.
func (w *worker) leave(t T) {
	w.powerOff(t)
	kubectl(t, "delete", "node", w.name())
	kubectl(t, "delete", "pods", "-A", "--force", "--field-selector", "spec.nodeName="+w.name())
}

func (w *worker) logs() (text string) {
	for _, name := range []string{"machine", "containerd", "kubelet"} {
		text += fmt.Sprintf("%s of %s:\n%s", name, w.name(), Tail(Read(w.disk(logs+"/"+name)), 10))
	}
	return text
}

func (w *worker) ctr(t T, args ...string) {
	t.Helper()
	enter := []string{"nsenter", "--mount", "--net", "--pid", "--target", strconv.Itoa(w.machine.PID())}
	Run(t, nil, "", slices.Concat(enter, ctr(args...))...)
}

// writeConfig plays the primary CNI, which writes its config with no regard for what was there.
func (w *worker) writeConfig(t T, file, network string) {
	w.configs++
	first, last := w.addresses()
	ipam := Object{"type": "host-local", "subnet": w.podSubnet(), "rangeStart": first, "rangeEnd": last}
	bridge := Object{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": ipam}
	Write(t, w.disk(file), JSON(Object{"cniVersion": "1.0.0", "name": network, "plugins": []Object{bridge}}))
}

// addresses returns the range of the newest config.
func (w *worker) addresses() (first, last netip.Addr) {
	return w.podAddress(w.configs * addressesPerConfig), w.podAddress((w.configs+1)*addressesPerConfig - 1)
}

// usedNewestConfig checks that the runtime made the pod's network by the config that was written last.
func (w *worker) usedNewestConfig(t T, p pod) {
	t.Helper()
	first, last := w.addresses()
	got, err := netip.ParseAddr(p.status(t).PodIP)
	Must(t, err)
	Must(t, Expect(!got.Less(first) && !last.Less(got), "%v has %s, want %s to %s", p, got, first, last))
}

// outrunAgent is writeConfig while the agent runs. The agent would mend the chain in milliseconds, so
// the directory is read-only to it until release is called. That makes the race last for a whole pod.
func (w *worker) outrunAgent(t T, file, network string) (release func()) {
	remount := func(flags uintptr) {
		Must(t, unix.Mount("", w.disk("/etc/cni"), "", unix.MS_REMOUNT|flags, ""))
	}
	id := strings.TrimPrefix(agentOn(t, w.name()).status(t).ContainerStatuses[0].ContainerID, "containerd://")
	w.ctr(t, "tasks", "kill", "--signal=SIGSTOP", id)
	w.writeConfig(t, file, network)
	remount(unix.MS_RDONLY)
	w.ctr(t, "tasks", "kill", "--signal=SIGCONT", id)
	return func() {
		remount(0)
		// Any change in the directory spares the agent its pause between attempts.
		Must(t, os.Chmod(w.disk(file), 0o644))
	}
}

// agentOn waits until the node has one pod of the agent's DaemonSet, and returns it.
func agentOn(t T, node string) pod {
	t.Helper()
	var pods []pod
	Eventually(t, patience, func() error {
		pods = listPods(t, "istio-system", "k8s-app=istio-cni-node", "spec.nodeName="+node)
		return Expect(len(pods) == 1, "%s has the agents %v", node, pods)
	})
	return pods[0]
}

// withholdAgent removes the agent's image, so that the node cannot start another agent.
func (w *worker) withholdAgent(t T) {
	w.ctr(t, "images", "rm", live.image)
}

// supplyAgent ends what stands for a slow pull of the agent's image, and waits until the agent is ready.
func (w *worker) supplyAgent(t T) {
	t.Helper()
	w.ctr(t, "images", "import", agentArchive)
	agentOn(t, w.name()).retry(t)
	w.awaitChain(t)
}

// awaitChain waits until the agent is ready, and has the plugin in the chain of the usual config.
func (w *worker) awaitChain(t T) {
	t.Helper()
	Eventually(t, patience, func() error {
		chain := Read(w.disk(usualConflist)) + Read(w.disk(dropInFile))
		return Expect(strings.Contains(chain, "istio-cni"), "the plugin is not in the chain of %s", w.name())
	})
	agentOn(t, w.name()).ready(t)
}
