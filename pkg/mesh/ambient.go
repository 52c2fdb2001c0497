package mesh

import (
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

// ambientPlan never fails. A running pod can be given a bad value at any time, and that must not
// take it out of the mesh.
func (s Settings) ambientPlan(pod *Pod, why string) Plan {
	plan := Plan{Mode: Ambient, Reason: why}
	r := listReader{annotations: pod.Annotations}
	virtual := list(&r, annotation.VirtualInterfaces, rules.ParseInterface)
	for _, err := range r.errs {
		plan.warnf("ignoring what is bad in %v", err)
	}
	if err := checkBudget(virtual, nil, nil, nil); err != nil {
		plan.warnf("ignoring the virtual interfaces because of %v", err)
		virtual = nil
	}
	plan.Capture.Ambient = &rules.Ambient{
		DNS:               plan.boolean(pod.Annotations, annotation.DNSCapture, s.DNSCapture),
		BypassInbound:     plan.boolean(pod.Annotations, annotation.BypassInbound, false),
		VirtualInterfaces: virtual,
		IPv6:              s.IPv6,
		Probe:             s.Probe,
	}
	if s.PodExclusions {
		plan.readExclusions(pod.Annotations)
	} else {
		plan.refuseExclusions(pod.Annotations)
	}
	return plan
}

// readExclusions takes all the exclusions or none, so that a mistake never opens more than was meant.
func (p *Plan) readExclusions(annotations map[string]string) {
	r := listReader{annotations: annotations}
	a := *p.Capture.Ambient
	a.ExcludeInboundPorts = list(&r, annotation.ExcludeInboundPorts, rules.ParsePortRange)
	a.ExcludeOutboundPorts = list(&r, annotation.ExcludeOutboundPorts, rules.ParsePortRange)
	a.ExcludeOutboundRanges = list(&r, annotation.ExcludeOutboundIPRanges, parsePrefix)
	a.ExcludeInterfaces = list(&r, annotation.ExcludeInterfaces, rules.ParseInterface)
	err := checkBudget(a.VirtualInterfaces, a.ExcludeInterfaces, a.ExcludeOutboundRanges, a.ExcludeOutboundPorts)
	if err != nil {
		r.errs = append(r.errs, err)
	}
	for _, err := range r.errs {
		p.warnf("ignoring all exclusions because of %v", err)
	}
	if len(r.errs) == 0 {
		p.Capture.Ambient = &a
	}
}

func (p *Plan) refuseExclusions(annotations map[string]string) {
	for _, key := range annotation.PodExclusions {
		if strings.TrimSpace(annotations[key]) != "" {
			p.warnf("ignoring %s: in ambient mode it needs AMBIENT_POD_EXCLUSIONS=true on the agent", key)
		}
	}
}
