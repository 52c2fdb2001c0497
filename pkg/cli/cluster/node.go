package cluster

import (
	"time"

	"istio-cni/pkg/settings"
)

// Node is a node with its taints.
type Node struct {
	Metadata struct {
		Name              string
		CreationTimestamp time.Time
	}
	Spec struct{ Taints []Taint }
}

// Taint is one of a node's taints.
type Taint struct{ Key, Value, Effect string }

// TaintsNewNodes reports whether the chart installed the policy that adds the start-up taint, for the
// image that the DaemonSet has now.
func (i *Install) TaintsNewNodes() bool {
	if i.DaemonSet == nil {
		return false
	}
	image := i.DaemonSet.Annotations[settings.TaintImageAnnotation]
	return image != "" && image == i.DaemonSet.Container().Image
}
