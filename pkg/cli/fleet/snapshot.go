package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

const usualIstioNamespace = "istio-system"

// fieldIs returns a field selector, which selects everything if the value is empty.
func fieldIs(field, value string) string {
	if value == "" {
		return ""
	}
	return fields.OneTermEqualSelector(field, value).String()
}

func (s *session) readInstall() error {
	daemonSet, err := s.findDaemonSet()
	if err != nil {
		return err
	}
	if daemonSet == nil {
		s.snapshot.Install = cluster.NewInstall(cmp.Or(s.istioNamespace, usualIstioNamespace), nil, nil)
		return nil
	}
	configMaps := query{group: coreGroup, resource: "configmaps", namespace: daemonSet.Namespace}
	configMap, err := get[struct{ Data map[string]string }](s.ctx, s.api, configMaps, cluster.ConfigMap)
	var config map[string]string
	switch {
	case err == nil:
		config = configMap.Data
	case !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
		return err
	}
	s.snapshot.Install = cluster.NewInstall(daemonSet.Namespace, daemonSet, config)
	for _, source := range s.snapshot.Install.Unread {
		s.cmd.PrintErrf("%s: warning: could not read %s, so the agents' settings are in part a guess\n",
			program, cli.EscapeLine(source))
	}
	return nil
}

// findDaemonSet returns nil if there is none. It does not choose among several, since whoever may make
// a DaemonSet in any namespace could then answer for the agents.
func (s *session) findDaemonSet() (*cluster.DaemonSet, error) {
	named := query{
		group: appsGroup, resource: "daemonsets", namespace: s.istioNamespace,
		fields: fieldIs("metadata.name", agentapi.DaemonSetName),
	}
	found, err := list[cluster.DaemonSet](s.ctx, s.api, named, nil)
	switch {
	case err != nil || len(found) == 0:
		return nil, err
	case len(found) == 1:
		return found[0], nil
	}
	var namespaces []string
	for _, daemonSet := range found {
		namespaces = append(namespaces, daemonSet.Namespace)
	}
	return nil, fmt.Errorf("the namespaces %s each have a DaemonSet %s; choose one with --istio-namespace",
		strings.Join(namespaces, ", "), agentapi.DaemonSetName)
}

func (s *session) readAgents() error {
	agents, err := s.listPods(query{
		namespace: s.snapshot.Install.Namespace,
		labels:    cluster.AgentLabel + "=" + agentapi.DaemonSetName,
		fields:    fieldIs("spec.nodeName", s.node),
	})
	s.snapshot.Agents = cluster.AgentsByNode(agents)
	return err
}

func (s *session) readNamespaces() error {
	all := query{group: coreGroup, resource: "namespaces", accept: onlyMetadata}
	namespaces, err := list[cluster.Object](s.ctx, s.api, all, nil)
	s.snapshot.Namespaces = map[string]cluster.Object{}
	for _, namespace := range namespaces {
		s.snapshot.Namespaces[namespace.Name] = *namespace
	}
	return err
}

func (s *session) readNodes() error {
	chosen := query{group: coreGroup, resource: "nodes", fields: fieldIs("metadata.name", s.node), accept: onlyMetadata}
	nodes, err := list[cluster.Node](s.ctx, s.api, chosen, nil)
	switch {
	case err != nil:
		return err
	case len(nodes) == 0 && s.node != "":
		return fmt.Errorf("%w node %q", errMissing, s.node)
	case len(nodes) == 0:
		return errors.New("the cluster has no nodes")
	}
	s.snapshot.NodeCreated, s.snapshot.Agentless = map[string]time.Time{}, map[string]bool{}
	for _, node := range nodes {
		if !node.CanRunAgent() {
			s.snapshot.Agentless[node.Metadata.Name] = true
		}
		s.snapshot.Nodes = append(s.snapshot.Nodes, node.Metadata.Name)
		s.snapshot.NodeCreated[node.Metadata.Name] = node.Metadata.CreationTimestamp
	}
	return nil
}

// listPods leaves out those that have finished.
func (s *session) listPods(q query) (pods []*cluster.Pod, err error) {
	q.group, q.resource = coreGroup, "pods"
	replicas := cluster.Replicas{}
	err = each(s.ctx, s.api, q, func(sent *cluster.APIPod) {
		if pod := sent.Pod(); !pod.Finished() {
			replicas.Share(pod)
			pods = append(pods, pod)
		}
	})
	return pods, err
}

// podsOn returns the pods in the scope that match -l and are on a node, or anywhere if that is empty.
func (s *session) podsOn(node string) ([]*cluster.Pod, error) {
	return s.listPods(query{namespace: string(s.scope), labels: s.selector, fields: fieldIs("spec.nodeName", node)})
}

// readPods reads the pods that the flags choose, once.
func (s *session) readPods() (err error) {
	if s.hasPods {
		return nil
	}
	// Go would let garbage double the room that a large cluster's pods take. Decoding them keeps only one core busy,
	// so to collect more often from here on takes little time.
	debug.SetGCPercent(25)
	if len(s.arguments) > 0 {
		s.snapshot.Pods, err = s.namedPods()
	} else {
		s.snapshot.Pods, err = s.podsOn(s.node)
	}
	s.hasPods = err == nil
	return err
}
