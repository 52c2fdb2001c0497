package settings

// This file names the start-up taints, which keep pods off a node until its agent is ready.
// The chart's templates/_taint.tpl and templates/taint.yaml use the same names.

const (
	// AutoscalerTaint and Karpenter are the keys that the chart's policy adds. Each has the prefix by which
	// that autoscaler knows a start-up taint.
	AutoscalerTaint = "startup-taint.cluster-autoscaler.kubernetes.io/istio-cni"
	KarpenterTaint  = "readiness.k8s.io/istio-cni"
	// IstioTaint is the key that Istio's users add in their node pools.
	IstioTaint = "cni.istio.io/not-ready"
	// TaintValue marks a taint that the policy added, whatever its key.
	TaintValue = "awaiting-istio-cni"
	// TaintImageAnnotation is on the DaemonSet if the chart installed the policy, which acts only while the
	// DaemonSet runs the image that it names.
	TaintImageAnnotation = "istio-cni/startup-taint-image"
)

// OwnTaints returns the keys that nothing but our agent removes. custom is UNTAINT_KEY, and may be empty.
func OwnTaints(custom string) []string {
	keys := []string{AutoscalerTaint, KarpenterTaint}
	if custom != "" && custom != IstioTaint {
		keys = append(keys, custom)
	}
	return keys
}

// StartupTaints returns the keys that a ready agent removes.
func StartupTaints(custom string) []string { return append(OwnTaints(custom), IstioTaint) }
