package nodeagent

import (
	"net/netip"
	"reflect"
	"slices"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
)

// A plan is mesh's decision for one sandbox.
type plan struct {
	mesh.Plan
	// err is why the pod has a mode and yet no capture.
	err error
	// edited says that the capture was fixed before the annotations last changed.
	edited bool
}

// planForNewSandbox returns the plan that a sandbox gets if it is added now.
func (r *reconciler) planForNewSandbox(obj *kube.Pod, namespace *kube.Namespace) plan {
	decided, err := r.set.Mesh.Decide(obj.Mesh(), namespace.Labels)
	return plan{Plan: decided, err: err}
}

// planOf returns the plan of a pod's present sandbox. That keeps the sidecar capture, or the lack of one,
// that it was added with.
func (r *reconciler) planOf(p *pod) plan {
	box := p.slot.Current()
	if p.fromRecord {
		return planFromRecord(box, r.set.Mesh)
	}
	current := r.planForNewSandbox(p.obj, p.namespace)
	switch {
	case current.Mode == mesh.Ambient && p.releasing:
		return planOutside("the agent is being uninstalled")
	case box == nil:
		return current
	case box.Sidecar != nil:
		current = keepSidecar(current, box.Sidecar)
	case current.Mode == mesh.Sidecar && box.FromRuntime():
		return planOutside("it had no sidecar when its sandbox was made")
	}
	current.Capture.Sidecar = forFamilies(current.Capture.Sidecar, box.AssignedAddrs(p.obj.IPs()))
	return current
}

func keepSidecar(current plan, fixed *rules.Sidecar) plan {
	kept := plan{Plan: current.Plan}
	kept.edited = current.Capture.Sidecar == nil || !sameButForFamilies(*current.Capture.Sidecar, *fixed)
	if current.Mode != mesh.Sidecar {
		kept.Plan = mesh.Plan{Mode: mesh.Sidecar, Reason: "it had a sidecar when its sandbox was made"}
	} else if kept.edited {
		kept.Reason += "; changes to its annotations wait for a new sandbox"
	}
	kept.Capture = rules.Capture{Sidecar: fixed}
	return kept
}

// sameButForFamilies leaves out what the sandbox's addresses decide, which no edit of a pod can change.
func sameButForFamilies(a, b rules.Sidecar) bool {
	a.DualStack, a.ResetIPv6 = b.DualStack, b.ResetIPv6
	return reflect.DeepEqual(a, b)
}

// forFamilies keeps a pod that was assigned only IPv6 addresses captured when it gains an IPv4 address, such
// as a tunnel's.
func forFamilies(sidecar *rules.Sidecar, assigned []netip.Addr) *rules.Sidecar {
	if sidecar == nil || sidecar.DualStack || len(assigned) == 0 || slices.ContainsFunc(assigned, netip.Addr.Is4) {
		return sidecar
	}
	both := *sidecar
	both.DualStack = true
	return &both
}

func planOutside(reason string) plan { return plan{Plan: mesh.Plan{Mode: mesh.None, Reason: reason}} }

// planFromRecord plans an enrolled sandbox whose pod the API server has yet to tell of.
func planFromRecord(box *sandbox.Sandbox, node mesh.Settings) plan {
	const reason = "its record says so, and the API server has yet to answer"
	if box.Sidecar != nil {
		capture := rules.Capture{Sidecar: forFamilies(box.Sidecar, box.IPs)}
		return plan{Plan: mesh.Plan{Mode: mesh.Sidecar, Reason: reason, Capture: capture}}
	}
	ambient := box.AmbientCapture
	if ambient == nil {
		// An older record does not have the pod's annotations. This is only written where there are no rules.
		ambient = &rules.Ambient{DNS: node.DNSCapture, IPv6: node.IPv6, Probe: node.Probe}
	}
	return plan{Plan: mesh.Plan{Mode: mesh.Ambient, Reason: reason, Capture: rules.Capture{Ambient: ambient}}}
}
