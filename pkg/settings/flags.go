package settings

import (
	"net/netip"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/fields"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// MeshFlags defines the flags that the decision depends on.
func MeshFlags(f *pflag.FlagSet, m *mesh.Settings, ambient bool) {
	m.Probe = rules.DefaultProbeSource()
	f.BoolVar(&m.Ambient, "ambient-enabled", ambient, "capture the pods that the selectors choose, for ztunnel")
	parsed(f, &m.Selectors, "ambient-enablement-selector", "", selectors,
		"YAML list of podSelector and namespaceSelector pairs; unset, the istio.io/dataplane-mode label decides")
	f.BoolVar(&m.DNSCapture, "ambient-dns-capture", true, "send the DNS queries of ambient pods to ztunnel")
	f.BoolVar(&m.IPv6, "ambient-ipv6", true, "capture the IPv6 traffic of ambient pods")
	f.BoolVar(&m.PodExclusions, "ambient-pod-exclusions", false,
		"let an ambient pod's annotations exclude ports, ranges and interfaces from capture")
	parsed(f, &m.ExcludeNamespaces, "exclude-namespaces", "kube-system", names,
		"namespaces whose pods are never captured, separated by commas")
	parsed(f, &m.Probe.IPv4, "host-probe-snat-ip", m.Probe.IPv4.String(), address(netip.Addr.Is4, "IPv4"),
		"IPv4 source of the node's connections to ambient pods")
	parsed(f, &m.Probe.IPv6, "host-probe-snat-ipv6", m.Probe.IPv6.String(), address(netip.Addr.Is6, "IPv6"),
		"IPv6 source of the node's connections to ambient pods")
}

// RunDirFlag defines the flag that says where the agent's socket is.
func RunDirFlag(f *pflag.FlagSet, dir *string) {
	f.StringVar(dir, "cni-agent-run-dir", agentapi.DefaultRunDir,
		"directory of the agent's socket, records and kubeconfig; the same path on the host")
}

// Flags defines all of the agent's flags.
func (s *Settings) Flags(f *pflag.FlagSet) {
	MeshFlags(f, &s.Mesh, false)
	RunDirFlag(f, &s.RunDir)
	f.StringVar(&s.Node, "node-name", "", "name of this node; required")
	f.StringVar(&s.Namespace, "pod-namespace", "istio-system", "namespace of the agent's DaemonSet")
	f.StringVar(&s.PodName, "pod-name", "", "name of the agent's own pod; unset, HOSTNAME")
	choice(f, &s.ProtectRules, "protect-rules",
		"own each pod's rules, so that nothing in the pod can change them; unset, on nftables from Linux 6.9")
	parsed(f, &s.ProbeUIDs, "host-probe-uids", "", uids,
		"uids on the node, besides root's and the kubelet's, whose connections to ambient pods bypass ztunnel")
	optionalBool(f, &s.Backend.Native, "native-nftables",
		"true for nftables, false for iptables; unset, nftables where the kernel has it")
	f.StringVar(&s.Backend.Flavour, "force-iptables-binary", "",
		"legacy or nft; unset, legacy only if the node has legacy rules")
	f.StringVar(&s.ZtunnelSocket, "ztunnel-uds-address", "/var/run/ztunnel/ztunnel.sock",
		"socket that ztunnel connects to")
	f.BoolVar(&s.BranchENI, "ambient-enable-aws-branch-eni-probe", true,
		"keep probes local for EKS pods with security groups")
	f.BoolVar(&s.AlwaysUninstall, "ambient-disable-safe-upgrade", false,
		"uninstall on exit even during an upgrade, though not on a rollback")
	f.BoolVar(&s.ReleaseOnUninstall, "release-pods-on-uninstall", false,
		"take ambient pods out of the mesh when uninstalling")
	choice(f, &s.NRI, "nri-enabled",
		"hold back the containers of mesh pods until they are captured; unset, where the runtime has the NRI socket")
	f.StringVar(&s.NRISocket, "nri-socket", "/var/run/nri/nri.sock", "the runtime's NRI socket")
	choice(f, &s.Untaint, "untaint-node",
		"remove the start-up taints from this node once it can capture pods; unset, if the agent may patch the node")
	parsed(f, &s.UntaintKey, "untaint-key", "", taintKey, "key of a start-up taint to remove, besides ours and Istio's")
	f.BoolVar(&s.StoreHistory, "history-enabled", true,
		"keep the node's history in the API server too, where the agent's role allows that")
	f.Uint16Var(&s.HistoryDays, "history-retention-days", 30, "days for which the history is kept")
	f.StringVar(&s.MetricsHost, "monitoring-host", "", "address to serve /metrics on; unset, all")
	f.Uint16Var(&s.MetricsPort, "monitoring-port", 15014, "port of /metrics; 0 turns it off")
	f.Uint16Var(&s.HealthPort, "health-port", 8000, "port of /healthz and /readyz")
	f.Uint16Var(&s.InspectPort, "inspect-port", agentapi.DefaultInspectPort,
		"read-only port on the agent's loopback, for kubectl istio-cni; 0 turns it off")
	parsed(f, &s.Log.Level, "log_output_level", "info", logLevel,
		"debug, info, warn, error or none; of scope:level pairs, the most verbose counts")
	f.BoolVar(&s.Log.JSON, "log_as_json", false, "log in JSON")
	s.Install.flags(f)
	s.Repair.flags(f)
}

func (i *Install) flags(f *pflag.FlagSet) {
	f.StringVar(&i.ConfDir, "mounted-cni-net-dir", "/host/etc/cni/net.d",
		"where the node's network configs are mounted")
	f.StringVar(&i.ConfName, "cni-conf-name", "",
		"config file to join or, standalone, to write; unset, the one that the runtime uses")
	f.BoolVar(&i.Chained, "chained-cni-plugin", true,
		"join the primary config; false writes a standalone config for Multus")
	f.BoolVar(&i.Owned, "istio-owned-cni-config", false,
		"leave the primary config alone, and keep a copy with our entry ahead of it")
	f.StringVar(&i.OwnedName, "istio-owned-cni-config-filename", "02-istio-cni.conflist", "name of that copy")
	choice(f, &i.DropIn, "cni-drop-in",
		"put our entry in a drop-in file; unset, where containerd 2.1 or later loads the primary config itself")
	f.BoolVar(&i.GroupRead, "cni-conf-group-read", false, "let the group read the configs that we write")
	f.BoolVar(&i.WriteKubeconfig, "write-kubeconfig", true,
		"give the plugin credentials, so that pods can start while the agent is away")
	parsed(f, &i.KubeconfigMode, "kubeconfig-mode", "0600", fileMode, "permissions of the kubeconfig")
	f.StringVar(&i.CAFile, "kube-ca-file", ServiceAccount+"/ca.crt", "CA certificate for the kubeconfig")
	f.BoolVar(&i.SkipTLSVerify, "skip-tls-verify", false,
		"let the plugin skip checking the API server's certificate")
}

func (r *Repair) flags(f *pflag.FlagSet) {
	f.BoolVar(&r.Enabled, "repair-enabled", true, "act on sidecar pods that started without their rules")
	optionalBool(f, &r.InPlace, "repair-repair-pods",
		"capture such pods where they run; unset, true unless another mode is chosen")
	f.BoolVar(&r.Delete, "repair-delete-pods", false, "otherwise, delete them once their validation fails")
	f.BoolVar(&r.Label, "repair-label-pods", false, "otherwise, label them once their validation fails")
	f.StringVar(&r.LabelKey, "repair-broken-pod-label-key", "cni.istio.io/uninitialized", "key of that label")
	f.StringVar(&r.LabelValue, "repair-broken-pod-label-value", "true", "value of that label")
	f.StringVar(&r.Annotation, "repair-sidecar-annotation", annotation.SidecarStatus,
		"repair only pods with this annotation, whose key holds istio.io/")
	f.StringVar(&r.Container, "repair-init-container-name", "istio-validation", "name of the validation container")
	f.IntVar(&r.ExitCode, "repair-init-container-exit-code", 126,
		"its exit code when rules are missing; 0 means any failure")
	f.StringVar(&r.Message, "repair-init-container-termination-message", "",
		"its termination message then; unset, any")
	parsed(f, &r.Labels, "repair-label-selectors", "", labelSelector,
		"repair only pods that match this label selector")
	parsed(f, &r.Fields, "repair-field-selectors", "", fields.ParseSelector,
		"repair only pods that match this field selector")
}
