package nodeagent

import (
	"net/netip"
	"reflect"
	"slices"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/rules"
)

// A plan is what a pod's present sandbox should have.
type plan struct {
	mesh.Plan
	// err is why the pod has a mode and yet no capture.
	err error
	// edited says that the capture was fixed before the annotations last changed.
	edited bool
}

// planInputs are all that a plan depends on. Cached objects never change, so their pointers stand for them.
type planInputs struct {
	obj       *kube.Pod
	namespace *kube.Namespace
	// fixed is the sidecar capture that the sandbox was added with.
	fixed       *rules.Sidecar
	fromRuntime bool
	ipv6Only    bool
	leaving     bool
}

type cachedPlan struct {
	inputs planInputs
	plan   plan
}

// A planner is mesh's decision, except that a sandbox keeps the sidecar capture, or the lack of one,
// that it was added with.
type planner struct{ settings mesh.Settings }

// of returns the plan of a pod's present sandbox. While the capture stays the same, so do its
// pointers, which spares the kernel layer comparing long lists.
func (pl planner) of(p *pod) plan {
	if p.unlisted {
		return pl.fromRecord(p)
	}
	inputs := planInputs{obj: p.obj, namespace: p.namespace, leaving: p.leaving}
	if box := p.slot.Current; box != nil {
		ips := box.VouchedFor(p.obj.IPs())
		inputs.fixed, inputs.fromRuntime = box.Sidecar, box.FromRuntime()
		inputs.ipv6Only = len(ips) > 0 && !slices.ContainsFunc(ips, netip.Addr.Is4)
	}
	if inputs == p.plan.inputs {
		return p.plan.plan
	}
	fresh := pl.decide(inputs)
	// A newly fixed capture stays in the sandbox's record, so an equal one of ours would be a second copy.
	newlyFixed := inputs.fixed != p.plan.inputs.fixed
	if old := p.plan.plan.Capture; !newlyFixed && reflect.DeepEqual(old, fresh.Capture) {
		fresh.Capture = old
	}
	p.plan = cachedPlan{inputs, fresh}
	return fresh
}

// forNewSandbox returns the plan that a sandbox gets if it is added now.
func (pl planner) forNewSandbox(obj *kube.Pod, namespace *kube.Namespace) plan {
	decided, err := pl.settings.Decide(obj.Mesh(), namespace.Labels)
	return plan{Plan: decided, err: err}
}

func (pl planner) decide(in planInputs) plan {
	current := pl.forNewSandbox(in.obj, in.namespace)
	switch {
	case in.fixed != nil:
		return keepFixed(current, in)
	case current.Mode == mesh.Sidecar && in.fromRuntime:
		return outside("it had no sidecar when its sandbox was made")
	case current.Mode == mesh.Ambient && in.leaving:
		return outside("the agent is being uninstalled")
	}
	current.Capture.Sidecar = in.withFamily(current.Capture.Sidecar)
	return current
}

func keepFixed(current plan, in planInputs) plan {
	fixed := in.withFamily(in.fixed)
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

// withFamily keeps an IPv6-only pod captured when it gains an IPv4 address, such as a tunnel's.
func (in planInputs) withFamily(sidecar *rules.Sidecar) *rules.Sidecar {
	if sidecar == nil || !in.ipv6Only || sidecar.DualStack {
		return sidecar
	}
	both := *sidecar
	both.DualStack = true
	return &both
}

func outside(reason string) plan { return plan{Plan: mesh.Plan{Mode: mesh.None, Reason: reason}} }

// fromRecord plans an enrolled sandbox whose pod the API server has yet to tell of.
func (pl planner) fromRecord(p *pod) plan {
	const reason = "its record says so, and the API server has yet to answer"
	box := p.slot.Current
	if box.Sidecar != nil {
		in := planInputs{ipv6Only: len(box.IPs) > 0 && !slices.ContainsFunc(box.IPs, netip.Addr.Is4)}
		capture := rules.Capture{Sidecar: in.withFamily(box.Sidecar)}
		return plan{Plan: mesh.Plan{Mode: mesh.Sidecar, Reason: reason, Capture: capture}}
	}
	ambient := box.AmbientCapture
	if ambient == nil {
		// An older record does not have the pod's annotations. This is only written where there are no rules.
		ambient = &rules.Ambient{DNS: pl.settings.DNSCapture, IPv6: pl.settings.IPv6, Probe: pl.settings.Probe}
	}
	return plan{Plan: mesh.Plan{Mode: mesh.Ambient, Reason: reason, Capture: rules.Capture{Ambient: ambient}}}
}
