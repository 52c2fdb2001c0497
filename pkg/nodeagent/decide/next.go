package decide

import (
	"errors"
	"fmt"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

const (
	// joinWait is how long a running pod's rules wait for ztunnel. The pod loses no connection if
	// ztunnel listens first, and it gets its rules in any case.
	joinWait = time.Second
	// pollInterval heals within a second a pod that changes rules which the kernel does not watch.
	pollInterval = 500 * time.Millisecond
	// kubeletLag is the longest that the kubelet takes to report the end of a sandbox.
	kubeletLag = 30 * time.Second
)

var (
	errNotFound  = errors.New("its sandbox is not among the node's processes; still looking")
	errDoubtful  = errors.New("the runtime seems to have dropped its sandbox; looking for another")
	errJoining   = errors.New("it is joining the mesh, and gets its rules once ztunnel listens")
	errNotListed = errors.New("waiting for the API server before sending this pod to ztunnel")
	errStranded  = errors.New("it may still have ambient rules, and its sandbox cannot be found; restart the pod")
	errRepairOff = errors.New("it started without its rules, and repair in place is off for it; restart the pod")

	// ErrNoProcesses is the problem of every pod that missed the plugin, on an agent that was given no /host/proc.
	ErrNoProcesses = errors.New(
		"the agent has no view of the node's processes, so it cannot check pods that missed the plugin")
)

// Next says what to do next for a pod. The agent does that, adds what it found to the facts, and
// asks again, until the step has no action. No action is asked for twice.
func Next(f Facts) Step {
	var step Step
	switch {
	case f.Sandbox == nil:
		step = f.withoutSandbox()
	case f.Trigger == Start:
		return f.collect()
	case f.PlanErr != nil:
		return failed(agentapi.Uncaptured, f.PlanErr)
	case f.Mode == mesh.Ambient:
		step = f.ambient()
	case f.Mode == mesh.Sidecar:
		step = f.sidecar()
	default:
		step = f.outside()
	}
	// An agent that knows the pod only from its record cannot tell what the pod may do.
	mayChangeRules := f.Pod.NetAdmin || f.Pod.FromRecord
	if f.RulesInPlace() && f.Sandbox.Unwatched && mayChangeRules {
		step.RetryIn = pollInterval
	}
	// With its rules in place nothing gets past the mesh, so a restart of ztunnel must not fail the pod.
	if f.Restarting && f.RulesInPlace() {
		step.Refuse = false
	}
	if step.Do != 0 || step.Problem != nil {
		return step
	}
	return f.qualify(step)
}

// needs reports whether an action is still to be taken. An inspection takes none but Read.
func (f Facts) needs(action Action) bool {
	return f.Done&action == 0 && (f.Trigger != Inspect || action == Read)
}

func failed(state agentapi.State, problem error) Step {
	return Step{State: state, Problem: problem, Refuse: true}
}

func transient(state agentapi.State, problem error) Step {
	return Step{State: state, Problem: problem, Refuse: true, Transient: true}
}

func (f Facts) withoutSandbox() Step {
	neverSeen := f.Pod.HasAddress && f.Pod.SandboxGone == 0
	if neverSeen && f.Node.Ambient && (f.Mode == mesh.Ambient || f.Pod.Annotated) {
		// ztunnel may be serving it, so it must keep its proxy and its probes.
		if f.needs(Keep) {
			return Step{Do: Keep}
		}
		return transient(agentapi.Unknown, errors.Join(errNotFound, f.ProbeErr))
	}
	if f.needs(Withdraw) {
		return Step{Do: Withdraw}
	}

	// By now the kubelet would have reported the end of the old sandbox, so there is a new one.
	replaced := f.Pod.Running && f.Pod.SandboxGone > kubeletLag
	switch {
	case f.Mode == mesh.None && neverSeen && f.Pod.Annotated:
		return transient(agentapi.Unknown, errStranded)
	case f.Mode == mesh.None:
		return Step{State: agentapi.Outside}
	case f.Pod.Deleting || !neverSeen && !replaced:
		return Step{State: agentapi.Waiting}
	case !f.Node.SeesProcesses:
		return transient(agentapi.Unknown, ErrNoProcesses)
	}
	return transient(agentapi.Unknown, errNotFound)
}

// collect only gathers what ztunnel and the probe rule must keep. The resync after the start does the rest.
func (f Facts) collect() Step {
	if !f.Node.Ambient {
		return Step{}
	}
	switch {
	case f.Mode == mesh.Ambient && f.needs(Offer):
		return Step{Do: Offer}
	case f.Mode == mesh.None && f.Sandbox.HasRules && f.needs(Keep):
		// Its rules still lead to ztunnel.
		return Step{Do: Keep}
	}
	return Step{}
}

func (f Facts) ambient() Step {
	if f.needs(Offer) {
		return Step{Do: Offer}
	}
	joining := !f.Sandbox.HasRules && f.Ztunnel == ZtunnelPending && f.Sandbox.Offered < joinWait
	if joining && f.Trigger == Background {
		step := transient(agentapi.Uncaptured, errJoining)
		step.RetryIn = joinWait - f.Sandbox.Offered
		return step
	}
	if step, inPlace := f.rules(); !inPlace {
		return step
	}

	unanswered := f.Ztunnel == ZtunnelAbsent || f.Ztunnel == ZtunnelPending
	switch {
	case f.Pod.FromRecord:
		return transient(agentapi.Unserved, errNotListed)
	case f.Ztunnel == ZtunnelAbsent && f.Trigger == Gate:
		// The runtime holds a node-wide lock, so waiting would hold up ztunnel's own container.
		return transient(agentapi.Unserved, f.ZtunnelErr)
	case unanswered && f.Trigger.Admits() && !f.Restarting && f.needs(Await):
		return Step{Do: Await}
	case unanswered:
		return transient(agentapi.Unserved, f.ZtunnelErr)
	case f.Ztunnel == ZtunnelRefused || f.ProbeErr != nil:
		return failed(agentapi.Unserved, errors.Join(f.ZtunnelErr, f.ProbeErr))
	}
	return Step{State: agentapi.Captured}
}

func (f Facts) sidecar() Step {
	// A pod that has rules is adopted whatever the repair mode. One that has none is the operator's.
	// At the gate it is no repair, since the container has yet to start.
	if !f.Sandbox.HasRules && !f.Pod.MayRepair && f.Trigger != Gate && f.Done&Write == 0 {
		switch {
		case f.needs(Read):
			return Step{Do: Read}
		case f.KernelErr != nil:
			return failed(agentapi.Uncaptured, f.KernelErr)
		case f.Drift == rules.Missing:
			return failed(agentapi.Uncaptured, errRepairOff)
		}
	}
	if step, inPlace := f.rules(); !inPlace {
		return step
	}
	if f.needs(Withdraw) {
		return Step{Do: Withdraw}
	}
	return Step{State: agentapi.Captured}
}

// rules returns the step to take unless the kernel has just been seen to hold the plan's rules.
func (f Facts) rules() (step Step, inPlace bool) {
	inspecting := f.Trigger == Inspect
	switch {
	case f.needs(Write):
		return Step{Do: Write}, false
	case inspecting && f.needs(Read):
		return Step{Do: Read}, false
	case inspecting && f.KernelErr != nil:
		return failed(agentapi.Unknown, f.KernelErr), false
	case inspecting && !f.Drift.Captures():
		return failed(agentapi.Uncaptured, fmt.Errorf("its rules are not in place (%s)", f.Drift)), false
	case f.KernelErr != nil:
		return failed(agentapi.Uncaptured, fmt.Errorf("writing its rules: %w", f.KernelErr)), false
	}
	return Step{}, true
}

// outside takes the rules out first, so that nothing is sent to a proxy that has gone. A pod that
// never had ours keeps whatever it has, istio-init's rules too.
func (f Facts) outside() Step {
	switch {
	case f.Sandbox.HasRules && f.needs(Remove):
		return Step{Do: Remove}
	case f.KernelErr != nil:
		return failed(agentapi.Unserved, fmt.Errorf("removing its rules: %w", f.KernelErr))
	case f.Sandbox.HasRules && f.Trigger == Inspect:
		return transient(agentapi.Unserved, errors.New("it has left the mesh, and still has its rules"))
	case f.needs(Withdraw):
		return Step{Do: Withdraw}
	}
	return Step{State: agentapi.Outside}
}

// qualify takes a result in which the agent has done all that it can, and adds what is known to
// make it less than it seems. None of this holds a pod back, since trying again would not help.
func (f Facts) qualify(step Step) Step {
	captured := step.State == agentapi.Captured
	switch {
	case f.Pod.FromRecord:
		step.Annotation = LeaveAnnotation
	case f.Mode != mesh.Ambient || f.Pod.SandboxedRuntime != "":
		step.Annotation = RemoveAnnotation
	case captured:
		step.Annotation = SetAnnotation
	}

	switch {
	case captured && f.Sandbox.Doubtful:
		step.State, step.Problem, step.Transient = agentapi.Unknown, errDoubtful, true
	case captured && f.Pod.SandboxedRuntime != "":
		step.State = agentapi.Uncaptured
		step.Problem = fmt.Errorf("its runtime class %s has a network stack of its own, which no rule reaches",
			f.Pod.SandboxedRuntime)
	case captured && f.Pod.WhyBypassed != "":
		step.State, step.Problem = agentapi.Bypassed, errors.New(f.Pod.WhyBypassed)
	case f.Pod.AnnotationErr != nil && step.Annotation == SetAnnotation && !f.Pod.Annotated:
		step.State = agentapi.Unserved
		step.Problem = fmt.Errorf("its annotation %s cannot be set, so mesh peers do not use HBONE to it: %w",
			annotation.Redirection, f.Pod.AnnotationErr)
	case f.Pod.AnnotationErr != nil && step.Annotation == RemoveAnnotation && f.Pod.Annotated:
		step.State = agentapi.Unserved
		step.Problem = fmt.Errorf("its annotation %s cannot be removed, so mesh peers cannot reach it: %w",
			annotation.Redirection, f.Pod.AnnotationErr)
	}
	return step
}
