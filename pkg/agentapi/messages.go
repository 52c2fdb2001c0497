// Package agentapi is the protocol of the agent's Unix socket: one line of JSON each way, with a
// pod's network namespace attached to the request as a descriptor.
package agentapi

import "istio-cni/internal/pure/message"

type (
	// Op is what a request asks for.
	Op = message.Op
	// Sandbox is a pod's sandbox, as the runtime describes it.
	Sandbox = message.Sandbox
	// Request is one call.
	Request = message.Request
	// Reply answers a request.
	Reply = message.Reply
	// State says whether the kernel and ztunnel match a pod's plan.
	State = message.State
	// PodStatus is what the agent knows of one pod.
	PodStatus = message.PodStatus
	// Explanation holds all that is needed to spell out a pod's rules and to trace a connection.
	Explanation = message.Explanation
	// NodeStatus is what the agent knows of its node.
	NodeStatus = message.NodeStatus
	// Finding is something wrong, and how to put it right.
	Finding = message.Finding
)

// The plugin's requests, then the operator's.
const (
	Add   = message.Add
	Del   = message.Del
	Check = message.Check
	GC    = message.GC
	Log   = message.Log

	Status  = message.Status
	Explain = message.Explain
	Doctor  = message.Doctor
)

// CodeDrift is our own CNI error code, for a CHECK that finds the pod uncaptured.
const CodeDrift = message.CodeDrift

// The states. docs/troubleshooting.md says what each means.
const (
	Outside    = message.Outside
	Waiting    = message.Waiting
	Captured   = message.Captured
	Unserved   = message.Unserved
	Uncaptured = message.Uncaptured
	Unknown    = message.Unknown
)
