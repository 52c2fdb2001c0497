package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const (
	logs         = "/var/log/e2e"
	usualConfDir = "/etc/cni/net.d"
	usualBinDir  = "/opt/cni/bin"
)

// ownDirs are the directories that no two nodes share. Each is a file system in memory.
var ownDirs = []string{
	"/etc/cni", "/opt/cni", "/var/lib/cni", "/var/lib/kubelet", "/var/lib/containerd", "/var/lib/rancher",
	"/var/log/pods", "/var/log/containers", "/dev/shm", logs,
}

// A node is the machine that this process runs on, with its kubelet and containerd.
type node struct {
	name, ip string
	// owner outlives every test, as the node's programs must.
	owner      T
	containerd *Process
}

// makeDisk mounts empty file systems for a node's own directories, under root.
func makeDisk(t T, root string) {
	for _, dir := range ownDirs {
		Must(t, os.MkdirAll(root+dir, 0o755))
		Must(t, unix.Mount("tmpfs", root+dir, "tmpfs", 0, "mode=755"))
	}
}

// prepare makes the namespaces fit for a kubelet, and keeps it away from the real machine's settings.
func (n *node) prepare(t T) {
	mountSys(t)
	// The kubelet would set these for the whole machine.
	for name, value := range map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	} {
		Write(t, "/run/sysctl/"+name, value)
		Must(t, unix.Mount("/run/sysctl/"+name, "/proc/sys/"+name, "", unix.MS_BIND, ""))
	}
	Must(t, unix.Mount("/dev/null", "/dev/kmsg", "", unix.MS_BIND, ""))
	Must(t, unix.Mount("", "/", "", unix.MS_SHARED|unix.MS_REC, ""))
	Must(t, unix.Sethostname([]byte(n.name)))
	Sysctl(t, nil, "ipv4/ip_forward", "1")
}

func (n *node) run(argv ...string) *Process {
	return Start(n.owner, nil, logs+"/"+argv[0], exec.Command(argv[0], argv[1:]...))
}

// start runs the node's programs. The primary CNI's config must be in the usual directory.
func (n *node) start(t T, kubeconfig string) {
	n.startKubeProxy(t, kubeconfig)
	n.startContainerd(t, usualConfDir, usualBinDir, "")
	Run(t, nil, standinImage(t), ctr("images", "import", "-")...)
	n.startKubelet(t, kubeconfig)
}

// ctr returns a command line for the containers and images that the kubelet sees.
func ctr(args ...string) []string { return slices.Concat([]string{"ctr", "-n", "k8s.io"}, args) }

// startContainerd starts or restarts the runtime, with a primary CNI in these directories. It keeps
// the default of use_internal_loopback, so the loopback plugin takes lo down before our DEL.
func (n *node) startContainerd(t T, confDir, binDir, more string) {
	if n.containerd != nil {
		n.containerd.Kill()
	}
	Must(t, os.MkdirAll(binDir, 0o755))
	for _, plugin := range []string{"bridge", "host-local", "loopback"} {
		Must(t, os.WriteFile(filepath.Join(binDir, plugin), []byte(Read(Repo(".tools/bin/"+plugin))), 0o755))
	}
	Write(t, "/run/containerd.toml", fmt.Sprintf(`version = 3
[plugins.'io.containerd.cri.v1.images'.pinned_images]
  sandbox = %q
[plugins.'io.containerd.cri.v1.runtime']
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins.'io.containerd.cri.v1.runtime'.cni]
  conf_dir = %q
  bin_dirs = [%q]
%s`, standin, confDir, binDir, more))
	n.containerd = n.run("containerd", "--config", "/run/containerd.toml")
	Eventually(t, 30*time.Second, func() error {
		out := Command(nil, nil, "", "ctr", "--connect-timeout=1s", "version")
		return Expect(out.Status == 0, "containerd did not start:\n%s", Tail(Read(logs+"/containerd"), 10))
	})
}

func (n *node) startKubelet(t T, kubeconfig string) {
	var files unix.Rlimit
	Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	Write(t, "/run/kubelet.json", JSON(Object{
		"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
		// Only the test's network namespaces can reach the kubelet, so it asks for no credentials.
		"authentication": Object{"anonymous": Object{"enabled": true}, "webhook": Object{"enabled": false}},
		"authorization":  Object{"mode": "AlwaysAllow"},

		"containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
		"cgroupDriver":             "cgroupfs", "failCgroupV1": false, "failSwapOn": false,
		"oomScoreAdj": 0, "maxOpenFiles": files.Max, "protectKernelDefaults": true,
		"volumePluginDir": "/run/flex", "resolvConf": "", "evictionHard": Object{"memory.available": "50Mi"},
		"imageGCHighThresholdPercent": 100, "localStorageCapacityIsolation": false,

		// After a reboot, an agent whose first start failed would wait for ten seconds or more.
		"featureGates":     Object{"KubeletCrashLoopBackOffMax": true},
		"crashLoopBackOff": Object{"maxContainerRestartPeriod": "1s"},
	}))
	n.run("kubelet", "--config=/run/kubelet.json", "--kubeconfig="+kubeconfig, "--node-ip="+n.ip)
}

func (n *node) startKubeProxy(t T, kubeconfig string) {
	Write(t, "/run/proxy.json", JSON(Object{
		"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "iptables",
		"clientConnection": Object{"kubeconfig": kubeconfig}, "clusterCIDR": "10.245.0.0/16", "oomScoreAdj": 0,
		// It must leave conntrack alone: the size is the machine's, and the module may not be loaded yet.
		"conntrack": Object{"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
	}))
	n.run("kube-proxy", "--config=/run/proxy.json")
}
