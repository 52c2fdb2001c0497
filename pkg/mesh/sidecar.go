package mesh

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/internal/pure/annotation"
	"istio-cni/pkg/redirect"
)

const (
	maxListItems = 4096
	// defaultProxyID stands in for 0 too: under TPROXY the proxy runs as root and is known by its group.
	defaultProxyID = 1337
)

func sidecarPlan(pod *Pod) (Plan, error) {
	plan := Plan{Mode: None}
	proxy := pod.container(proxyContainer)
	if plan.Reason = plan.skipReason(pod, proxy); plan.Reason != "" {
		return plan, nil
	}
	plan.Mode, plan.Reason = Sidecar, "the pod has the "+annotation.SidecarStatus+" annotation and an istio-proxy container"
	env := proxy.variables()
	s := &redirect.Sidecar{
		UID:         cmp.Or(proxy.SecurityContext.RunAsUser, defaultProxyID),
		GID:         cmp.Or(proxy.SecurityContext.RunAsGroup, defaultProxyID),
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

func readAnnotations(s *redirect.Sidecar, a map[string]string) error {
	var errs [9]error
	mode := interceptionMode(a)
	if s.TProxy = mode == "TPROXY"; !s.TProxy && mode != "REDIRECT" && mode != "" {
		errs[0] = fmt.Errorf("%s=%s: it is not REDIRECT, TPROXY or NONE", annotation.InterceptionMode, quoted(a[annotation.InterceptionMode]))
	}
	s.InboundPorts, errs[1] = list(a, annotation.IncludeInboundPorts, "*", func(item string) (r []redirect.PortRange, err error) {
		if item == "*" {
			s.AllInbound = true
			return nil, nil
		}
		return fromText[redirect.PortRange](item)
	})
	s.ExcludeInboundPorts, errs[2] = textList[redirect.PortRange](a, annotation.ExcludeInboundPorts, "")
	s.OutboundPorts, errs[3] = textList[redirect.PortRange](a, annotation.IncludeOutboundPorts, "")
	s.ExcludeOutboundPorts, errs[4] = textList[redirect.PortRange](a, annotation.ExcludeOutboundPorts, "15020")
	s.OutboundRanges, errs[5] = list(a, annotation.IncludeOutboundIPRanges, "*", func(item string) ([]netip.Prefix, error) {
		if item == "*" {
			return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}, nil
		}
		return prefix(item)
	})
	s.ExcludeOutboundRanges, errs[6] = list(a, annotation.ExcludeOutboundIPRanges, "", prefix)
	s.ExcludeInterfaces, errs[7] = textList[redirect.Interface](a, annotation.ExcludeInterfaces, "")
	virtual := annotation.VirtualInterfaces
	if _, set := a[virtual]; !set && a[annotation.KubevirtInterfaces] != "" {
		virtual, s.Kubevirt = annotation.KubevirtInterfaces, true
	}
	s.VirtualInterfaces, errs[8] = textList[redirect.Interface](a, virtual, "")
	return errors.Join(errs[:]...)
}

// list parses a comma-separated annotation. An empty one is an empty list; only an absent one gets the default.
func list[T any](annotations map[string]string, key, absent string, parse func(item string) ([]T, error)) (all []T, err error) {
	value, set := annotations[key]
	if !set {
		value = absent
	}
	items := slices.DeleteFunc(strings.Split(value, ","), func(item string) bool { return strings.TrimSpace(item) == "" })
	if len(items) > maxListItems {
		return nil, fmt.Errorf("%s=%s: it has %d items, and the limit is %d", key, quoted(value), len(items), maxListItems)
	}
	for _, item := range items {
		parsed, err := parse(strings.TrimSpace(item))
		if err != nil {
			return nil, fmt.Errorf("%s=%s: %.300s", key, quoted(value), err.Error())
		}
		all = append(all, parsed...)
	}
	return all, nil
}

type textPointer[T any] interface {
	*T
	encoding.TextUnmarshaler
}

func textList[T any, P textPointer[T]](annotations map[string]string, key, absent string) ([]T, error) {
	return list(annotations, key, absent, fromText[T, P])
}

func fromText[T any, P textPointer[T]](item string) ([]T, error) {
	parsed := make([]T, 1)
	return parsed, P(&parsed[0]).UnmarshalText([]byte(item))
}

func prefix(item string) ([]netip.Prefix, error) {
	p, err := netip.ParsePrefix(item)
	if addr, notAddr := netip.ParseAddr(item); notAddr == nil && addr.Zone() == "" {
		p, err = addr.Prefix(addr.BitLen())
	}
	if err != nil || p.Addr().Is4In6() {
		return nil, fmt.Errorf("%q is not an address range such as 10.0.0.0/8 or fd00::/8", item)
	}
	return []netip.Prefix{p.Masked()}, nil
}
