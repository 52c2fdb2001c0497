package kube

import (
	"net/netip"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"

	"istio-cni/pkg/mesh"
)

// Pod is the part of a pod that the agent reads. Pods and namespaces are never changed once they
// are cached, so copies share their contents. The informers match keys by case, so each field needs its tag.
type Pod struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              mesh.PodSpec `json:"spec"`
	Status            struct {
		Phase  string `json:"phase"`
		PodIPs []struct {
			IP netip.Addr `json:"ip"`
		} `json:"podIPs"`
		InitContainers []ContainerStatus `json:"initContainerStatuses"`
		Containers     []ContainerStatus `json:"containerStatuses"`
	} `json:"status"`
}

// ContainerStatus is part of a container's status.
type ContainerStatus struct {
	Name        string `json:"name"`
	ContainerID string `json:"containerID"`
	State       state  `json:"state"`
	LastState   state  `json:"lastState"`
}

type state struct {
	Terminated *Termination `json:"terminated"`
}

// Termination says how a container ended.
type Termination struct {
	ExitCode int    `json:"exitCode"`
	Message  string `json:"message"`
}

// Mesh returns the pod as the decision takes it.
func (p *Pod) Mesh() *mesh.Pod {
	return &mesh.Pod{Meta: mesh.Meta{Name: p.Name, Namespace: p.Namespace, UID: string(p.UID), Labels: p.Labels, Annotations: p.Annotations}, Spec: p.Spec}
}

// IPs returns the addresses that the kubelet reports.
func (p *Pod) IPs() (addrs []netip.Addr) {
	for _, ip := range p.Status.PodIPs {
		addrs = append(addrs, ip.IP)
	}
	return addrs
}

// Finished reports that the pod will not run again.
func (p *Pod) Finished() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// Fields returns what the API server offers to field selectors.
func (p *Pod) Fields() fields.Set {
	set := fields.Set{"metadata.name": p.Name, "metadata.namespace": p.Namespace, "spec.nodeName": p.Spec.NodeName,
		"spec.serviceAccountName": p.Spec.ServiceAccountName, "spec.restartPolicy": p.Spec.RestartPolicy,
		"spec.hostNetwork": strconv.FormatBool(p.Spec.HostNetwork), "status.phase": p.Status.Phase}
	if ips := p.IPs(); len(ips) > 0 {
		set["status.podIP"] = ips[0].String()
	}
	return set
}

func (p *Pod) trim() {
	p.ManagedFields, p.OwnerReferences, p.Finalizers = nil, nil, nil
	p.Mesh().Trim()
}

// Namespace is a namespace's metadata.
type Namespace struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
}

// A list is a PodList or a NamespaceList.
type list[T any] struct {
	metav1.TypeMeta
	metav1.ListMeta `json:"metadata"`
	Items           []T `json:"items"`
}

// DeepCopyObject makes Pod a runtime.Object.
func (p *Pod) DeepCopyObject() runtime.Object { return new(*p) }

// DeepCopyObject makes Namespace a runtime.Object.
func (n *Namespace) DeepCopyObject() runtime.Object { return new(*n) }

func (l *list[T]) DeepCopyObject() runtime.Object {
	return &list[T]{l.TypeMeta, l.ListMeta, slices.Clone(l.Items)}
}

// Node is part of a node.
type Node struct {
	Metadata mesh.Meta
	Spec     struct{ Taints []struct{ Key string } }
	Status   struct {
		NodeInfo struct{ ContainerRuntimeVersion string }
	}
}
