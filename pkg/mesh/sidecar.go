package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"istio-cni/pkg/annotation"
	"istio-cni/pkg/rules"
)

// defaultProxyID stands in for 0 too: under TPROXY the proxy runs as root and is known by its group.
const defaultProxyID = 1337

func proxyID(set *uint32) uint32 {
	if set == nil || *set == 0 {
		return defaultProxyID
	}
	return *set
}

func sidecarPlan(pod *Pod) (Plan, error) {
	plan := Plan{Mode: None}
	proxy := pod.container(proxyContainer)
	plan.Reason = plan.skipReason(pod, proxy)
	if plan.Reason != "" {
		return plan, nil
	}
	plan.Mode = Sidecar
	plan.Reason = "the pod has the " + annotation.SidecarStatus + " annotation and an istio-proxy container"
	env := proxy.variables()
	s := &rules.Sidecar{
		UID:         proxyID(proxy.SecurityContext.RunAsUser),
		GID:         proxyID(proxy.SecurityContext.RunAsGroup),
		DNS:         plan.boolean(env, annotation.ProxyDNSCapture, false),
		DualStack:   plan.boolean(env, annotation.ProxyDualStack, false),
		DropInvalid: plan.boolean(env, annotation.ProxyInvalidDrop, false),
	}
	if err := readAnnotations(s, pod.Annotations); err != nil {
		return plan, err
	}
	plan.Capture.Sidecar = s
	return plan, nil
}

func interceptionMode(annotations map[string]string) string {
	return strings.ToUpper(strings.TrimSpace(annotations[annotation.InterceptionMode]))
}

func (p *Plan) skipReason(pod *Pod, proxy *Container) string {
	inject, injectKind := pod.Annotations, "annotation"
	if _, labelled := pod.Labels[annotation.Inject]; labelled {
		inject, injectKind = pod.Labels, "label"
	}
	switch {
	case pod.container(initContainer) != nil:
		return "the pod's istio-init container writes its own rules"
	case proxy == nil:
		return "the pod has the " + annotation.SidecarStatus + " annotation but no istio-proxy container"
	case len(proxy.Args) >= 2 && proxy.Args[0] == "proxy" && proxy.Args[1] != "sidecar":
		return fmt.Sprintf("the proxy runs as %s, not as a sidecar", quoted(proxy.Args[1]))
	case p.boolean(proxy.variables(), annotation.ProxyDisabled, false):
		return "the proxy has " + annotation.ProxyDisabled + "=true"
	case !p.boolean(inject, annotation.Inject, true):
		return "the " + injectKind + " " + annotation.Inject + " is false"
	case interceptionMode(pod.Annotations) == "NONE":
		return annotation.InterceptionMode + " is NONE"
	}
	return ""
}

// readAnnotations reports every bad annotation, not just the first.
func readAnnotations(s *rules.Sidecar, annotations map[string]string) error {
	r := listReader{annotations: annotations}
	switch interceptionMode(annotations) {
	case "", "REDIRECT":
		s.TProxy = false
	case "TPROXY":
		s.TProxy = true
	default:
		r.errs = append(r.errs, fmt.Errorf("%s=%s: it is not REDIRECT, TPROXY or NONE",
			annotation.InterceptionMode, quoted(annotations[annotation.InterceptionMode])))
	}

	s.InboundPorts, s.AllInbound = listOrAll(&r, annotation.IncludeInboundPorts, rules.ParsePortRange)
	s.ExcludeInboundPorts = list(&r, annotation.ExcludeInboundPorts, rules.ParsePortRange)
	s.OutboundPorts = list(&r, annotation.IncludeOutboundPorts, rules.ParsePortRange)
	s.ExcludeOutboundPorts = list(&r, annotation.ExcludeOutboundPorts, rules.ParsePortRange)
	if !r.has(annotation.ExcludeOutboundPorts) {
		s.ExcludeOutboundPorts = []rules.PortRange{{First: 15020, Last: 15020}}
	}

	ranges, allRanges := listOrAll(&r, annotation.IncludeOutboundIPRanges, parsePrefix)
	if allRanges {
		ranges = append([]netip.Prefix{rules.IPv4.Everything(), rules.IPv6.Everything()}, ranges...)
	}
	s.OutboundRanges = ranges
	s.ExcludeOutboundRanges = list(&r, annotation.ExcludeOutboundIPRanges, parsePrefix)

	s.ExcludeInterfaces = list(&r, annotation.ExcludeInterfaces, rules.ParseInterface)
	virtual := annotation.VirtualInterfaces
	if !r.has(virtual) && annotations[annotation.KubevirtInterfaces] != "" {
		virtual, s.Kubevirt = annotation.KubevirtInterfaces, true
	}
	s.VirtualInterfaces = list(&r, virtual, rules.ParseInterface)
	return errors.Join(append(r.errs, checkBudget(s.VirtualInterfaces, s.ExcludeInterfaces, ranges, nil))...)
}
