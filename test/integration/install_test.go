package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

func installed(n *Node, a *Agent) func() error {
	return func() error { return errors.Join(n.Installed(), a.Ready()) }
}

func unchanged(path, text string) error {
	return Expect(Read(path) == text, "%s holds %q, want %q", path, Read(path), text)
}

// files returns the text of all that is in the config directory.
func files(n *Node) (all string) {
	Must(n.T, filepath.Walk(n.ConfDir, func(path string, info os.FileInfo, err error) error {
		if err == nil {
			all += fmt.Sprintln(path, info.Mode(), Read(path))
		}
		return err
	}))
	return all
}

func runtimeVersion(n *Node, version string) {
	status := Object{"nodeInfo": Object{"containerRuntimeVersion": version}}
	n.API(n.T, "PATCH", "/api/v1/nodes/"+n.Name+"/status", Object{"status": status})
}

func TestInstallerAgainstItsPrimary(t *testing.T) {
	n := newNode(t)
	half := Primary[:len(Primary)/2]
	Write(t, n.Conflist, half)
	agent := n.LaunchAgent()
	unready(t, agent, "10-pods.conflist is not a usable network config")
	Must(t, unchanged(n.Conflist, half))
	file, err := os.OpenFile(n.Conflist, os.O_WRONLY|os.O_APPEND, 0)
	Must(t, err)
	_, err = file.WriteString(Primary[len(half):])
	Must(t, errors.Join(err, file.Close()))
	Eventually(t, soon, installed(n, agent))

	t.Log("overwritten in place, and with stale and repeated entries")
	const stale = `[{"type":"istio-cni"},{"type":"portmap"},{"type":"istio-cni","old":1},`
	for _, text := range []string{Primary, strings.Replace(Primary, "[", stale, 1)} {
		Write(t, n.Conflist, text)
		Eventually(t, soon, installed(n, agent))
	}
	Must(t, Expect(len(n.Chain()) == 3, "the chain is %v", n.Chain()))

	t.Log("a new first file")
	Write(t, n.ConfDir+"/05-cilium.conflist", strings.Replace(Primary, "pods", "cilium", 1))
	Eventually(t, soon, func() error {
		kept := strings.Contains(Read(n.Conflist), "istio-cni")
		return errors.Join(installed(n, agent)(), Expect(!kept, "the old file keeps our entry"))
	})

	t.Log("a deleted binary and a new token")
	Must(t, os.Remove(n.BinDir+"/istio-cni"))
	token := n.RotateToken()
	Eventually(t, soon, func() error {
		renewed := strings.Contains(Read(n.RunDir+"/istio-cni-kubeconfig"), token)
		return errors.Join(unix.Access(n.BinDir+"/istio-cni", unix.X_OK), Expect(renewed, "the token is old"))
	})
	Must(t, Expect(!strings.Contains(n.Log(), token[len(token)-20:]), "the token is in the log"))
}

func TestInstallerSlowsDownInAFight(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	undone := 0
	undo := func() {
		if Read(n.Conflist) != Primary {
			Write(t, n.Conflist, Primary)
			undone++
		}
	}
	Eventually(t, afterSweep, func() error {
		undo()
		return contains(fmt.Sprint(agent.Ready()), "keeps undoing", "cni.exclusive=false")
	})
	undone = 0
	for range 300 {
		undo()
		time.Sleep(10 * time.Millisecond)
	}
	Must(t, Expect(undone < 10, "the agent wrote %d times in a fight", undone))
	Eventually(t, afterSweep, installed(n, agent))
}

func TestInstallerWaitsOutTheDisk(t *testing.T) {
	causes := map[string]string{"full": "no space left", "read-only": "read-only file system"}
	subtests(t, causes, func(t *testing.T, n *Node, cause string) {
		Must(t, unix.Mount("tmpfs", n.ConfDir, "tmpfs", 0, "size=4k"))
		Write(t, n.Conflist, Primary)
		if cause != "no space left" {
			Must(t, unix.Mount("", n.ConfDir, "", unix.MS_REMOUNT|unix.MS_RDONLY, "size=1m"))
		}
		agent := n.LaunchAgent()
		unready(t, agent, cause)
		Must(t, unchanged(n.Conflist, Primary))
		Must(t, Expect(agent.Metric("istio_cni_install_ready") == 0, "the gauge says ready"))
		failures := agent.Metric(`istio_cni_installs_total{result="CREATE_CNI_CONFIG_FAILURE"}`)
		Must(t, Expect(failures > 0, "the failure was not counted"))
		finding(t, n, "install", cause)
		Must(t, unix.Mount("", n.ConfDir, "", unix.MS_REMOUNT, "size=1m"))
		Eventually(t, soon, installed(n, agent))
	})
}

