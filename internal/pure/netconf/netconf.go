// Package netconf is our entry in a network config, which the installer writes and the plugin reads.
package netconf

import (
	"istio-cni/internal/pure/rules"
	"istio-cni/pkg/mesh"
)

const (
	// Type is the entry's type, and so the name of the plugin's binary.
	Type = "istio-cni"
	// DefaultRunDir holds the agent's socket, the kubeconfig and the sandbox records.
	DefaultRunDir = "/var/run/istio-cni"
	// Kubeconfig is the name of the plugin's credentials in the run directory.
	Kubeconfig = "istio-cni-kubeconfig"
	// UninstallMark is the file that a clean uninstall leaves beside the plugin's binary. With it, a
	// stale copy of our entry passes pods through. Without it, the plugin fails closed.
	UninstallMark = "istio-cni.uninstalled"
	// DaemonSet is the name of the agent's DaemonSet.
	DaemonSet = "istio-cni-node"
	// MaxSize limits a network config, in bytes.
	MaxSize = 1 << 20
)

// Entry has the keys of Istio's plugin. It holds what the plugin needs when no agent answers.
type Entry struct {
	CNIVersion        string          `json:"cniVersion,omitempty"`
	Name              string          `json:"name"`
	Type              string          `json:"type"`
	LogLevel          string          `json:"plugin_log_level,omitempty"`
	RunDir            string          `json:"cni_agent_run_dir"`
	Ambient           bool            `json:"ambient_enabled"`
	Selectors         []mesh.Selector `json:"enablement_selectors,omitzero"`
	ExcludeNamespaces []string        `json:"exclude_namespaces,omitempty"`
	PodNamespace      string          `json:"pod_namespace"`
	rules.Preference
	// Copy marks the file as our own copy of the primary config, whatever its name.
	Copy bool `json:"istio_owned_copy,omitempty"`
}
