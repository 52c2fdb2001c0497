package cluster

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/mesh"
)

// APIPod is a pod as the API server sends it. It has no method for JSON, so that a list is decoded in one pass.
type APIPod struct {
	Metadata struct {
		mesh.Meta
		CreationTimestamp time.Time
		DeletionTimestamp *time.Time
		OwnerReferences   []ownerReference
	}
	Spec struct {
		mesh.PodSpec
		HostUsers       *bool
		SecurityContext securityContext `json:"securityContext"`
		InitContainers  []apiContainer  `json:"initContainers"`
		Containers      []apiContainer  `json:"containers"`
	}
	Status struct {
		Phase  string
		PodIPs []struct{ IP string }
	}
}

type apiContainer struct {
	mesh.Container
	Image           string
	SecurityContext securityContext `json:"securityContext"`
}

type securityContext struct {
	mesh.RunAs
	RunAsNonRoot *bool
	Privileged   bool
	Capabilities struct{ Add []string }
}

// UnmarshalJSON reads the API's form, and drops its bulk.
func (p *Pod) UnmarshalJSON(data []byte) error {
	var sent APIPod
	if err := json.Unmarshal(data, &sent); err != nil {
		return err
	}
	*p = *sent.Pod()
	return nil
}

// Pod returns what the plugin keeps of the pod.
func (a *APIPod) Pod() *Pod {
	p := &Pod{
		Pod:                mesh.Pod{Meta: a.Metadata.Meta, Spec: a.Spec.PodSpec},
		Phase:              a.Status.Phase,
		Created:            a.Metadata.CreationTimestamp,
		Owner:              controllerOf(a.Metadata.OwnerReferences),
		Terminating:        a.Metadata.DeletionTimestamp != nil,
		UserNamespace:      a.Spec.HostUsers != nil && !*a.Spec.HostUsers,
		AppliedRedirection: appliedRedirection(a.Metadata.Annotations),
	}
	p.Spec.SecurityContext = a.Spec.SecurityContext.RunAs
	p.Spec.InitContainers, p.Spec.Containers = meshContainers(a.Spec.InitContainers), meshContainers(a.Spec.Containers)
	containers := slices.Concat(a.Spec.Containers, a.Spec.InitContainers)
	p.NetAdmin = slices.ContainsFunc(containers, apiContainer.mayWriteRules)
	p.readInspectPort(a.Spec.Containers)
	if p.Spec.HostNetwork {
		p.readNodeUsers(a.Spec.SecurityContext, containers)
	}
	for _, reported := range a.Status.PodIPs {
		p.IPs = append(p.IPs, ParseAddrs(reported.IP)...)
	}
	if all := a.Spec.Containers; p.Labels[AgentLabel] == agentapi.DaemonSetName && len(all) > 0 {
		at := slices.IndexFunc(all, func(c apiContainer) bool { return c.Name == agentContainer })
		p.AgentImage = all[max(at, 0)].Image
	}
	p.Trim()
	// A map keeps the room of the keys that are deleted from it.
	p.Annotations = maps.Collect(maps.All(p.Annotations))
	return p
}

func meshContainers(sent []apiContainer) (containers []mesh.Container) {
	for _, c := range sent {
		c.Container.SecurityContext = c.SecurityContext.RunAs
		containers = append(containers, c.Container)
	}
	return containers
}

func (p *Pod) readNodeUsers(ofPod securityContext, containers []apiContainer) {
	for _, c := range containers {
		user := cmp.Or(c.SecurityContext.RunAsUser, ofPod.RunAsUser)
		nonRoot := cmp.Or(c.SecurityContext.RunAsNonRoot, ofPod.RunAsNonRoot)
		if user != nil && !slices.Contains(p.NodeUsers, *user) {
			p.NodeUsers = append(p.NodeUsers, *user)
		}
		p.UnnamedNodeUser = p.UnnamedNodeUser || user == nil && nonRoot != nil && *nonRoot
	}
}

func (p *Pod) readInspectPort(containers []apiContainer) {
	p.InspectPort = p.Annotations[agentapi.InspectPortAnnotation]
	for _, c := range containers {
		for _, v := range c.Env {
			if c.Name == agentContainer && v.Name == "INSPECT_PORT" && v.Value != "" {
				p.InspectPort = strings.TrimSpace(v.Value)
			}
		}
	}
}

func (c apiContainer) mayWriteRules() bool {
	isNetAdmin := func(name string) bool { return name == "ALL" || strings.HasSuffix(name, "NET_ADMIN") }
	granted := c.SecurityContext.Privileged || slices.ContainsFunc(c.SecurityContext.Capabilities.Add, isNetAdmin)
	return granted && !strings.HasPrefix(c.Name, "istio-")
}

func appliedRedirection(annotations map[string]string) string {
	text := annotations["kubectl.kubernetes.io/last-applied-configuration"]
	var applied Object
	if !strings.Contains(text, annotation.Redirection) || json.Unmarshal([]byte(text), &applied) != nil {
		return ""
	}
	return applied.Annotations[annotation.Redirection]
}

// Replicas lets the pods of one template share their labels, annotations and containers, which are most of a
// pod's size. Nobody may change those afterwards.
type Replicas map[[sha256.Size]byte]*Pod

// Share has the pod use the parts of an earlier pod that is like it.
func (r Replicas) Share(p *Pod) {
	template := p.Pod
	template.Name, template.UID, template.Spec.NodeName = "", "", ""
	// The type has nothing that JSON cannot hold.
	text, _ := json.Marshal(template)
	key := sha256.Sum256(text)
	like, found := r[key]
	if !found {
		r[key] = p
		return
	}
	template = like.Pod
	template.Name, template.UID, template.Spec.NodeName = p.Name, p.UID, p.Spec.NodeName
	p.Pod = template
}
