package kube

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	netutils "k8s.io/utils/net"

	"istio-cni/pkg/mesh"
)

// Pod is the part of a pod that the agent reads. Pods and namespaces are never changed once they
// are cached, so copies share their contents.
type Pod struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              mesh.PodSpec `json:"spec"`
	Status            PodStatus    `json:"status"`
	// NetAdmin says that one of its containers may change its rules.
	NetAdmin bool `json:"-"`
	// GraceSeconds is its terminationGracePeriodSeconds.
	GraceSeconds int64 `json:"-"`
}

// PodStatus is part of a pod's status.
type PodStatus struct {
	Phase          string            `json:"phase"`
	PodIPs         []PodIP           `json:"podIPs"`
	InitContainers []ContainerStatus `json:"initContainerStatuses"`
	Containers     []ContainerStatus `json:"containerStatuses"`
	Conditions     []PodCondition    `json:"conditions"`
}

// PodCondition is part of one of a pod's conditions.
type PodCondition struct {
	Type   string `json:"type"`
	Status string `json:"status"`
}

// PodIP is an address that the kubelet reports.
type PodIP struct {
	IP sloppyAddr `json:"ip"`
}

// A sloppyAddr reads an address as Kubernetes does, leading zeros and all. One that makes no sense
// stays invalid, and does not fail the pod.
type sloppyAddr struct{ netip.Addr }

func (a *sloppyAddr) UnmarshalText(text []byte) error {
	addr, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(string(text)))
	a.Addr = addr.Unmap()
	return nil
}

// ContainerStatus is part of a container's status.
type ContainerStatus struct {
	Name        string         `json:"name"`
	ContainerID string         `json:"containerID"`
	Ready       bool           `json:"ready"`
	State       ContainerState `json:"state"`
	LastState   ContainerState `json:"lastState"`
}

// ContainerState is part of a container's state.
type ContainerState struct {
	Terminated *Termination `json:"terminated"`
}

// Termination says how a container ended.
type Termination struct {
	ExitCode int    `json:"exitCode"`
	Message  string `json:"message"`
}

// A PodRef names one pod, and no later one of the same name.
type PodRef struct{ Namespace, Name, UID string }

func (r PodRef) String() string { return r.Namespace + "/" + r.Name }

// Ref names the pod.
func (p *Pod) Ref() PodRef { return PodRef{p.Namespace, p.Name, string(p.UID)} }

// Mesh returns the pod as the decision takes it.
func (p *Pod) Mesh() *mesh.Pod {
	meta := mesh.Meta{
		Name:        p.Name,
		Namespace:   p.Namespace,
		UID:         string(p.UID),
		Labels:      p.Labels,
		Annotations: p.Annotations,
	}
	return &mesh.Pod{Meta: meta, Spec: p.Spec}
}

// IPs returns the addresses that the kubelet reports.
func (p *Pod) IPs() (addrs []netip.Addr) {
	for _, reported := range p.Status.PodIPs {
		if reported.IP.IsValid() {
			addrs = append(addrs, reported.IP.Addr)
		}
	}
	return addrs
}

// CgroupNames returns the words by which a cgroup's path can name the pod: its UID, and the ids of its containers.
func (p *Pod) CgroupNames() []string {
	names := []string{p.Mesh().RuntimeUID()}
	for _, container := range slices.Concat(p.Status.InitContainers, p.Status.Containers) {
		if _, id, ok := strings.Cut(container.ContainerID, "://"); ok {
			names = append(names, id)
		}
	}
	return names
}

// Finished reports that the pod will not run again.
func (p *Pod) Finished() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// Unready reports that the kubelet runs the pod, and finds it not ready.
func (p *Pod) Unready() bool {
	return p.Status.Phase == "Running" && p.DeletionTimestamp == nil &&
		(slices.Contains(p.Status.Conditions, PodCondition{"Ready", "False"}) ||
			slices.ContainsFunc(p.Status.Containers, func(c ContainerStatus) bool { return !c.Ready }))
}

// Fields returns what the API server offers to field selectors.
func (p *Pod) Fields() fields.Set {
	set := fields.Set{
		"metadata.name":           p.Name,
		"metadata.namespace":      p.Namespace,
		"spec.nodeName":           p.Spec.NodeName,
		"spec.serviceAccountName": p.Spec.ServiceAccountName,
		"spec.restartPolicy":      p.Spec.RestartPolicy,
		"spec.hostNetwork":        strconv.FormatBool(p.Spec.HostNetwork),
		"status.phase":            p.Status.Phase,
	}
	if ips := p.IPs(); len(ips) > 0 {
		set["status.podIP"] = ips[0].String()
	}
	return set
}

// trim drops the bulk that the agent never reads.
func (p *Pod) trim() {
	p.ManagedFields, p.OwnerReferences, p.Finalizers = nil, nil, nil
	p.Mesh().Trim()
}

// Namespace is a namespace's name and labels.
type Namespace struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
}

// trim keeps the labels with these keys alone, since every node holds every namespace.
func (n *Namespace) trim(keys []string) {
	kept := metav1.ObjectMeta{Name: n.Name, ResourceVersion: n.ResourceVersion}
	for _, key := range keys {
		if value, ok := n.Labels[key]; ok {
			metav1.SetMetaDataLabel(&kept, key, value)
		}
	}
	*n = Namespace{ObjectMeta: kept}
}

// DeepCopyObject makes Pod a runtime.Object.
func (p *Pod) DeepCopyObject() runtime.Object { return new(*p) }

// DeepCopyObject makes Namespace a runtime.Object.
func (n *Namespace) DeepCopyObject() runtime.Object { return new(*n) }

// Node is part of a node.
type Node struct {
	Metadata struct {
		mesh.Meta
		CreationTimestamp time.Time
	}
	Spec   struct{ Taints []Taint }
	Status struct {
		NodeInfo struct{ ContainerRuntimeVersion string }
	}
}

// Taint is one of a node's taints.
type Taint struct{ Key, Value, Effect string }
