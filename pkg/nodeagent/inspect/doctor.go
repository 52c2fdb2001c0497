// Package inspect says what is wrong with a node, and how to put it right. Judge works on facts that are
// handed to it. docs/troubleshooting.md has a section for each check.
package inspect

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/settings"
)

// Facts are what the agent knows of its node.
type Facts struct {
	Settings *settings.Settings
	Backend  rules.Backend
	// Installer holds the findings about the node's files.
	Installer    []agentapi.Finding
	FailedTrials []Trial
	// Unprotectable is why PROTECT_RULES has no effect, and ProbeRule why that rule may not be in place.
	Unprotectable, ProbeRule error

	APIConnected, ZtunnelReady, GateConnected bool
	// GateExpected says that the gate is required, or has been connected before.
	GateExpected bool
	// DropIn says that our entry is in a drop-in file.
	DropIn bool
	// UncalledPods counts the pods that have started without the plugin, if it has never been called.
	UncalledPods int
	// Cilium is the data of Cilium's ConfigMap.
	Cilium map[string]string
	Pods   []Pod
	Probes []*Probe
}

// A Pod is one pod as it is now.
type Pod struct {
	agentapi.PodStatus
	// Networks is its Multus annotation.
	Networks         string
	SandboxedRuntime string
	AnnotationErr    error
	Contested        bool
}

type findings []agentapi.Finding

func (f *findings) add(check, problem, fix string) { f.addFor("", check, problem, fix) }

func (f *findings) addFor(pod, check, problem, fix string) {
	problem = strings.ReplaceAll(problem, "\n", "; ")
	*f = append(*f, agentapi.Finding{Check: check, Problem: problem, Fix: fix, Pod: pod})
}

// Judge returns the findings, in order of their checks.
func Judge(facts Facts) []agentapi.Finding {
	f := findings(slices.Clone(facts.Installer))
	f.judgeKernel(facts)
	f.judgePeers(facts)
	f.judgeCilium(facts)
	for _, pod := range facts.Pods {
		f.judgePod(pod, facts)
	}
	for _, probe := range facts.Probes {
		f.judgeProbe(probe)
	}
	slices.SortStableFunc(f, func(a, b agentapi.Finding) int {
		return cmp.Or(cmp.Compare(a.Check, b.Check), cmp.Compare(a.Problem, b.Problem))
	})
	return f
}

func (f *findings) judgeKernel(facts Facts) {
	for _, trial := range facts.FailedTrials {
		f.add("kernel", fmt.Sprintf("With %s this node cannot %s: %v", facts.Backend, trial.Purpose, trial.Err),
			"Give the node's kernel "+trial.Modules+", or try the other value of NATIVE_NFTABLES.")
	}
	if facts.Unprotectable != nil {
		f.add("protection", fmt.Sprintf("PROTECT_RULES has no effect on this node: %v", facts.Unprotectable),
			"Use nftables on Linux 6.9 or later, or turn protectRules off. Rules are healed as usual meanwhile.")
	}
	if facts.ProbeRule != nil {
		f.add("probe", fmt.Sprintf("The node's probe rule cannot be written: %v", facts.ProbeRule),
			"Look for another program that holds the node's xtables lock, or keeps changing its rules.")
	}
}

func (f *findings) judgePeers(facts Facts) {
	set := facts.Settings
	if !facts.APIConnected {
		f.add("api-server", "The agent is not watching the API server, so it misses new pods and changed labels.",
			"Check that the node reaches the API server, and that the agent's service account may watch pods.")
	}
	if set.Mesh.Ambient && !facts.ZtunnelReady {
		f.add("ztunnel", "No ztunnel is connected, so no ambient pod can start here.",
			"Check that a ztunnel pod runs on this node and mounts the directory of "+set.ZtunnelSocket+".")
	}
	if facts.GateExpected && !facts.GateConnected {
		f.add("nri", "The NRI gate is not connected to "+set.NRISocket+", so it holds nothing back.",
			"Turn NRI on in the runtime (it is on from containerd 2.0 and CRI-O 1.30), or turn the gate off.")
	}
	if facts.UncalledPods > 0 {
		f.add("plugin-not-called", "Pods keep starting, and the runtime has never called the plugin.",
			"Set cniConfDir and cniBinDir, or global.platform, to the directories that the runtime reads.")
	}
}