func TestWrongDirectoryNamesThePlatform(t *testing.T) {
	n := newNode(t)
	Must(t, os.Remove(n.Conflist))
	agent := n.LaunchAgent()
	unready(t, agent, "waiting for the primary CNI", "global.platform")
	Write(t, n.HostRoot()+"/var/snap/microk8s/current/args/cni-network/10-calico.conflist", Primary)
	unready(t, agent, "wrong directory", "global.platform=microk8s")
	finding(t, n, "directories", "global.platform=microk8s")
}

func TestDropIn(t *testing.T) {
	n := newNode(t)
	n.StartAgent().Stop()
	runtimeVersion(n, "containerd://2.0.5")
	agent := n.LaunchAgent(Env{"CNI_DROP_IN": "true"})
	unready(t, agent, "containerd://2.0.5", "ignores drop-in files")
	runtimeVersion(n, "containerd://2.1.4-k3s1")
	Eventually(t, soon, func() error { return errors.Join(installed(n, agent)(), unchanged(n.Conflist, Primary)) })

	Write(t, n.Conflist, strings.Replace(Primary, "pods", "renamed", 1))
	Eventually(t, soon, func() error {
		return errors.Join(installed(n, agent)(), unchanged(n.ConfDir+"/pods/zz-istio-cni.conf", ""))
	})
	agent.Stop()
	Write(t, n.Conflist, strings.Replace(Primary, "pods", "renamed", 1))
	Must(t, sidecarPod(n, nil).Add().Is(Sidecar))

	n.StartAgent(Env{"CNI_DROP_IN": "false"})
	Must(t, errors.Join(n.Installed(), contains(Read(n.Conflist), "istio-cni")))
}

func TestNoCredentialOnTheHost(t *testing.T) {
	n := newNode(t)
	n.StartAgent().Stop()
	agent := n.StartAgent(Env{"WRITE_KUBECONFIG": "false"})
	Must(t, errors.Join(unchanged(n.RunDir+"/istio-cni-kubeconfig", ""), sidecarPod(n, nil).Add().Is(Sidecar)))
	agent.Stop()
	refused(t, plainPod(n).Call(Call{}), 11, "cannot tell")
}

func TestPrimaryThatGoesFromConfToConflist(t *testing.T) {
	n := newNode(t)
	Must(t, os.Remove(n.Conflist))
	Write(t, n.ConfDir+"/10-pods.conf", `{"cniVersion":"0.3.1","name":"pods","type":"bridge"}`)
	n.StartAgent(sidecarOnly)
	silent(t, n)
	Write(t, n.Conflist, Primary)
	finding(t, n, "install", "10-pods.conf keeps the runtime from using")
}

func TestABrokenPrimaryDoesNotChangeTheNetwork(t *testing.T) {
	modes := map[string]string{"copy": "ISTIO_OWNED_CNI_CONFIG", "drop-in": "CNI_DROP_IN"}
	subtests(t, modes, func(t *testing.T, n *Node, mode string) {
		runtimeVersion(n, "cri-o://1.33.0")
		Write(t, n.ConfDir+"/87-podman.conflist", strings.Replace(Primary, "pods", "podman", 1))
		agent := n.StartAgent(Env{mode: "true"})
		before := files(n)
		Write(t, n.Conflist, "")
		time.Sleep(5 * time.Second)
		unready(t, agent, "10-pods.conflist is not a usable")
		agent.Kill()
		Write(t, n.Conflist, Primary)
		Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))
	})
}

func TestFirstFileThatNoRuntimeCanUse(t *testing.T) {
	n := newNode(t)
	Write(t, n.ConfDir+"/05-first.conflist", `{"cniVersion":"1.0.0","name":"x","type":"bridge"}`)
	before := files(n)
	agent := n.LaunchAgent()
	unready(t, agent, "05-first.conflist", "lists no plugins")
	Must(t, Expect(files(n) == before, "the directory holds\n%s", files(n)))

	// CRI-O passes over a broken file, so the next one needs the plugin.
	Write(t, n.ConfDir+"/05-first.conflist", "{")
	Eventually(t, afterSweep, func() error { return contains(Read(n.Conflist), "istio-cni") })
	unready(t, agent, "05-first.conflist is not a usable")
}
