package fleet

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"istio-cni/pkg/cli/policy"
	"istio-cni/pkg/mesh"
)

const networkingGroup = "/apis/networking.k8s.io/v1"

// securityGroups are the versions of Istio's policies. Older releases of Istio serve only the second.
var securityGroups = []string{"/apis/security.istio.io/v1", "/apis/security.istio.io/v1beta1"}

// readPolicies reads the policies that can select a part of the connection. What it cannot read is noted as unread.
func (s *session) readPolicies(conn policy.Connection) (*policy.Cluster, error) {
	c := &policy.Cluster{Namespaces: s.snapshot.Namespaces, AgentNamespace: s.snapshot.Install.Namespace}
	c.Root, c.RootAssumed = s.rootNamespace()
	c.Network = listPolicies[networkingv1.NetworkPolicy](s, c, conn, policy.Network, "networkpolicies", networkingGroup)
	c.Authorization = listPolicies[policy.IstioPolicy](
		s, c, conn, policy.Authorization, "authorizationpolicies", securityGroups...)
	c.Authentication = listPolicies[policy.IstioPolicy](
		s, c, conn, policy.Authentication, "peerauthentications", securityGroups...)
	if !c.NamesPorts() {
		return c, nil
	}
	var err error
	c.Ports, err = s.containerPorts(conn)
	return c, err
}

// listPolicies lists a kind in each namespace that matters, by the first of the groups that the server has.
func listPolicies[T any](
	s *session, c *policy.Cluster, conn policy.Connection, kind policy.Kind, resource string, groups ...string,
) (all []*T) {
	for _, namespace := range c.NamespacesOf(kind, conn) {
		var found []*T
		var err error
		for _, group := range groups {
			found, err = list[T](s.ctx, s.api, query{group: group, resource: resource, namespace: namespace}, nil)
			if !apierrors.IsNotFound(err) {
				break
			}
		}
		if err != nil {
			c.Unread = append(c.Unread, policy.Unread{Kind: kind, Namespace: namespace, Why: whyUnread(err)})
		}
		all = append(all, found...)
	}
	return all
}

func whyUnread(err error) string {
	switch {
	case apierrors.IsNotFound(err):
		return "the cluster does not have this kind"
	case apierrors.IsForbidden(err):
		return "you may not list this kind"
	}
	return err.Error()
}

// rootNamespace returns the namespace of Istio's mesh-wide policies, and whether that is only the usual one.
func (s *session) rootNamespace() (root string, assumed bool) {
	agents := s.snapshot.Install.Namespace
	for _, namespace := range slices.Compact([]string{agents, usualIstioNamespace}) {
		configMaps := query{group: coreGroup, resource: "configmaps", namespace: namespace}
		configMap, err := get[struct{ Data struct{ Mesh string } }](s.ctx, s.api, configMaps, "istio")
		var config struct{ RootNamespace string }
		if err == nil && yaml.Unmarshal([]byte(configMap.Data.Mesh), &config) == nil {
			return cmp.Or(config.RootNamespace, namespace), false
		}
	}
	if _, exists := s.snapshot.Namespaces[usualIstioNamespace]; exists {
		return usualIstioNamespace, true
	}
	return agents, true
}

// containerPorts returns the ports of the pods in the servers' namespaces, which cluster.Pod does not keep.
func (s *session) containerPorts(conn policy.Connection) (map[string][]corev1.ContainerPort, error) {
	type podPorts struct {
		Metadata mesh.Meta
		Spec     struct {
			Containers, InitContainers []struct{ Ports []corev1.ContainerPort }
		}
	}
	ports, listed := map[string][]corev1.ContainerPort{}, map[string]bool{}
	for _, server := range conn.Servers {
		if listed[server.Namespace] {
			continue
		}
		listed[server.Namespace] = true
		pods, err := list[podPorts](s.ctx, s.api, query{group: coreGroup, resource: "pods", namespace: server.Namespace}, nil)
		if err != nil {
			return nil, err
		}
		for _, pod := range pods {
			key := server.Namespace + "/" + pod.Metadata.Name
			for _, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
				ports[key] = append(ports[key], container.Ports...)
			}
		}
	}
	return ports, nil
}
