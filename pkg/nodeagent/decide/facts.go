// Package decide holds the agent's decisions, apart from their doing. Each is a function of facts
// that the agent hands to it, so a table can test it.
//
// Next is the main one: it says what to do next for a pod, and in the end what state to report.
package decide

import (
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// Trigger is why the agent works on a pod. Its text goes into the log.
type Trigger string

// The triggers.
const (
	// Background covers the API server's events, the kernel's, ztunnel's answers and the sweep.
	Background Trigger = ""
	// Start is the first sync of each pod, before ztunnel and the probe rule are given the whole list.
	Start Trigger = "start"
	// Inspect is an operator's question, which changes nothing.
	Inspect Trigger = "inspect"

	Add   Trigger = "ADD"
	Check Trigger = "CHECK"
	Del   Trigger = "DEL"
	GC    Trigger = "GC"
	// Gate is the runtime asking, over NRI, whether a container may start.
	Gate Trigger = "NRI"
)

// Admits reports that the runtime holds the pod back until it has the answer.
func (t Trigger) Admits() bool { return t == Add || t == Gate }

// Action is something for the agent to do. Actions combine as a set.
type Action uint8

// The actions.
const (
	// Offer gives the sandbox to ztunnel, and its addresses to the probe rule.
	Offer Action = 1 << iota
	// Keep leaves the pod's ztunnel proxy and probe addresses in place while its sandbox is unknown.
	Keep
	// Withdraw takes the pod from ztunnel and from the probe rule.
	Withdraw
	// Read compares the kernel with the plan, and Write makes it match.
	Read
	Write
	// Remove takes the rules out.
	Remove
	// Await waits for ztunnel's answer. It is only for a runtime's request, which has its own goroutine.
	Await
)

// Ztunnel is what ztunnel has said of the pod's sandbox.
type Ztunnel uint8

// ztunnel's answers.
const (
	ZtunnelAbsent Ztunnel = iota
	ZtunnelPending
	ZtunnelRefused
	ZtunnelServes
)

// Facts are what is known of one pod.
type Facts struct {
	Trigger Trigger
	// Restarting says that the gate asks about another container of a sandbox that ztunnel has served before.
	Restarting bool
	Node       NodeFacts
	Pod        PodFacts
	// Sandbox is nil if the agent has none for the pod.
	Sandbox *SandboxFacts

	Mode mesh.Mode
	// PlanErr is why the pod has a mode and yet no rules to write.
	PlanErr error

	// Done holds the actions taken so far. The fields below hold what they found.
	Done      Action
	Drift     rules.Drift
	KernelErr error
	ProbeErr  error
	Ztunnel   Ztunnel
	// ZtunnelErr is that answer in words, unless ztunnel serves the pod.
	ZtunnelErr error
}

// RulesInPlace reports that the kernel has just been seen to hold the plan's rules.
func (f Facts) RulesInPlace() bool { return f.Done&Write != 0 && f.KernelErr == nil }

// NodeFacts are the same for every pod.
type NodeFacts struct {
	Ambient bool
	// SeesProcesses says that the agent can search for sandboxes.
	SeesProcesses bool
}

// PodFacts come from the API server.
type PodFacts struct {
	// FromRecord says that the API server has yet to tell of the pod, so the plan comes from its record.
	FromRecord bool
	// HasAddress says that the kubelet reports an address for it, on a network of its own.
	HasAddress bool
	Running    bool
	Deleting   bool
	// Annotated says that it claims to be enrolled. That is a reason to check, never evidence.
	Annotated bool
	// AnnotationErr is the API server's refusal to set or remove that annotation.
	AnnotationErr error
	// SandboxedRuntime is its runtime class, if that has a network stack of its own.
	SandboxedRuntime string
	// WhyBypassed says how its own spec takes its traffic around the proxy, if it does.
	WhyBypassed string
	// NetAdmin says that it may change its own rules.
	NetAdmin bool
	// MayRepair says that a sidecar pod without rules may be given them where it runs.
	MayRepair bool
	// SandboxGone is how long ago its last sandbox ended. It is zero if none has.
	SandboxGone time.Duration
}

// SandboxFacts come from the agent's own records.
type SandboxFacts struct {
	// HasRules says that it may hold rules of ours or of Istio's.
	HasRules bool
	// Unwatched says that the kernel does not report changes to those rules, as on legacy iptables.
	Unwatched bool
	// Doubtful says that the runtime seems to have dropped it, so the pod may have another by now.
	Doubtful bool
	// Offered is how long ago it was first offered to ztunnel.
	Offered time.Duration
}

// Annotation is what to do about ambient.istio.io/redirection.
type Annotation uint8

// The things to do about the annotation.
const (
	LeaveAnnotation Annotation = iota
	SetAnnotation
	RemoveAnnotation
)

// A Step is an action to take and then ask again or, with no action, the result.
type Step struct {
	Do Action

	// State is empty if there is nothing to report yet.
	State   agentapi.State
	Problem error
	// Transient says that the problem ends by itself in a healthy start of the pod, the agent or ztunnel.
	Transient bool
	// Refuse says that the runtime must not start the pod.
	Refuse     bool
	Annotation Annotation
	// RetryIn, if set, is when to sync the pod again.
	RetryIn time.Duration
}
