package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/mesh"
)

// errNotAsked is why a tenant learns nothing from the agents.
var errNotAsked = errors.New(
	"no agent was asked, since you may not look for them; the role istio-cni-viewer allows that")

// connectAsAnyone is connect, but also serves a tenant: a user who may read pods, but may not look for the agents.
func (g *globals) connectAsAnyone(ctx context.Context, cmd *cobra.Command) (*session, error) {
	s, err := g.newSession(ctx, cmd)
	if err != nil {
		return nil, err
	}
	err = s.readInstall()
	if apierrors.IsForbidden(err) {
		s.tenant = true
		s.snapshot.Install = cluster.NewInstall(cmp.Or(s.istioNamespace, usualIstioNamespace), nil, nil)
		s.snapshot.Namespaces = map[string]cluster.Object{}
		// A tenant may not list all namespaces' pods, so the context's is the default.
		if s.scope == "" && !s.allNamespaces && len(s.arguments) == 0 {
			s.scope = cluster.Scope(s.usual)
		}
		return s, nil
	}
	if err != nil {
		return nil, err
	}
	return s, s.readAgentsAndNamespaces()
}

// explainToTenant returns what the API alone tells of each pod.
func (s *session) explainToTenant(pods []*cluster.Pod) ([]cluster.Explained, error) {
	known := make([]cluster.Explained, len(pods))
	tried := map[string]bool{}
	for i, pod := range pods {
		if !tried[pod.Namespace] {
			tried[pod.Namespace] = true
			q := query{group: coreGroup, resource: "namespaces"}
			if namespace, err := get[cluster.Object](s.ctx, s.api, q, pod.Namespace); err == nil {
				s.snapshot.Namespaces[pod.Namespace] = *namespace
			} else if !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
				return nil, err
			}
		}
		known[i] = cluster.Unasked(&s.snapshot, pod, errNotAsked)
	}
	return known, nil
}

// tenantStatus is never healthy.
func (s *session) tenantStatus() (cluster.Status, error) {
	if err := s.narrow(); err != nil {
		return cluster.Status{}, err
	}
	if err := s.readPods(); err != nil {
		return cluster.Status{}, err
	}
	known, err := s.explainToTenant(s.snapshot.Pods)
	status := cluster.Status{Problem: errNotAsked.Error(), Nodes: []cluster.NodeSummary{}, Pods: []cluster.PodSummary{}}
	meshPods := map[string]int{}
	for i, explained := range known {
		node := s.snapshot.Pods[i].Spec.NodeName
		status.Pods = append(status.Pods, cluster.PodSummary{Node: node, PodStatus: explained.Pod.PodStatus})
		count := meshPods[node]
		if explained.Pod.Mode != mesh.None {
			count++
		}
		meshPods[node] = count
	}
	delete(meshPods, "")
	for _, node := range slices.Sorted(maps.Keys(meshPods)) {
		status.Nodes = append(status.Nodes, cluster.NodeSummary{
			Name: node, Health: cluster.Unknown, Problem: "no agent was asked", MeshPods: meshPods[node],
		})
	}
	if err == nil {
		err = s.addMistakes(&status)
	}
	return status, err
}
