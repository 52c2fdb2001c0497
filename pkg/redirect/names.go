package redirect

import (
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
)

// These types are described where they are declared, in a package that builds on any system.
type (
	Capture     = rules.Capture
	Sidecar     = rules.Sidecar
	Ambient     = rules.Ambient
	ProbeSource = rules.ProbeSource
	PortRange   = rules.PortRange
	Interface   = rules.Interface
	Connection  = rules.Connection
	Verdict     = rules.Verdict
	Backend     = rules.Backend
	Preference  = rules.Preference
	Drift       = rules.Drift
)

// The back ends.
const (
	Nftables       = rules.Nftables
	IptablesNft    = rules.IptablesNft
	IptablesLegacy = rules.IptablesLegacy
)

// The kinds of drift.
const (
	InPlace  = rules.InPlace
	Missing  = rules.Missing
	Changed  = rules.Changed
	Foreign  = rules.Foreign
	Outdated = rules.Outdated
	Routes   = rules.Routes
)

// DefaultProbeSource returns the addresses that Istio uses, which running pods have in their rules.
func DefaultProbeSource() ProbeSource { return rules.DefaultProbeSource() }

// Host keeps the node's rule that gives the kubelet's connections to ambient pods the probe address as
// their source, which the pods let in uncaptured.
type Host = hostprobe.Host

// A Watcher tells Pods and a Host of changes that others make, from one goroutine: its Run.
type Watcher = netfilter.Watcher

// NewWatcher returns a Watcher, which its Run closes.
func NewWatcher() (*Watcher, error) { return netfilter.NewWatcher() }
