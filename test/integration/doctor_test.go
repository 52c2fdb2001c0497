package integration

import (
	"encoding/json"
	"os"
	"slices"
	"testing"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

// finding waits until doctor has a finding with these words in its problem or its fix.
func finding(t *testing.T, n *Node, check string, words ...string) {
	t.Helper()
	Eventually(t, afterSweep, func() error {
		out := n.Operator("doctor", "-o", "json")
		var found []agentapi.Finding
		_ = json.Unmarshal([]byte(out.Stdout), &found)
		return Expect(out.Status == 1 && slices.ContainsFunc(found, func(f agentapi.Finding) bool {
			return f.Check == check && f.Fix != "" && contains(f.Problem+f.Fix, words...) == nil
		}), "doctor has no finding %s with %q: %+v", check, words, out)
	})
}

func silent(t *testing.T, n *Node) {
	t.Helper()
	Eventually(t, afterSweep, func() error {
		out := n.Operator("doctor")
		return Expect(out.Status == 0 && out.Stdout == "No problems found.\n", "doctor says %+v", out)
	})
}

func TestDoctorIsSilentOnAHealthyNode(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		meshNode(n, backend)
		n.NewPod(n.Namespace(true), Spec{Families: dualStack}).Add().Run()
		sidecarPod(n, nil).Add().Run()
		plainPod(n).Add().Run()
		silent(t, n)
	})
}

// The findings about the disk, the config directory and EKS are tested with those features.
func TestDoctorFindsEachFault(t *testing.T) {
	type fault struct {
		env   Env
		cause func(*Node, *Pod)
		check string
		words []string
	}
	subtests(t, map[string]fault{
		"the runtime uses another file": {Env{"CNI_CONF_NAME": "10-pods.conflist"}, func(n *Node, _ *Pod) {
			Write(n.T, n.ConfDir+"/05-first.conflist", Primary)
		}, "install", []string{"05-first.conflist, which lacks the plugin"}},
		"another platform's binaries": {nil, func(n *Node, _ *Pod) {
			Must(n.T, os.Remove(n.BinDir+"/bridge"))
			Write(n.T, n.HostRoot()+"/home/kubernetes/bin/bridge", "")
		}, "directories", []string{"global.platform=gke"}},
		"a policy drops probes": {nil, func(n *Node, p *Pod) {
			const deny = "table ip deny { chain in { type filter hook input priority 0; ip saddr 169.254.7.127 drop; }; }"
			Run(n.T, p.NS, deny, "nft", "-f", "-")
		}, "probe", []string{"does not get through", "cilium.probePolicy"}},
		"a sandboxed runtime": {nil, func(n *Node, p *Pod) {
			name := "gvisor-" + n.Name
			class := Object{"metadata": Object{"name": name}, "handler": "runsc"}
			n.API(n.T, "POST", "/apis/node.k8s.io/v1/runtimeclasses", class)
			n.NewPod(p.Namespace, Spec{Fields: Object{"runtimeClassName": name}}).Add()
		}, "sandboxed-runtime", []string{"gvisor"}},
		"a pod that cannot be found": {nil, func(n *Node, p *Pod) {
			n.NewPod(p.Namespace, Spec{}).Report(Object{"phase": "Running"})
		}, "pod", []string{"unknown", "install-cni explain"}},
	}, func(t *testing.T, n *Node, f fault) {
		_, _, pod := meshNode(n, f.env)
		silent(t, n)
		f.cause(n, pod)
		finding(t, n, f.check, f.words...)
	})
}

func TestDoctorMissesZtunnelAndNRI(t *testing.T) {
	n := newNode(t)
	n.StartAgent(Env{"NRI_ENABLED": "true"})
	finding(t, n, "ztunnel", "No ztunnel is connected")
	finding(t, n, "nri", "not connected", "nri.sock")
}

