package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/settings"
)

// evidence is all that doctor's checks of a node go by.
type evidence struct {
	settings *settings.Settings
	backend  rules.Backend
	// installer holds the findings about the node's files.
	installer    []agentapi.Finding
	failedTrials []trial
	// unprotectable is why PROTECT_RULES=true has no effect, and probeRule why that rule may not be in place.
	unprotectable, probeRule error

	apiConnected, ztunnelReady, gateConnected bool
	// gateExpected says that the gate is required, or has been connected before.
	gateExpected bool
	// dropIn says that our entry is in a drop-in file.
	dropIn bool
	// uncalledPods counts the pods that have started without the plugin, if it has never been called.
	uncalledPods int
	// cilium and calico are zero where the settings of that primary CNI are absent, or may not be read.
	cilium ciliumConfig
	calico kube.FelixConfiguration
	pods   []Pod
	probes []*probe
}

// runChecks returns the findings, in the order of their checks' names.
func runChecks(found evidence) []agentapi.Finding {
	f := agentapi.Findings(slices.Clone(found.installer))
	checkKernel(&f, found)
	checkPeers(&f, found)
	checkCilium(&f, found)
	checkCalico(&f, found.calico)
	for _, pod := range found.pods {
		checkPod(&f, pod, found)
	}
	for _, probe := range found.probes {
		checkProbe(&f, probe, found)
	}
	slices.SortStableFunc(f, func(a, b agentapi.Finding) int {
		return cmp.Or(cmp.Compare(a.Check, b.Check), cmp.Compare(a.Problem, b.Problem))
	})
	return f
}

func checkKernel(f *agentapi.Findings, found evidence) {
	for _, trial := range found.failedTrials {
		f.Add("kernel", fmt.Sprintf("With %s this node cannot %s: %v", found.backend, trial.purpose, trial.err),
			"Give the node's kernel "+trial.modules+", or try the other value of NATIVE_NFTABLES.")
	}
	if found.unprotectable != nil {
		f.Add("protection", fmt.Sprintf("PROTECT_RULES has no effect on this node: %v", found.unprotectable),
			"Use nftables on Linux 6.9 or later, or turn protectRules off. Rules are healed as usual meanwhile.")
	}
	if found.probeRule != nil {
		f.Add("probe", fmt.Sprintf("The node's probe rule cannot be written: %v", found.probeRule),
			"Look for another program that holds the node's xtables lock, or keeps changing its rules.")
	}
}

func checkPeers(f *agentapi.Findings, found evidence) {
	set := found.settings
	if !found.apiConnected {
		f.Add("api-server", "The agent is not watching the API server, so it misses new pods and changed labels.",
			"Check that the node reaches the API server, and that the agent's service account may watch pods.")
	}
	if set.Mesh.Ambient && !found.ztunnelReady {
		f.Add("ztunnel",
			"No ztunnel is connected, so running ambient pods have no traffic, and no new one can start here.",
			"Check that a ztunnel pod runs on this node and mounts the directory of "+set.ZtunnelSocket+".")
	}
	if found.gateExpected && !found.gateConnected {
		f.Add("nri", "The NRI gate is not connected to "+set.NRISocket+", so it holds nothing back.",
			"Turn NRI on in the runtime (it is on from containerd 2.0 and CRI-O 1.30), or turn the gate off.")
	}
	if found.uncalledPods > 0 {
		f.Add("plugin-not-called", "Pods keep starting, and the runtime has never called the plugin.",
			"Set cniConfDir and cniBinDir, or global.platform, to the directories that the runtime reads.")
	}
}

func checkPod(f *agentapi.Findings, pod Pod, found evidence) {
	name := pod.Namespace + "/" + pod.Name
	inMesh := pod.Mode != mesh.None
	if inMesh && !found.settings.Install.Chained && !found.gateConnected &&
		!mesh.MultusListsPlugin(pod.Object.Annotations[annotation.Networks]) {
		f.AddFor(name, "multus",
			name+" lacks istio-cni in "+annotation.Networks+", so Multus starts it without the plugin.",
			"Add "+mesh.MultusAttachment+" to that annotation; kubectl istio-cni annotate does it for a manifest.")
	}
	if pod.Contested {
		f.AddFor(name, "contested", "Something in "+name+" keeps undoing its rules.",
			"Stop the program that changes them. On nftables from Linux 6.9, protectRules keeps it from flushing them.")
	}

	// A missing ztunnel has a finding of its own.
	onlyLacksZtunnel := pod.Mode == mesh.Ambient && pod.State == agentapi.Unserved && !found.ztunnelReady
	switch {
	case inMesh && pod.SandboxedRuntime != "":
		f.AddFor(name, "sandboxed-runtime",
			name+" has the runtime class "+pod.SandboxedRuntime+", whose own network stack these rules cannot reach.",
			"Use another runtime class, or take the pod out of the mesh.")
	case pod.State == agentapi.Bypassed:
		f.AddFor(name, "bypassed", name+" is bypassed: "+pod.Problem+".",
			"Give its containers a user and a group other than the proxy's, and let its annotations capture some traffic.")
	case pod.BadAnnotation:
		f.AddFor(name, "held", name+" is held back: "+pod.Problem+".", "Correct that annotation in the pod's template.")
	case pod.AnnotationErr != nil && pod.State == agentapi.Unserved && !onlyLacksZtunnel:
		f.AddFor(name, "annotation", fmt.Sprintf("%s is %s: %s", name, pod.State, pod.Problem),
			"Let the agent's service account patch pods/status, in RBAC and in any admission policy. "+
				"The agent keeps trying.")
	case !pod.State.Healthy() && !onlyLacksZtunnel:
		f.AddFor(name, "pod", fmt.Sprintf("%s is %s: %s", name, pod.State, pod.Problem),
			"Run kubectl istio-cni explain "+name+", or in the agent's container install-cni explain "+name+".")
	}
}

func checkProbe(f *agentapi.Findings, probe *probe, found evidence) {
	if probe.strictSecurityGroup {
		f.AddFor(probe.pod, "eks-security-groups",
			probe.pod+" has a security group in strict mode, which sends the node's traffic to it through the VPC.",
			"Set POD_SECURITY_GROUP_ENFORCING_MODE=standard on aws-node, and restart the pod.")
	}
	if probe.err != nil {
		f.AddFor(probe.pod, "probe",
			fmt.Sprintf("A health probe to %s at %s does not get through: %v", probe.pod, probe.addr, probe.err),
			probeFix(probe.err, found))
	}
}

// probeFix names network policies only for a probe that did not arrive, and whose loss has no known cause.
func probeFix(err error, found evidence) string {
	switch {
	case found.cilium.skipsConntrack():
		return ciliumConntrackFix
	case masqueradeBreaksProbes(found):
		return ciliumMasqueradeFix
	case errors.Is(err, errUntranslated):
		return "Look for a rule on the node that exempts pods' traffic from connection tracking, as Cilium's " +
			"installNoConntrackIptablesRules does, or that translates its source before our rule."
	}
	return "Let the probe addresses through network policies and the node's firewall; " +
		"with Cilium, set cilium.probePolicy=true in our chart."
}
