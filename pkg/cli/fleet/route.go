package fleet

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
)

// parseTarget also takes a Service as kubectl names it. As in resolvePair, a namespace of that name comes first.
func (s *session) parseTarget(text string) (explain.Target, error) {
	parts := strings.Split(text, "/")
	if _, isNamespace := s.snapshot.Namespaces[parts[0]]; len(parts) == 2 && !isNamespace {
		parts = slices.Insert(parts, 0, s.usual)
	}
	if len(parts) == 3 && slices.Contains([]string{"svc", "service", "services"}, strings.ToLower(parts[1])) {
		return explain.ParseTarget(parts[2], parts[0])
	}
	return explain.ParseTarget(text, s.usual)
}

// route finds where a target leads. It fills in the query's Service and Slices, if there is one.
func (s *session) route(q explain.ServiceQuery) (explain.Route, error) {
	target := q.Target
	if target.Pod != "" {
		return s.routeToPods(target, q.Client)
	}
	if s.tenant && target.Addr.IsValid() {
		const note = "you may not look for what has this address, so only the client is traced"
		return explain.Route{To: netip.AddrPortFrom(target.Addr, target.Port), Notes: []string{note}}, nil
	}
	service, err := s.findService(target)
	if err != nil {
		return explain.Route{}, err
	}
	if service == nil {
		return s.addressRoute(netip.AddrPortFrom(target.Addr, target.Port))
	}
	q.Service = service
	q.Slices, err = list[cluster.EndpointSlice](s.ctx, s.api, query{
		group: discoveryGroup, resource: "endpointslices", namespace: service.Namespace,
		labels: discoveryv1.LabelServiceName + "=" + service.Name,
	}, nil)
	if err != nil {
		return explain.Route{}, err
	}
	return q.Route()
}

// findService returns nil if the target is an address that no Service has.
func (s *session) findService(target explain.Target) (*cluster.Service, error) {
	services := query{group: coreGroup, resource: "services", namespace: target.Namespace}
	if target.Service != "" {
		service, err := get[cluster.Service](s.ctx, s.api, services, target.Service)
		if apierrors.IsNotFound(err) {
			return nil, fmt.Errorf("the namespace %s has no Service %s; for a name outside the cluster, give its address",
				target.Namespace, target.Service)
		}
		return service, err
	}
	owners, err := list(s.ctx, s.api, services, func(service *cluster.Service) bool {
		return slices.Contains(explain.ClusterIPs(service), target.Addr)
	})
	if len(owners) == 0 {
		return nil, err
	}
	return owners[0], nil
}

func (s *session) addressRoute(to netip.AddrPort) (explain.Route, error) {
	// A field selector would see only each pod's first address.
	owners, err := list(s.ctx, s.api, query{group: coreGroup, resource: "pods"}, func(pod *cluster.Pod) bool {
		return slices.Contains(pod.IPs, to.Addr()) && !pod.Finished()
	})
	return explain.AddressRoute(to, owners), err
}

// podsOf returns the pod of each of the route's backends. It takes out those whose pod has gone.
func (s *session) podsOf(route *explain.Route) ([]*cluster.Pod, error) {
	byNamespace := map[string][]*cluster.Pod{}
	var pods []*cluster.Pod
	var present []explain.Backend
	for _, backend := range route.Backends {
		candidates, listed := byNamespace[backend.Namespace]
		if !listed {
			var err error
			candidates, err = s.listPods(query{namespace: backend.Namespace})
			if err != nil {
				return nil, err
			}
			byNamespace[backend.Namespace] = candidates
		}
		at := slices.IndexFunc(candidates, func(pod *cluster.Pod) bool { return pod.Name == backend.Name })
		if at < 0 {
			route.Notes = append(route.Notes, "the endpoint "+backend.Namespace+"/"+backend.Name+" is a pod that has gone")
			continue
		}
		pods = append(pods, candidates[at])
		present = append(present, backend)
	}
	route.SetBackends(present)
	return pods, nil
}
