package integration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

func with(config, changes Object) Object {
	config = maps.Clone(config)
	maps.Copy(config, changes)
	return config
}

func TestPrevResultIsPassedOnWholeInEachVersion(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		pod := sidecarPod(n, nil)
		Must(t, contains(pod.Must(Call{Verb: "VERSION", Stdin: "{}"}).Stdout, `"`+version+`"`))
		result := with(pod.Result(), Object{
			"cniVersion": version,
			"vendor":     Object{"id": json.Number("9007199254740993")},
			"routes":     []Object{{"dst": "0.0.0.0/0", "mtu": 1400}},
		})
		config := with(n.Config(), Object{"cniVersion": version, "prevResult": result, "unknown": 1})
		out := pod.Must(Call{Config: config}).Stdout
		Must(t, errors.Join(pod.Is(Sidecar), Expect(out == JSON(result), "got %s, want %s", out, JSON(result))))
	}
}

func TestBadInputIsNamedAndWritesNothing(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	pod, fifo := sidecarPod(n, nil), n.Root+"/fifo"
	Must(t, unix.Mkfifo(fifo, 0o600))
	before := netState(t, pod.NS) + netState(t, n.NS)
	badResult := Object{"ips": []Object{{"address": "nonsense"}}}
	for _, c := range []struct {
		call  Call
		code  int
		cause string
	}{
		{Call{Stdin: `{"cniVersion": "1.0.0", "na`}, 6, "unexpected end of JSON"},
		{Call{Stdin: JSON(n.Config()) + strings.Repeat(" ", 1<<20)}, 7, "larger than the limit"},
		{Call{Config: with(n.Config(), Object{"exclude_namespaces": "kube-system"})}, 6, "exclude_namespaces"},
		{Call{Config: with(n.Config(), Object{"force_iptables_binary": "old"})}, 7, `"old"`},
		{Call{Config: with(n.Config(), Object{"prevResult": badResult})}, 6, "prevResult"},
		{Call{Config: with(n.Config(), Object{"cniVersion": "9.0.0"})}, 1, "incompatible"},
		{Call{Env: Env{"CNI_NETNS": ""}}, 4, "CNI_NETNS"},
		{Call{Env: Env{"CNI_NETNS": "/run/missing"}}, 8, "no such file"},
		{Call{Env: Env{"CNI_NETNS": n.Conflist}}, 8, "not a network namespace"},
		{Call{Env: Env{"CNI_NETNS": fifo}}, 8, "not a network namespace"},
		{Call{Env: Env{"CNI_NETNS": "/proc/self/ns/uts"}}, 8, "not a network namespace"},
		{Call{Env: Env{"CNI_NETNS": PathOf(t, n.NS)}}, 8, "the host's network namespace"},
		{Call{Env: Env{"CNI_ARGS": pod.Args() + ";K8S_POD_UID=another"}}, 11, `"another"`},
		{Call{Env: Env{"CNI_ARGS": pod.Args() + ";K8S_POD_NAME=missing"}}, 11, "missing"},
	} {
		refused(t, pod.Call(c.call), c.code, c.cause)
	}
	Must(t, Expect(netState(t, pod.NS)+netState(t, n.NS) == before, "a refused ADD wrote something"))
	Must(t, contains(n.Log(), "not a network namespace"))
	Must(t, pod.Add().Is(Sidecar))
}

func TestBadAnnotationIsNamedWithOrWithoutTheAgent(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	badAnnotations := map[string]string{
		traffic + "excludeOutboundPorts":    "80;443",
		traffic + "excludeOutboundIPRanges": "10.0.0.0/33",
		traffic + "includeInboundPorts":     "70000",
		traffic + "excludeInterfaces":       "eth0 -j ACCEPT",
		"sidecar.istio.io/interceptionMode": "BPF",
	}
	for range 2 {
		for key, value := range badAnnotations {
			pod := sidecarPod(n, Object{key: value})
			refused(t, pod.Call(Call{}), 7, key, value)
			Must(t, pod.Is(Free))
		}
		agent.Kill()
	}
}

func TestBadSocketMessagesAreRefused(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	for message, cause := range map[string]string{
		"{broken\n":                  "invalid character",
		strings.Repeat(" ", 1<<20+1): "larger than the limit",
		`{"op":"dance"}` + "\n":      "does not know",
		`{"op":"add"}` + "\n":        "descriptor",
	} {
		conn, err := net.Dial("unix", n.RunDir+"/agent.sock")
		Must(t, err)
		_, _ = conn.Write([]byte(message))
		var reply struct{ Error string }
		Must(t, errors.Join(json.NewDecoder(conn).Decode(&reply), conn.Close(), contains(reply.Error, cause)))
	}
	Must(t, sidecarPod(n, nil).Add().Is(Sidecar))
}