// No feature can be taken out of the kernel, but iptables can be denied its part of one.
func TestDoctorTriesTheKernel(t *testing.T) {
	n := newNode(t)
	Must(t, os.Mkdir(n.Root+"/extensions", 0o755))
	agent := n.LaunchAgent(sidecarOnly, Backends["iptables-nft"], Env{"XTABLES_LIBDIR": "/extensions"})
	unready(t, agent, "cannot capture pods with iptables-nft")
	finding(t, n, "kernel", "cannot redirect traffic", "xt_REDIRECT")
}

func TestDoctorReadsCiliumsSettings(t *testing.T) {
	n := newNode(t)
	n.Grant(Rule("", "configmaps", "get"))
	const path = "/api/v1/namespaces/kube-system/configmaps"
	harmless := Env{"cni-exclusive": "false", "enable-bpf-masquerade": "true"}
	n.API(t, "POST", path, Object{"metadata": Object{"name": "cilium-config"}, "data": harmless})
	meshNode(n)
	silent(t, n)
	harmful := Env{"cni-exclusive": "true", "install-no-conntrack-iptables-rules": "true"}
	n.API(t, "PATCH", path+"/cilium-config", Object{"data": harmful})
	finding(t, n, "cilium-exclusive", "cni.exclusive=false")
	finding(t, n, "cilium-no-conntrack", "installNoConntrackIptablesRules=false")
	n.API(t, "PATCH", path+"/cilium-config", Object{"data": Env{"kube-proxy-replacement": "true"}})
	finding(t, n, "cilium-socket-lb", "socketLB.hostNamespaceOnly=true")
	finding(t, n, "cilium-masquerade", "bpf.masquerade=false")
}

func TestDoctorReadsCalicosSettings(t *testing.T) {
	n := newNode(t)
	meshNode(n)
	silent(t, n)

	felix := foreignKind{"crd.projectcalico.org", "v1", "felixconfigurations", "FelixConfiguration", "Cluster"}
	path := felix.define(t)
	set := func(spec Object) {
		_ = cluster.Try("DELETE", path+"/default", nil, nil)
		cluster.API(t, "POST", path, Object{
			"apiVersion": felix.group + "/v1", "kind": felix.kind, "metadata": Object{"name": "default"}, "spec": spec,
		})
	}
	t.Cleanup(func() { cluster.API(t, "DELETE", path+"/default", nil) })
	// The agent may not read this yet.
	set(Object{"bpfEnabled": true})
	silent(t, n)

	rule := Rule(felix.group, felix.plural, "get")
	rule["resourceNames"] = []string{"default"}
	n.Grant(rule)
	const mode, older = "bpfConnectTimeLoadBalancing", "bpfConnectTimeLoadBalancingEnabled"
	for _, harmful := range []Object{
		{"bpfEnabled": true},
		{"bpfEnabled": true, mode: "TCP", older: false},
		{"bpfEnabled": true, mode: "Enabled"},
		{"bpfEnabled": true, older: true},
	} {
		set(harmful)
		finding(t, n, "calico-connect-time-lb", mode+"=Disabled")
	}
	for _, harmless := range []Object{
		{},
		{"bpfEnabled": false, mode: "TCP"},
		{"bpfEnabled": true, mode: "Disabled"},
		{"bpfEnabled": true, older: false},
	} {
		set(harmless)
		silent(t, n)
	}
}

func TestDoctorOnAMultusNode(t *testing.T) {
	n := newNode(t)
	n.StartAgent(sidecarOnly, Env{"CHAINED_CNI_PLUGIN": "false"})
	sidecarPod(n, Object{"k8s.v1.cni.cncf.io/networks": `[{"name":"istio-cni"}]`})
	plainPod(n)
	silent(t, n)
	pod := sidecarPod(n, Object{"k8s.v1.cni.cncf.io/networks": "macvlan-conf"})
	finding(t, n, "multus", pod.String(), "kubectl istio-cni annotate")
	Must(t, contains(n.Operator("doctor").Stdout, "multus", "Fix:"))
}