func (f *findings) judgeCilium(facts Facts) {
	config, set := facts.Cilium, facts.Settings
	if config["cni-exclusive"] == "true" && set.Install.Chained && !facts.DropIn {
		f.add("cilium-exclusive", "Cilium runs in exclusive mode, in which it removes our entry from its config.",
			"Set cni.exclusive=false in Cilium's chart.")
	}
	if config["enable-bpf-masquerade"] == "true" && set.Mesh.Ambient {
		f.add("cilium-masquerade", "Cilium masquerades in BPF, which breaks the health probes of ambient pods.",
			"Set bpf.masquerade=false in Cilium's chart.")
	}
	replacesKubeProxy := slices.Contains([]string{"true", "strict"}, config["kube-proxy-replacement"])
	balancesSockets := replacesKubeProxy || config["bpf-lb-sock"] == "true"
	if balancesSockets && config["bpf-lb-sock-hostns-only"] != "true" {
		f.add("cilium-socket-lb",
			"Cilium's socket load balancer replaces a Service's address inside pods, so the mesh never sees the Service.",
			"Set socketLB.hostNamespaceOnly=true in Cilium's chart.")
	}
}

func (f *findings) judgePod(pod Pod, facts Facts) {
	name := pod.Namespace + "/" + pod.Name
	inMesh := pod.Mode != mesh.None
	if inMesh && !facts.Settings.Install.Chained && !facts.GateConnected && !mesh.MultusListsPlugin(pod.Networks) {
		f.addFor(name, "multus",
			name+" lacks istio-cni in "+annotation.Networks+", so Multus starts it without the plugin.",
			"Add "+mesh.MultusAttachment+" to that annotation; install-cni annotate does it for a manifest.")
	}
	if pod.Contested {
		f.addFor(name, "contested", "Something in "+name+" keeps undoing its rules.",
			"Stop the program that changes them. On nftables from Linux 6.9, protectRules keeps it from flushing them.")
	}

	// A missing ztunnel has a finding of its own.
	onlyLacksZtunnel := pod.Mode == mesh.Ambient && pod.State == agentapi.Unserved && !facts.ZtunnelReady
	switch {
	case inMesh && pod.SandboxedRuntime != "":
		f.addFor(name, "sandboxed-runtime",
			name+" has the runtime class "+pod.SandboxedRuntime+", whose own network stack these rules cannot reach.",
			"Use another runtime class, or take the pod out of the mesh.")
	case pod.AnnotationErr != nil && pod.State == agentapi.Unserved && !onlyLacksZtunnel:
		f.addFor(name, "annotation", fmt.Sprintf("%s is %s: %s", name, pod.State, pod.Problem),
			"Let the agent's service account patch pods/status, in RBAC and in any admission policy. "+
				"The agent keeps trying.")
	case !pod.State.Healthy() && !onlyLacksZtunnel:
		f.addFor(name, "pod", fmt.Sprintf("%s is %s: %s", name, pod.State, pod.Problem),
			"Run install-cni explain "+name+".")
	}
}

func (f *findings) judgeProbe(probe *Probe) {
	if probe.StrictSecurityGroup {
		f.addFor(probe.Pod, "eks-security-groups",
			probe.Pod+" has a security group in strict mode, which sends the node's traffic to it through the VPC.",
			"Set POD_SECURITY_GROUP_ENFORCING_MODE=standard on aws-node, and restart the pod.")
	}
	if probe.Err != nil {
		f.addFor(probe.Pod, "probe",
			fmt.Sprintf("A health probe to %s at %s does not get through: %v", probe.Pod, probe.Addr, probe.Err),
			"Let the probe addresses through network policies and the node's firewall; "+
				"with Cilium, set cilium.probePolicy=true in our chart.")
	}
}