// cached waits until the agent has heard of the pods.
func cached(t *testing.T, pods ...*Pod) {
	for _, p := range pods {
		Eventually(t, soon, func() error { return contains(p.Node.Operator("explain", p.String()).Stdout, "Mode:") })
	}
}

func TestAddKeepsTheAPIServerOffItsPath(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	z := n.StartZtunnel()
	sidecar, plain, ambient, late := sidecarPod(n, nil), plainPod(n), ambientPod(n), ambientPod(n)
	cached(t, sidecar, plain, ambient, late)
	before := n.Requests()
	Must(t, errors.Join(sidecar.Add().Is(Sidecar), plain.Add().Is(Free)))
	Eventually(t, soon, enrolled(ambient.Add(), z))
	requests := n.Requests() - before
	Must(t, Expect(requests == 1, "three ADDs made %d requests, want the ambient pod's annotation alone", requests))

	n.CutAPI()
	Must(t, errors.Join(late.Add().Is(Ambient), late.ServedBy(z), late.Annotated(false)))
	n.RestoreAPI()
	Eventually(t, afterSweep, enrolled(late, z))
}

func TestPluginWithoutTheAgent(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		n.StartAgent(backend).Kill()
		sidecar, plain := sidecarPod(n, nil).Add(), plainPod(n).Add()
		Must(t, errors.Join(sidecar.Is(Sidecar), plain.Is(Free)))
		refused(t, ambientPod(n).Call(Call{}), 11, "ambient pod", "istio-cni-node")
		sidecar.Must(Call{Verb: "CHECK"})
		flush(t, sidecar.NS)
		refused(t, sidecar.Call(Call{Verb: "CHECK"}), 100, "not in place")

		n.CutAPI()
		refused(t, plainPod(n).Call(Call{}), 11, "cannot tell", "istio-cni-node", "API server")
		n.NewPod("kube-system", Spec{}).Add()
		n.NewPod(n.System, Spec{Name: "istio-cni-node-abcde"}).Add()
		plain.Must(Call{Env: Env{"CNI_ARGS": ""}})
		plain.Must(Call{Verb: "STATUS", Config: with(n.Config(), Object{"cniVersion": "1.1.0"})})
		plain.DestroySandbox()
		plain.Must(Call{Verb: "DEL"})
		broken := with(n.Config(), Object{"prevResult": "broken"})
		plain.Must(Call{Verb: "DEL", Env: Env{"CNI_NETNS": ""}, Config: broken})

		// The record that the plugin wrote lets the next agent find the sandbox, which has no process.
		n.RestoreAPI()
		n.StartAgent(backend)
		Eventually(t, soon, is(sidecar, Sidecar))
	})
}

func TestPluginReadsTheOlderConfigAndNeedsNoPrograms(t *testing.T) {
	n := newNode(t)
	n.StartAgent().Kill()
	kubeconfig := n.ConfDir + "/ZZZ-istio-cni-kubeconfig"
	Write(t, kubeconfig, strings.ReplaceAll(fmt.Sprintf(`# written by hand
current-context: old
contexts:
- {name: old, context: {cluster: local, user: cni}}
clusters:
- name: local
  cluster: {server: "https://%s:6443/", certificate-authority: %s}
users:
- name: cni
  user: {token: %s}
`, NodeIP, CAFile, n.RotateToken()), "\n", "\r\n"))
	pod, excluded := sidecarPod(n, nil), sidecarPod(n, nil)
	config := Object{
		"cniVersion": "0.3.1", "name": "istio-cni", "type": "istio-cni", "log_level": "info",
		"kubernetes": Object{
			"kubeconfig":         kubeconfig,
			"cni_bin_dir":        n.BinDir,
			"exclude_namespaces": []string{excluded.Namespace},
		},
	}
	call := Call{Env: Env{"PATH": "/missing"}, Stdin: JSON(config)}
	pod.Must(call)
	excluded.Must(call)
	Must(t, errors.Join(pod.Is(Sidecar), excluded.Is(Free)))
}

func TestGCDropsTheSandboxesThatAreNotListed(t *testing.T) {
	n := newNode(t)
	agent, z := n.StartAgent(), n.StartZtunnel()
	kept, stale := ambientPod(n).Add(), ambientPod(n).Add()
	valid := []Object{{"containerID": kept.ContainerID, "ifname": "eth0"}}
	gc := with(n.Config(), Object{"cniVersion": "1.1.0", "cni.dev/valid-attachments": valid})
	kept.Must(Call{Verb: "GC", Stdin: JSON(with(gc, Object{"name": "another-network"}))})
	Must(t, stale.ServedBy(z))
	kept.Must(Call{Verb: "GC", Stdin: JSON(gc)})
	Eventually(t, soon, func() error {
		isDropped := len(z.Workloads()) == 1 && !agent.Holds()[stale.NS.ID]
		return errors.Join(kept.ServedBy(z), Expect(isDropped, "the stale sandbox is still held"))
	})
}

