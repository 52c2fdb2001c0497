package cluster

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	netutils "k8s.io/utils/net"

	"istio-cni/pkg/mesh"
)

// Object is a node or a namespace, of which only the metadata matters.
type Object struct {
	mesh.Meta `json:"metadata"`
}

// Pod is what the plugin keeps of a pod. A cluster may have 150,000 of them.
type Pod struct {
	mesh.Pod
	Phase       string
	IPs         []netip.Addr
	Created     time.Time
	Terminating bool
	Owner       Owner
	// UserNamespace is true for hostUsers: false.
	UserNamespace bool
	// NetAdmin says that a container other than Istio's may write firewall rules.
	NetAdmin bool
	// NodeUsers are the users that the spec of a pod on the host's network names for its containers.
	// UnnamedNodeUser says that one of them runs as its image's user, which is not root.
	NodeUsers       []uint32
	UnnamedNodeUser bool
	// AppliedRedirection is the annotation.Redirection of the manifest that kubectl applied.
	// The agent overwrites the annotation itself.
	AppliedRedirection string
	// AgentImage is the image of an agent's pod, ours or Istio's, and empty for any other pod.
	AgentImage string
	// InspectPort is the read-only port of an agent's pod, as its variable or else its annotation gives it.
	InspectPort string
}

// Key returns NAMESPACE/NAME.
func (p *Pod) Key() string { return p.Namespace + "/" + p.Name }

// Running reports whether the pod has started, and is not on its way out.
func (p *Pod) Running() bool { return p.Phase == "Running" && !p.Terminating }

// Finished reports whether the pod will never run again.
func (p *Pod) Finished() bool { return p.Phase == "Succeeded" || p.Phase == "Failed" }

// ParseAddrs reads addresses as Kubernetes and the agent do, leading zeros and all. It leaves out what is no address.
func ParseAddrs(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		if addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text)); ok {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}

// DaemonSet is the agent's, or Istio's of the same name.
type DaemonSet struct {
	ownedMeta `json:"metadata"`
	Status    updateStatus
	Spec      struct {
		UpdateStrategy struct{ Type string }
		Template       struct {
			Spec struct {
				HostNetwork bool
				Containers  []AgentContainer
			}
		}
	}
}

type ownedMeta struct {
	mesh.Meta
	Generation int64
	Owners     []struct{ Kind, Name string } `json:"ownerReferences"`
}

// agentContainer is the name of the agent's container, in Istio's chart and ours.
const agentContainer = "install-cni"

// AgentContainer is a container of the DaemonSet.
type AgentContainer struct {
	Name, Image   string
	Command, Args []string
	LivenessProbe *struct{}
	EnvFrom       []struct {
		Prefix       string
		ConfigMapRef *Reference
		SecretRef    *Reference
	}
	Env []struct {
		Name, Value string
		ValueFrom   *struct {
			ConfigMapKeyRef *Reference
			SecretKeyRef    *Reference
			FieldRef        *struct{ FieldPath string }
		}
	}
}

// Reference names a ConfigMap or a Secret, and perhaps one of its keys.
type Reference struct{ Name, Key string }

// Container returns the container that runs the agent.
func (d *DaemonSet) Container() AgentContainer {
	containers := d.Spec.Template.Spec.Containers
	if len(containers) == 0 {
		return AgentContainer{}
	}
	at := slices.IndexFunc(containers, func(c AgentContainer) bool { return c.Name == agentContainer })
	return containers[max(at, 0)]
}

// WebhookConfiguration is a MutatingWebhookConfiguration.
type WebhookConfiguration struct {
	Webhooks []Webhook
}

// Webhook is one of its webhooks.
type Webhook struct {
	Name              string
	NamespaceSelector Selector
	ObjectSelector    Selector
}

// Injects reports whether this is Istio's injector, and is called for a pod with these labels.
func (w Webhook) Injects(pod, namespace map[string]string) bool {
	isInjector := strings.HasSuffix(w.Name, "sidecar-injector.istio.io")
	return isInjector && w.NamespaceSelector.matches(namespace) && w.ObjectSelector.matches(pod)
}

// Selector is a label selector, parsed once. The zero value matches everything.
type Selector struct{ parsed labels.Selector }

// UnmarshalJSON reads the API's form. A selector that cannot be parsed matches nothing.
func (s *Selector) UnmarshalJSON(data []byte) error {
	var spec metav1.LabelSelector
	if err := json.Unmarshal(data, &spec); err != nil {
		return err
	}
	parsed, err := metav1.LabelSelectorAsSelector(&spec)
	if err != nil {
		parsed = labels.Nothing()
	}
	s.parsed = parsed
	return nil
}

func (s Selector) matches(set map[string]string) bool {
	return s.parsed == nil || s.parsed.Matches(labels.Set(set))
}

// Service is a Kubernetes Service.
type Service struct {
	mesh.Meta `json:"metadata"`
	Spec      struct {
		ExternalName string
		// ClusterIPs is "None" for a headless Service.
		ClusterIPs []string
		Ports      []Port
	}
}

// Port is a port of a Service or of an EndpointSlice. The two are paired by Name.
type Port struct {
	Name, Protocol string
	Port           uint16
}

// EndpointSlice lists some of a Service's endpoints in one address family.
type EndpointSlice struct {
	Ports     []Port
	Endpoints []struct {
		Addresses  []string
		Conditions struct{ Ready *bool }
		TargetRef  struct{ Kind, Namespace, Name string }
	}
}

// Node is a node with its taints.
type Node struct {
	Metadata struct {
		Name              string
		Labels            map[string]string
		CreationTimestamp time.Time
	}
	Spec struct{ Taints []Taint }
}

// CanRunAgent is false for Windows, Fargate and virtual nodes. The chart's taint policy knows them by the same labels.
func (n *Node) CanRunAgent() bool {
	labels := n.Metadata.Labels
	return cmp.Or(labels["kubernetes.io/os"], "linux") == "linux" &&
		labels["eks.amazonaws.com/compute-type"] != "fargate" &&
		labels["type"] != "virtual-kubelet" && labels["type"] != "kwok" && labels["liqo.io/type"] != "virtual-node"
}

// Taint is one of a node's taints.
type Taint struct{ Key, Value, Effect string }
