// Package annotation names the labels, the pod annotations, and the variables of the istio-proxy container
// that decide how a pod is captured. docs/capture.md describes each.
package annotation

// DataplaneMode is the label by which a pod or a namespace joins the ambient mesh, or stays out of it.
const DataplaneMode = "istio.io/dataplane-mode"

// Annotations of sidecar pods.
const (
	SidecarStatus           = "sidecar.istio.io/status"
	Inject                  = "sidecar.istio.io/inject"
	InterceptionMode        = "sidecar.istio.io/interceptionMode"
	IncludeInboundPorts     = "traffic.sidecar.istio.io/includeInboundPorts"
	ExcludeInboundPorts     = "traffic.sidecar.istio.io/excludeInboundPorts"
	IncludeOutboundPorts    = "traffic.sidecar.istio.io/includeOutboundPorts"
	ExcludeOutboundPorts    = "traffic.sidecar.istio.io/excludeOutboundPorts"
	IncludeOutboundIPRanges = "traffic.sidecar.istio.io/includeOutboundIPRanges"
	ExcludeOutboundIPRanges = "traffic.sidecar.istio.io/excludeOutboundIPRanges"
	ExcludeInterfaces       = "traffic.sidecar.istio.io/excludeInterfaces"
	KubevirtInterfaces      = "traffic.sidecar.istio.io/kubevirtInterfaces"
)

// Annotations of ambient pods. VirtualInterfaces applies to sidecar pods too.
const (
	VirtualInterfaces = "istio.io/reroute-virtual-interfaces"
	DNSCapture        = "ambient.istio.io/dns-capture"
	BypassInbound     = "ambient.istio.io/bypass-inbound-capture"
	// Redirection is written by the agent, for istiod.
	Redirection = "ambient.istio.io/redirection"
)

// Annotations of other systems.
const (
	// Networks lists a pod's Multus attachments.
	Networks = "k8s.v1.cni.cncf.io/networks"
	// Mirror holds the UID that the runtime knows a static pod by.
	Mirror = "kubernetes.io/config.mirror"
	// ConfigHash holds the same.
	ConfigHash = "kubernetes.io/config.hash"
)

// Variables of the istio-proxy container.
const (
	ProxyDNSCapture  = "ISTIO_META_DNS_CAPTURE"
	ProxyDualStack   = "ISTIO_DUAL_STACK"
	ProxyInvalidDrop = "INVALID_DROP"
	ProxyDisabled    = "DISABLE_ENVOY"
)

// PodExclusions are the sidecar annotations that AMBIENT_POD_EXCLUSIONS gives a meaning in ambient mode.
var PodExclusions = []string{ExcludeInboundPorts, ExcludeOutboundPorts, ExcludeOutboundIPRanges, ExcludeInterfaces}