func TestOtherRuntimes(t *testing.T) {
	const hash = "0123456789abcdef0123456789abcdef"
	subtests(t, map[string]func(*Node) *Pod{
		"static pod": func(n *Node) *Pod {
			mirror := Object{"kubernetes.io/config.mirror": hash, "kubernetes.io/config.hash": hash}
			p := n.NewPod(n.Namespace(true), Spec{Annotations: mirror, Fields: Object{"serviceAccountName": ""}})
			p.RuntimeUID = hash
			return p
		},
		"no UID": func(n *Node) *Pod {
			p := ambientPod(n)
			p.RuntimeUID = ""
			return p
		},
		"a path that the agent cannot see": func(n *Node) *Pod {
			p := ambientPod(n)
			Must(n.T, os.Remove(p.Netns))
			p.Netns = PathOf(n.T, p.NS)
			return p
		},
	}, func(t *testing.T, n *Node, create func(*Node) *Pod) {
		agent, z := n.StartAgent(), n.StartZtunnel()
		pod := create(n).Add()
		served := func() error {
			isServed := z.Workloads()[pod.UID].NS == pod.NS.ID
			return errors.Join(Expect(isServed, "ztunnel has %v", z.Workloads()), pod.Annotated(true), pod.Is(Ambient))
		}
		Eventually(t, soon, served)
		if pod.RuntimeUID == "" {
			pod.RuntimeUID = pod.UID
		}
		pod.Run()
		agent.Kill()
		Must(t, z.Stop())
		n.StartAgent()
		z = n.StartZtunnel()
		Eventually(t, soon, served)
	})
}

// Multus finds a config by its name, and runs each attachment as a network of its own, with no prevResult.
func TestMultusDelegateBesideMacvlan(t *testing.T) {
	n := newNode(t)
	n.StartAgent(Env{"CHAINED_CNI_PLUGIN": "false", "CNI_CONF_NAME": "istio-cni.conf"})
	z := n.StartZtunnel()
	ip(t, n.NS, "link add lan0 up type veth peer name lan1", "link set lan1 up")
	Write(t, n.ConfDir+"/macvlan.conf", JSON(Object{
		"cniVersion": "0.3.1", "name": "macvlan-conf", "type": "macvlan", "master": "lan0",
		"ipam": Object{"type": "host-local", "subnet": "172.31.0.0/24", "dataDir": n.Root + "/ipam"},
	}))
	cni := libcni.NewCNIConfigWithCacheDir([]string{n.BinDir, Repo(".tools/bin")}, n.Root+"/cache", nil)
	attach := func(p *Pod, name, ifname string) (result Object) {
		list, err := libcni.LoadNetworkConf(n.ConfDir, name)
		Must(t, err)
		args := [][2]string{
			{"IgnoreUnknown", "true"},
			{"K8S_POD_NAMESPACE", p.Namespace},
			{"K8S_POD_NAME", p.Name},
			{"K8S_POD_UID", ""},
		}
		attachment := &libcni.RuntimeConf{ContainerID: p.ContainerID, NetNS: p.Netns, IfName: ifname, Args: args}
		Must(t, n.NS.Do(func() error {
			r, err := cni.AddNetworkList(context.Background(), list, attachment)
			return errors.Join(err, json.Unmarshal([]byte(JSON(r)), &result))
		}))
		return result
	}
	for mode, pod := range map[Mode]*Pod{Sidecar: sidecarPod(n, nil), Ambient: ambientPod(n)} {
		attach(pod, "macvlan-conf", "net1")
		result := attach(pod, "istio-cni", "net2")
		delete(result, "dns")
		Must(t, Expect(reflect.DeepEqual(result, Object{"cniVersion": "0.3.1"}), "the plugin invented %v", result))
		Must(t, pod.Is(mode))
		Must(t, contains(Run(t, pod.NS, "", "ip", "-d", "addr", "show", "net1"), "macvlan", "172.31.0."))
		if mode == Ambient {
			Must(t, pod.ServedBy(z))
		}
	}
	primary := Read(filepath.Join(n.ConfDir, "10-pods.conflist"))
	Must(t, Expect(primary == Primary, "the standalone mode changed the primary config"))
}
