// Package taint names the start-up taints, which keep pods off a node until its agent is ready.
// The chart's templates/_taint.tpl and templates/taint.yaml use the same names.
package taint

const (
	// ClusterAutoscaler and Karpenter are the keys that the chart's policy adds. Each has the prefix by which
	// that autoscaler knows a start-up taint.
	ClusterAutoscaler = "startup-taint.cluster-autoscaler.kubernetes.io/istio-cni"
	Karpenter         = "readiness.k8s.io/istio-cni"
	// Istio is the key that Istio's users add in their node pools.
	Istio = "cni.istio.io/not-ready"
	// Value marks a taint that the policy added, whatever its key.
	Value = "awaiting-istio-cni"
	// ImageAnnotation is on the DaemonSet if the chart installed the policy, which acts only while the
	// DaemonSet runs the image that it names.
	ImageAnnotation = "cni.istio.io/startup-taint-image"
)

// Own returns the keys that nothing but our agent removes. custom is UNTAINT_KEY, and may be empty.
func Own(custom string) []string {
	keys := []string{ClusterAutoscaler, Karpenter}
	if custom != "" && custom != Istio {
		keys = append(keys, custom)
	}
	return keys
}

// All returns the keys that a ready agent removes.
func All(custom string) []string { return append(Own(custom), Istio) }
