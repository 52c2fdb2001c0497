// Package agentapi holds what the agent is asked and what it answers, on its Unix socket and on its
// read-only port. Fields are only ever added, since agents and clients of different releases meet.
package agentapi

import (
	"net/netip"
	"strings"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// Op is what a request asks for.
type Op string

// The plugin's requests, then the operator's.
const (
	Add   Op = "add"
	Del   Op = "del"
	Check Op = "check"
	GC    Op = "gc"
	Log   Op = "log"

	Status  Op = "status"
	Explain Op = "explain"
	Doctor  Op = "doctor"
	Report  Op = "report"
	Bundle  Op = "bundle"
)

// The read-only port listens on the agent's loopback. It answers GET InspectPath + OP with a Reply,
// for each of the operator's requests. Explain takes the query parameters namespace and name.
const (
	DefaultInspectPort = 15016
	InspectPath        = "/v1/"
	// InspectPortAnnotation, on the agent's pod, names the port where the pod's spec has no INSPECT_PORT.
	InspectPortAnnotation = "cni.istio.io/inspect-port"
)

// Sandbox is a pod's sandbox, as the runtime describes it. Its JSON form is stored in sandbox records.
type Sandbox struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is empty with runtimes that send none.
	UID         string `json:"uid,omitempty"`
	ContainerID string `json:"containerID,omitempty"`
	Network     string `json:"network,omitempty"`
	// Path is where the host finds the network namespace.
	Path string       `json:"path,omitempty"`
	IPs  []netip.Addr `json:"ips,omitempty"`
}

// Request is one call.
type Request struct {
	Op      Op      `json:"op"`
	Sandbox Sandbox `json:"sandbox,omitzero"`
	// Keep lists, for GC, the containers that are still on Sandbox.Network.
	Keep []string `json:"keep,omitempty"`
	// Message is the plugin's line, for Log.
	Message string `json:"message,omitempty"`
}

// CodeDrift is our own CNI error code, for a CHECK that finds the pod wrong.
const CodeDrift = 100

// Reply answers a request.
type Reply struct {
	Error string `json:"error,omitempty"`
	// Code is the CNI error code that goes with Error.
	Code uint `json:"code,omitempty"`
	// Declined says that the agent could not tell or could not act, and the plugin should try alone.
	Declined bool `json:"declined,omitempty"`

	Node     *NodeStatus  `json:"node,omitempty"`
	Pod      *Explanation `json:"pod,omitempty"`
	Findings []Finding    `json:"findings,omitempty"`
	History  *History     `json:"history,omitempty"`
	// Files answers Bundle: configs, rules and the recent log, by a name such as rules/shop/cart.
	Files map[string]string `json:"files,omitempty"`
}

// The names in Reply.Files are LogFile, or start with one of the others.
const (
	LogFile     = "log/agent.log"
	RulesFiles  = "rules/"
	ConfigFiles = "configs/"
)

// State says whether the kernel and ztunnel match a pod's plan.
type State string

// The states.
const (
	// Outside pods are not in the mesh.
	Outside State = "outside"
	// Waiting pods have no sandbox. One with a Problem is being held back for that reason.
	Waiting  State = "waiting"
	Captured State = "captured"
	// Unserved pods have their rules, but no ztunnel or no probe address.
	Unserved State = "unserved"
	// Uncaptured pods run without the rules that their plan calls for.
	Uncaptured State = "uncaptured"
	// Bypassed pods have their rules, but their own spec takes their traffic around the proxy. That is the pod's
	// fault, and not its node's.
	Bypassed State = "bypassed"
	// Unknown pods have a sandbox that the agent cannot find.
	Unknown State = "unknown"
)

// Healthy reports whether the state needs nobody's attention.
func (s State) Healthy() bool { return s == Outside || s == Waiting || s == Captured }

// PodStatus is what the agent knows of one pod.
type PodStatus struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID tells the pod from an earlier one of its name. A manifest's pod has none.
	UID     string    `json:"uid,omitempty"`
	Mode    mesh.Mode `json:"mode"`
	State   State     `json:"state,omitempty"`
	Reason  string    `json:"reason"`
	Problem string    `json:"problem,omitempty"`
	// Warnings name values that were ignored.
	Warnings []string `json:"warnings,omitempty"`
	// Exemptions name the traffic that the pod's settings leave uncaptured.
	Exemptions []string `json:"exemptions,omitempty"`
	// Caveats name whatever else is known to weaken the state, such as NAT rules of the pod's own.
	Caveats []string `json:"caveats,omitempty"`
}

// Explanation holds all that is needed to spell out a pod's rules and to trace a connection.
type Explanation struct {
	PodStatus
	Capture     rules.Capture     `json:"capture,omitzero"`
	Addresses   []netip.Addr      `json:"addresses,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	// Application is the user that opens the pod's connections, by its spec.
	Application mesh.User `json:"application,omitzero"`
	// Edited says that Capture was fixed before the annotations last changed.
	Edited bool `json:"edited,omitempty"`
}

// NodeStatus is what the agent knows of its node.
type NodeStatus struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Config is the file that holds the plugin's entry.
	Config string `json:"config,omitempty"`
	// Problem says why the agent is not ready.
	Problem    string        `json:"problem,omitempty"`
	Backend    rules.Backend `json:"backend"`
	BackendWhy string        `json:"backendWhy"`
	Ambient    bool          `json:"ambient"`
	Ztunnels   int           `json:"ztunnels"`
	Pods       []PodStatus   `json:"pods"`
	// ProbeProblem says that ambient pods are not ready, and that health probes do not reach them on this node.
	ProbeProblem string `json:"probeProblem,omitempty"`
	// Protection says whether pods' rules are locked, or why not. It is empty unless that was asked for.
	Protection string  `json:"protection,omitempty"`
	Guards     []Guard `json:"guards,omitempty"`
	// Caveats name what weakens the whole answer, such as a lost connection to the API server.
	Caveats []string `json:"caveats,omitempty"`
}

// A GuardName names one of the means by which a mesh pod is kept from running uncaptured.
type GuardName string

// The guards.
const (
	GuardTaint   GuardName = "taint"
	GuardDropIn  GuardName = "drop-in"
	GuardNRI     GuardName = "nri"
	GuardProtect GuardName = "protect"
)

// A Guard says whether a node has one guard. One that the node cannot carry is a fact, and no fault.
type Guard struct {
	Name GuardName `json:"name"`
	On   bool      `json:"on"`
	// Detail says what it would take to get a guard that is off.
	Detail string `json:"detail,omitempty"`
}

// Finding is something wrong, and how to put it right.
type Finding struct {
	Check   string `json:"check"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
	// Pod is the NAMESPACE/NAME that Problem and Fix speak of, if any.
	Pod string `json:"pod,omitempty"`
}

// Findings collects the findings of a set of checks.
type Findings []Finding

// Add adds a finding about the node or the cluster.
func (f *Findings) Add(check, problem, fix string) { f.AddFor("", check, problem, fix) }

// AddFor adds a finding about one pod, which is named as NAMESPACE/NAME.
func (f *Findings) AddFor(pod, check, problem, fix string) {
	*f = append(*f, Finding{Check: check, Problem: strings.ReplaceAll(problem, "\n", "; "), Fix: fix, Pod: pod})
}
