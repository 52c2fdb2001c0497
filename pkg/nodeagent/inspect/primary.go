package inspect

// This file has doctor's checks of the primary CNI's settings.

import (
	"strconv"
	"strings"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/kube"
)

const (
	ciliumMasqueradeFix = "Set bpf.hostLegacyRouting=true or bpf.masquerade=false in Cilium's chart."
	ciliumConntrackFix  = "Set installNoConntrackIptablesRules=false in Cilium's chart."
)

// ciliumConfig is the data of Cilium's ConfigMap.
type ciliumConfig map[string]string

// isOn reads a switch that is off by default.
func (c ciliumConfig) isOn(key string) bool {
	on, _ := strconv.ParseBool(strings.TrimSpace(c[key]))
	return on
}

func (c ciliumConfig) replacesKubeProxy() bool {
	return c.isOn("kube-proxy-replacement") || c["kube-proxy-replacement"] == "strict"
}

// masqueradesPastNetfilter reports whether Cilium masquerades in BPF and also has BPF host routing, by which a
// pod's answers pass the node's netfilter by. Cilium falls back to legacy host routing with IPsec, or beside
// kube-proxy. Its chart asks for legacy routing where Cilium is chained to another CNI.
func (c ciliumConfig) masqueradesPastNetfilter() bool {
	return c.isOn("enable-bpf-masquerade") && c.replacesKubeProxy() &&
		!c.isOn("enable-host-legacy-routing") && !c.isOn("enable-ipsec")
}

// skipsConntrack reports whether pods' traffic is untracked on the node, where no NAT then applies to it.
func (c ciliumConfig) skipsConntrack() bool { return c.isOn("install-no-conntrack-iptables-rules") }

// masqueradeBreaksProbes spares a probe address that is not link-local. People choose the node's own to suit
// Cilium, and doctor's test connection tells whether that works.
func masqueradeBreaksProbes(found evidence) bool {
	set := found.settings.Mesh
	return set.Ambient && found.cilium.masqueradesPastNetfilter() && !set.Probe.IPv4.IsGlobalUnicast()
}

func checkCilium(f *agentapi.Findings, found evidence) {
	config, set := found.cilium, found.settings
	if config.isOn("cni-exclusive") && set.Install.Chained && !found.dropIn {
		f.Add("cilium-exclusive", "Cilium runs in exclusive mode, in which it removes our entry from its config.",
			"Set cni.exclusive=false in Cilium's chart.")
	}
	if masqueradeBreaksProbes(found) {
		f.Add("cilium-masquerade",
			"Cilium masquerades in BPF and has BPF host routing, which breaks the health probes of ambient pods.",
			ciliumMasqueradeFix)
	}
	if config.skipsConntrack() && set.Mesh.Ambient {
		f.Add("cilium-no-conntrack",
			"Cilium exempts pods' traffic from connection tracking, so the health probes of ambient pods "+
				"get no probe address, and are captured.",
			ciliumConntrackFix)
	}
	balancesSockets := config.replacesKubeProxy() || config.isOn("bpf-lb-sock")
	if balancesSockets && !config.isOn("bpf-lb-sock-hostns-only") {
		f.Add("cilium-socket-lb",
			"Cilium's socket load balancer replaces a Service's address inside pods, so the mesh never sees the Service.",
			"Set socketLB.hostNamespaceOnly=true in Cilium's chart.")
	}
}

func checkCalico(f *agentapi.Findings, felix kube.FelixConfiguration) {
	if felix.BalancesAtConnect() {
		f.Add("calico-connect-time-lb",
			"Calico's connect-time load balancer replaces a Service's address inside pods, "+
				"so the mesh never sees the Service.",
			"Set bpfConnectTimeLoadBalancing=Disabled and bpfHostNetworkedNATWithoutCTLB=Enabled "+
				"in the FelixConfiguration default.")
	}
}
