// Package settings holds the agent's settings. Each is a flag, and the variable of the same name in
// capitals. docs/reference.md lists them, and a test keeps it true.
package settings

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// Where the DaemonSet mounts things.
const (
	HostProc        = "/host/proc"
	HostRoot        = HostProc + "/1/root"
	HostXtablesLock = HostRoot + "/run/xtables.lock"
	HostNetns       = "/host/var/run/netns"
	HostBin         = "/host/opt/cni/bin"
	Plugin          = "/opt/cni/bin/" + agentapi.PluginType
	ServiceAccount  = "/var/run/secrets/kubernetes.io/serviceaccount"
)

// ThroughHostRoot returns the path by which the agent reaches a path of the host's that it has not mounted.
func ThroughHostRoot(hostPath string) string {
	// /var/run is a link to /run, which would lead back into the agent's own container.
	return filepath.Join(HostRoot, strings.Replace(hostPath, "/var/run/", "/run/", 1))
}

// Settings are all of the agent's settings.
type Settings struct {
	Node string
	// Namespace and PodName are those of the agent's own pod.
	Namespace, PodName string
	RunDir             string
	Mesh               mesh.Settings
	Backend            rules.Preference
	Install            Install
	Repair             Repair
	Log                Log

	ZtunnelSocket      string
	ProtectRules       Choice
	BranchENI          bool
	AlwaysUninstall    bool
	ReleaseOnUninstall bool
	NRI                Choice
	NRISocket          string
	Untaint            Choice
	UntaintKey         string
	ProbeUIDs          []uint32
	// StoreHistory keeps the history in the API server too, and HistoryDays is how long any of it is kept.
	StoreHistory bool
	HistoryDays  uint16
	MetricsHost  string
	MetricsPort  uint16
	HealthPort   uint16
	InspectPort  uint16
}

// A Choice says whether to use a guard.
type Choice string

// The choices.
const (
	// Auto uses the guard wherever the node can carry it. A node that cannot is not at fault.
	Auto Choice = ""
	// On insists on the guard, so that a node without it is at fault.
	On  Choice = "true"
	Off Choice = "false"
)

// Install says what to put on the host.
type Install struct {
	ConfDir, ConfName string
	Chained, Owned    bool
	DropIn            Choice
	OwnedName         string
	GroupRead         bool
	WriteKubeconfig   bool
	KubeconfigMode    fs.FileMode
	CAFile            string
	SkipTLSVerify     bool
}

// Repair says what to do about a sidecar pod that started without its rules.
type Repair struct {
	Enabled              bool
	InPlace              *bool
	Delete, Label        bool
	LabelKey, LabelValue string
	Annotation           string
	Container            string
	ExitCode             int
	Message              string
	Labels               labels.Selector
	Fields               fields.Selector
}

// RepairMode is one of Istio's three ways to repair, as its metrics name them.
type RepairMode string

// The repair modes.
const (
	RepairOff     RepairMode = ""
	RepairInPlace RepairMode = "repair"
	RepairDelete  RepairMode = "delete"
	RepairLabel   RepairMode = "label"
)

// Mode follows Istio's order of precedence.
func (r Repair) Mode() RepairMode {
	switch {
	case !r.Enabled:
		return RepairOff
	case r.InPlace != nil && *r.InPlace, r.InPlace == nil && !r.Delete && !r.Label:
		return RepairInPlace
	case r.Delete:
		return RepairDelete
	case r.Label:
		return RepairLabel
	}
	return RepairOff
}

// Validate rejects settings that cannot work together.
func (s *Settings) Validate() error {
	i := s.Install
	for _, name := range []string{i.ConfName, i.OwnedName} {
		if name != "" && !isConfigName(name) {
			return fmt.Errorf("the config file name %q must have no directory, and end in .conf, .conflist or .json", name)
		}
	}
	switch {
	case s.Node == "":
		return errors.New("NODE_NAME is not set")
	case s.HistoryDays == 0:
		return errors.New("HISTORY_RETENTION_DAYS must be 1 or more")
	case filepath.Ext(i.OwnedName) != ".conflist":
		return fmt.Errorf("ISTIO_OWNED_CNI_CONFIG_FILENAME=%q must end in .conflist", i.OwnedName)
	case i.DropIn == On && (i.Owned || !i.Chained):
		return errors.New("CNI_DROP_IN needs CHAINED_CNI_PLUGIN=true and ISTIO_OWNED_CNI_CONFIG=false")
	}
	return s.Backend.Validate()
}

func isConfigName(name string) bool {
	return filepath.Base(name) == name && slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(name))
}
