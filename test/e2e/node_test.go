// Package e2e installs the chart on a real kubelet and containerd, and runs real pods. Run it with make e2e.
package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const (
	nodeName = "node1"
	logs     = "/run/logs"
	standin  = "localhost/standin:1"
	conflist = "{\r\n\t\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"plugins\": [\r\n" +
		`{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, ` +
		`"ipam": {"type": "host-local", "subnet": "10.245.0.0/24"}}` + "\r\n]}"
)

// A node is the whole cluster: one machine with the control plane, the kubelet and containerd.
type node struct {
	*Cluster
	// owner outlives every test, as the node's programs must.
	owner      T
	containerd *Process
	// image is the name of the agent's image.
	image string
}

var live *node

func TestMain(m *testing.M) {
	MainWith(startInCgroup, func(t T) int {
		prepareMachine(t)
		LoadLegacyIptables(t)
		live = &node{Cluster: StartCluster(t), owner: t}
		live.start(t)
		return m.Run()
	})
}

// prepareMachine keeps all that Kubernetes writes in memory, and away from the machine.
func prepareMachine(t T) {
	mountSys(t)
	for _, dir := range []string{"/etc", "/opt", "/var/lib", "/var/log"} {
		Overlay(t, dir)
	}
	for _, dir := range []string{
		"/etc/cni", "/opt/cni", "/var/lib/cni", "/var/lib/kubelet", "/var/lib/containerd", "/var/lib/rancher",
		"/var/log/pods", "/dev/shm",
	} {
		Must(t, os.MkdirAll(dir, 0o755))
		Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
	}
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
	Must(t, unix.Sethostname([]byte(nodeName)))
	Must(t, os.MkdirAll(logs, 0o755))
	// Both ends of the link stay here, so the default route leads nowhere.
	const network = `link add node0 up type veth peer name void0
		link set void0 up
		addr add ` + NodeIP + `/24 dev node0
		route add default dev node0`
	Run(t, nil, network, "ip", "-batch", "-")
	Sysctl(t, nil, "ipv4/ip_forward", "1")
}

func (n *node) run(argv ...string) *Process {
	return Start(n.owner, nil, logs+"/"+argv[0], exec.Command(argv[0], argv[1:]...))
}

// startContainerd starts or restarts the runtime, with a primary CNI in these directories.
func (n *node) startContainerd(t T, confDir, binDir, more string) {
	if n.containerd != nil {
		n.containerd.Kill()
	}
	Write(t, confDir+"/10-pods.conflist", conflist)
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

func (n *node) start(t T) {
	n.run("kube-controller-manager", "--kubeconfig="+Kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--root-ca-file="+CAFile, "--service-account-private-key-file="+AccountKey,
		"--flex-volume-plugin-dir=/run/flex", "--node-monitor-period=1s", "--kube-api-qps=200")
	n.run("kube-scheduler", "--kubeconfig="+Kubeconfig, "--leader-elect=false", "--secure-port=0")
	n.startContainerd(t, "/etc/cni/net.d", "/opt/cni/bin", "")
	n.importImages(t)
	n.startKubelet(t)
	n.startKubeProxy(t)

	Eventually(t, 2*time.Minute, func() error {
		rootErr := n.Try("GET", "/api/v1/namespaces/default/configmaps/kube-root-ca.crt", nil, nil)
		taints, nodeErr := n.taints()
		err := errors.Join(rootErr, nodeErr, Expect(taints == "[]", "it has the taints %s", taints))
		return Expect(err == nil, "the node is not ready: %v\n%s", err, Tail(Read(logs+"/kubelet"), 15))
	})
}

func (n *node) importImages(t T) {
	Run(t, nil, standinImage(t), "ctr", "-n", "k8s.io", "images", "import", "-")
	Run(t, nil, "", "ctr", "-n", "k8s.io", "images", "import", Repo("dist/install-cni.tar"))
	for name := range strings.FieldsSeq(Run(t, nil, "", "ctr", "-n", "k8s.io", "images", "ls", "-q")) {
		if strings.Contains(name, "/install-cni:") {
			n.image = name
		}
	}
}

func (n *node) startKubelet(t T) {
	var files unix.Rlimit
	Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	Write(t, "/run/kubelet.json", JSON(Object{
		"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
		// Only this network namespace can reach the kubelet, so it asks for no credentials.
		"authentication": Object{"anonymous": Object{"enabled": true}, "webhook": Object{"enabled": false}},
		"authorization":  Object{"mode": "AlwaysAllow"},

		"containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
		"cgroupDriver":             "cgroupfs", "failCgroupV1": false, "failSwapOn": false,
		"oomScoreAdj": 0, "maxOpenFiles": files.Max, "protectKernelDefaults": true,
		"volumePluginDir": "/run/flex", "resolvConf": "", "evictionHard": Object{"memory.available": "50Mi"},
		"imageGCHighThresholdPercent": 100, "localStorageCapacityIsolation": false,
	}))
	n.run("kubelet", "--config=/run/kubelet.json", "--kubeconfig="+Kubeconfig, "--node-ip="+NodeIP)
}

func (n *node) startKubeProxy(t T) {
	Write(t, "/run/proxy.json", JSON(Object{
		"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "iptables",
		"clientConnection": Object{"kubeconfig": Kubeconfig}, "clusterCIDR": "10.245.0.0/24", "oomScoreAdj": 0,
		// It must leave conntrack alone: the size is the machine's, and the module may not be loaded yet.
		"conntrack": Object{"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
	}))
	n.run("kube-proxy", "--config=/run/proxy.json")
}

func (n *node) taints() (string, error) {
	var node struct {
		Spec struct{ Taints []struct{ Key string } }
	}
	err := n.Try("GET", "/api/v1/nodes/"+nodeName, nil, &node)
	return fmt.Sprint(node.Spec.Taints), err
}

// standinImage returns an image that holds bin/standin alone, in the form of docker save.
func standinImage(t T) string {
	pack := func(files map[string]string) string {
		var b bytes.Buffer
		w := tar.NewWriter(&b)
		for name, text := range files {
			Must(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(text))}))
			_, err := w.Write([]byte(text))
			Must(t, err)
		}
		Must(t, w.Close())
		return b.String()
	}
	layer := pack(map[string]string{"standin": Read(Repo("bin/standin"))})
	manifest := Object{"Config": "config.json", "RepoTags": []string{standin}, "Layers": []string{"layer.tar"}}
	config := Object{
		"os": "linux", "architecture": runtime.GOARCH, "config": Object{"Entrypoint": []string{"/standin"}},
		"rootfs": Object{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(layer)))}},
	}
	return pack(map[string]string{
		"layer.tar": layer, "manifest.json": JSON([]Object{manifest}), "config.json": JSON(config),
	})
}
