// Package e2e installs the chart on real kubelets and containerd, and runs real pods. Run it with make e2e.
package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

const (
	nodeName = "node1"
	standin  = "localhost/standin:1"
	conflist = "{\r\n\t\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"plugins\": [\r\n" +
		`{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, ` +
		`"ipam": {"type": "host-local", "subnet": "10.245.0.0/24"}}` + "\r\n]}"
)

// A cluster is the control plane and the first node. The tests run on that node's machine.
type cluster struct {
	*Cluster
	*node
	// image is the name of the agent's image.
	image string
}

var (
	live         *cluster
	agentArchive = Repo("dist/install-cni.tar")
)

func TestMain(m *testing.M) {
	start := func(t T, cmd *exec.Cmd) { inCgroup(t, cmd, func() { Must(t, cmd.Start()) }) }
	MainWith(start, func(t T) int {
		if number := os.Getenv(workerVariable); number != "" {
			runWorker(t, number)
		}
		live = startCluster(t)
		return m.Run()
	})
}

func startCluster(t T) *cluster {
	// All that Kubernetes writes stays in memory, and away from the real machine.
	for _, dir := range []string{"/etc", "/opt", "/var/lib", "/var/log"} {
		Overlay(t, dir)
	}
	// A pull of the agent's image then fails at once. To look its registry up would hold the pod for a minute.
	// The old file goes first, since it may be a link that leads out of the overlay.
	Must(t, os.RemoveAll("/etc/hosts"))
	Write(t, "/etc/hosts", "127.0.0.1 localhost registry.example\n::1 localhost\n")
	makeDisk(t, "")
	first := &node{name: nodeName, ip: NodeIP, owner: t}
	first.prepare(t)
	// Both ends of the link stay here, so the default route leads nowhere.
	const network = `link add node0 up type veth peer name void0
		link set void0 up
		addr add ` + NodeIP + `/24 dev node0
		route add default dev node0`
	Run(t, nil, network, "ip", "-batch", "-")
	LoadLegacyIptables(t)

	c := &cluster{Cluster: StartCluster(t), node: first}
	c.run("kube-controller-manager", "--kubeconfig="+Kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--root-ca-file="+CAFile, "--service-account-private-key-file="+AccountKey,
		"--flex-volume-plugin-dir=/run/flex", "--node-monitor-period=1s", "--kube-api-qps=200")
	c.run("kube-scheduler", "--kubeconfig="+Kubeconfig, "--leader-elect=false", "--secure-port=0")
	Write(t, usualConflist, conflist)
	c.start(t, Kubeconfig)
	Run(t, nil, "", ctr("images", "import", agentArchive)...)
	for name := range strings.FieldsSeq(Run(t, nil, "", ctr("images", "ls", "-q")...)) {
		if strings.Contains(name, "/install-cni:") {
			c.image = name
		}
	}

	Eventually(t, patience, func() error {
		rootErr := c.Try("GET", "/api/v1/namespaces/default/configmaps/kube-root-ca.crt", nil, nil)
		taints, nodeErr := c.taints(nodeName)
		err := errors.Join(rootErr, nodeErr, Expect(taints == "[]", "it has the taints %s", taints))
		return Expect(err == nil, "the node is not ready: %v\n%s", err, Tail(Read(logs+"/kubelet"), 15))
	})
	kubectl(t, "create", "namespace", "istio-system")
	return c
}

func (c *cluster) taints(name string) (string, error) {
	var node struct {
		Spec struct{ Taints []struct{ Key string } }
	}
	err := c.Try("GET", "/api/v1/nodes/"+name, nil, &node)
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
