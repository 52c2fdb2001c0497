package mesh

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"istio-cni/pkg/annotation"
)

const (
	proxyContainer = "istio-proxy"
	initContainer  = "istio-init"
)

// Pod is the part of a Kubernetes pod that the decision needs, in the same JSON form. The plugin
// would take twice as long to start if it linked the real type.
type Pod struct {
	Meta `json:"metadata"`
	Spec PodSpec `json:"spec"`
}

// Meta is the part of an object's metadata that the decision needs.
type Meta struct {
	Name        string            `json:"name"`
	Namespace   string            `json:"namespace"`
	UID         string            `json:"uid"`
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
}

// PodSpec is part of a pod's spec.
type PodSpec struct {
	NodeName           string      `json:"nodeName"`
	ServiceAccountName string      `json:"serviceAccountName"`
	RuntimeClassName   string      `json:"runtimeClassName"`
	RestartPolicy      string      `json:"restartPolicy"`
	HostNetwork        bool        `json:"hostNetwork"`
	SecurityContext    RunAs       `json:"securityContext"`
	InitContainers     []Container `json:"initContainers"`
	Containers         []Container `json:"containers"`
}

// Container is part of a container's spec.
type Container struct {
	Name string   `json:"name"`
	Args []string `json:"args"`
	Env  []struct {
		Name  string `json:"name"`
		Value string `json:"value"`
	} `json:"env"`
	SecurityContext RunAs `json:"securityContext"`
	// RestartPolicy is Always for an init container that keeps running.
	RestartPolicy string `json:"restartPolicy"`
}

// RunAs is the part of a pod's or a container's security context that says whose its processes are.
type RunAs struct {
	RunAsUser  *uint32 `json:"runAsUser"`
	RunAsGroup *uint32 `json:"runAsGroup"`
}

// RuntimeUID returns the UID that the container runtime knows the pod by. A static pod's differs
// from that of its mirror in the API.
func (p *Pod) RuntimeUID() string {
	if mirror, static := p.Annotations[annotation.Mirror]; static {
		return cmp.Or(p.Annotations[annotation.ConfigHash], mirror)
	}
	return p.UID
}

// Is reports whether a sandbox that a runtime names by uid belongs to the pod. Some send no UID.
func (p *Pod) Is(uid string) bool { return uid == "" || uid == p.UID || uid == p.RuntimeUID() }

// These are read besides Istio's annotations.
var (
	otherAnnotations = []string{annotation.Networks, annotation.Mirror, annotation.ConfigHash}
	proxyVariables   = []string{
		annotation.ProxyDNSCapture, annotation.ProxyDualStack, annotation.ProxyInvalidDrop, annotation.ProxyDisabled,
	}
)

// Trim drops, in place, the bulk that nothing of ours reads.
func (p *Pod) Trim() {
	maps.DeleteFunc(p.Annotations, func(key, _ string) bool {
		return !strings.Contains(key, "istio.io/") && !slices.Contains(otherAnnotations, key)
	})
	for _, containers := range [][]Container{p.Spec.InitContainers, p.Spec.Containers} {
		for i, c := range containers {
			containers[i].Args, containers[i].Env = nil, nil
			if c.Name != proxyContainer {
				continue
			}
			containers[i].Args = slices.Clone(c.Args[:min(2, len(c.Args))])
			for _, v := range c.Env {
				if slices.Contains(proxyVariables, v.Name) {
					containers[i].Env = append(containers[i].Env, v)
				}
			}
		}
	}
}

// container looks among the init containers too, where a native sidecar is.
func (p *Pod) container(name string) *Container {
	for _, containers := range [][]Container{p.Spec.Containers, p.Spec.InitContainers} {
		for i := range containers {
			if containers[i].Name == name {
				return &containers[i]
			}
		}
	}
	return nil
}

func (c *Container) variables() map[string]string {
	env := map[string]string{}
	for _, v := range c.Env {
		env[v.Name] = v.Value
	}
	return env
}
