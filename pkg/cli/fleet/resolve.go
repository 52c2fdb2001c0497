package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
)

var (
	// errNotFound begins the message for a pod or a workload that does not exist.
	errNotFound = errors.New("the cluster has no")
	// errNoPods ends the message for a selector or a workload that has no pod now, but may get one.
	errNoPods = errors.New("has no pod that runs or is yet to start")

	podsResource = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
)

// resolve returns the pods that an argument names, without those that have finished. It is POD, NAMESPACE/POD,
// TYPE/NAME or NAMESPACE/TYPE/NAME.
func (s *session) resolve(argument string) ([]*cluster.Pod, error) {
	parts := strings.Split(argument, "/")
	switch {
	case len(parts) > 3 || slices.Contains(parts, ""):
	case len(parts) == 1:
		return s.podsOfObject(podsResource, s.usual, parts[0])
	case len(parts) == 2:
		return s.resolvePair(parts[0], parts[1])
	default:
		if resource, isType := s.resourceFor(parts[1]); isType {
			return s.podsOfObject(resource, parts[0], parts[2])
		}
	}
	return nil, errNoName(argument)
}

func errNoName(argument string) error {
	return fmt.Errorf("%q is not NAMESPACE/POD, or TYPE/NAME of a pod or a workload", argument)
}

// resolvePair tries both meanings of an argument such as job/x, since a namespace can have the name of a type.
// The namespace comes first, unless -n already names one.
func (s *session) resolvePair(first, name string) ([]*cluster.Pod, error) {
	absent := func(err error) bool { return errors.Is(err, errNotFound) || apierrors.IsForbidden(err) }
	pods, err := s.podsOfObject(podsResource, first, name)
	if !absent(err) && *s.kubectl.Namespace == "" {
		return pods, err
	}
	resource, isType := s.resourceFor(first)
	if !isType {
		if _, isNamespace := s.snapshot.Namespaces[first]; !resource.Empty() && !isNamespace && errors.Is(err, errNotFound) {
			err = errNoName(first + "/" + name)
		}
		return pods, err
	}
	ofType, typeErr := s.podsOfObject(resource, s.usual, name)
	if absent(typeErr) && !absent(err) {
		return pods, err
	}
	return ofType, typeErr
}

// resourceFor reads a type as kubectl does, such as deploy or deployment.apps. It knows only pods and workloads.
func (s *session) resourceFor(text string) (schema.GroupVersionResource, bool) {
	mapper, err := s.kubectl.ToRESTMapper()
	if err != nil {
		return schema.GroupVersionResource{}, false
	}
	versioned, unversioned := schema.ParseResourceArg(strings.ToLower(text))
	resource, err := mapper.ResourceFor(unversioned.WithVersion(""))
	if err != nil && versioned != nil {
		resource, err = mapper.ResourceFor(*versioned)
	}
	return resource, err == nil && (resource == podsResource || resource.Group == "apps" || resource.Group == "batch")
}

func queryFor(resource schema.GroupVersionResource, namespace string) query {
	q := query{group: coreGroup, resource: resource.Resource, namespace: namespace}
	if resource.Group != "" {
		q.group = "/apis/" + resource.GroupVersion().String()
	}
	return q
}

func (s *session) podsOfObject(resource schema.GroupVersionResource, namespace, name string) ([]*cluster.Pod, error) {
	read, kind := s.podsOfWorkload, strings.TrimSuffix(resource.Resource, "s")
	if resource == podsResource {
		read = s.podByName
	}
	pods, err := read(resource, namespace, name)
	switch {
	case apierrors.IsNotFound(err):
		return nil, fmt.Errorf("%w %s %s/%s", errNotFound, kind, namespace, name)
	case err == nil && len(pods) == 0:
		return nil, fmt.Errorf("the %s %s/%s %w", kind, namespace, name, errNoPods)
	}
	return pods, err
}

// errFinished ends the message for a pod that will never run again.
var errFinished = errors.New("has finished, and has no network any more")

func (s *session) podByName(resource schema.GroupVersionResource, namespace, name string) ([]*cluster.Pod, error) {
	pod, err := get[cluster.Pod](s.ctx, s.api, queryFor(resource, namespace), name)
	switch {
	case err != nil:
		return nil, err
	case pod.Finished():
		return nil, fmt.Errorf("the pod %s %w", pod.Key(), errFinished)
	}
	return []*cluster.Pod{pod}, nil
}

// A selecting object is a workload, of which only the selector and the owner matter.
type selecting struct {
	Metadata metav1.ObjectMeta
	Spec     struct{ Selector *metav1.LabelSelector }
}

// podsOfWorkload goes by the workload's selector, as kubectl does. A CronJob has those of its Jobs.
func (s *session) podsOfWorkload(resource schema.GroupVersionResource, namespace, name string) ([]*cluster.Pod, error) {
	q := queryFor(resource, namespace)
	named, err := get[selecting](s.ctx, s.api, q, name)
	if err != nil {
		return nil, err
	}
	workloads := []*selecting{named}
	if resource.Resource == "cronjobs" {
		q.resource = "jobs"
		owned := func(job *selecting) bool { return metav1.IsControlledBy(&job.Metadata, &named.Metadata) }
		if workloads, err = list(s.ctx, s.api, q, owned); err != nil {
			return nil, err
		}
	}
	var pods []*cluster.Pod
	for _, workload := range workloads {
		selector, err := metav1.LabelSelectorAsSelector(workload.Spec.Selector)
		if err != nil || selector.String() == "" {
			return nil, cmp.Or(err, fmt.Errorf("%s/%s selects no pods", resource.Resource, name))
		}
		selected, err := s.listPods(query{namespace: namespace, labels: selector.String()})
		if err != nil {
			return nil, err
		}
		pods = append(pods, selected...)
	}
	return pods, nil
}

// routeToPods leads to the pod that a target names, or to each of a workload's pods that has an address.
func (s *session) routeToPods(target explain.Target, client []netip.Addr) (explain.Route, error) {
	pods, err := s.resolve(target.Namespace + "/" + target.Pod)
	if err != nil {
		return explain.Route{}, err
	}
	var all explain.Route
	for _, pod := range pods {
		var route explain.Route
		if route, err = explain.PodRoute(pod, target.Port, client); err != nil {
			all.Notes = append(all.Notes, err.Error())
		}
		all.To, all.Backends = cmp.Or(all.To, route.To), append(all.Backends, route.Backends...)
	}
	if len(all.Backends) == 0 {
		return explain.Route{}, err
	}
	return all, nil
}
