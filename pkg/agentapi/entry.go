package agentapi

// This file is our entry in a network config, which the installer writes and the plugin reads.

import (
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

const (
	// PluginType is the entry's type, and so the name of the plugin's binary.
	PluginType = "istio-cni"
	// DefaultRunDir holds the agent's socket, the kubeconfig and the sandbox records.
	DefaultRunDir = "/var/run/istio-cni"
	// KubeconfigFile is the name of the plugin's credentials in the run directory.
	KubeconfigFile = "istio-cni-kubeconfig"
	// UninstallMark is the file that a clean uninstall leaves beside the plugin's binary. With it, a
	// stale copy of our entry passes pods through. Without it, the plugin fails closed.
	UninstallMark = "istio-cni.uninstalled"
	// DaemonSetName is the name of the agent's DaemonSet.
	DaemonSetName = "istio-cni-node"
	// MaxConfigSize limits a network config, in bytes.
	MaxConfigSize = 1 << 20
)

// ConfigEntry has the keys of Istio's plugin. It holds what the plugin needs when no agent answers.
type ConfigEntry struct {
	CNIVersion        string          `json:"cniVersion,omitempty"`
	Name              string          `json:"name"`
	Type              string          `json:"type"`
	LogLevel          string          `json:"plugin_log_level,omitempty"`
	RunDir            string          `json:"cni_agent_run_dir"`
	Ambient           bool            `json:"ambient_enabled"`
	Selectors         []mesh.Selector `json:"enablement_selectors,omitzero"`
	ExcludeNamespaces []string        `json:"exclude_namespaces,omitempty"`
	PodNamespace      string          `json:"pod_namespace"`
	IPv6Primary       bool            `json:"ipv6_primary,omitempty"`
	rules.Preference
	// Copy marks the file as our own copy of the primary config, whatever its name.
	Copy bool `json:"istio_owned_copy,omitempty"`
}
