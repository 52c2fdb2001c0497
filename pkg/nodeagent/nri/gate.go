// Package nri is an NRI plugin that holds back a mesh pod's containers until the pod is captured,
// even if the CNI plugin never ran.
//
// The runtime holds a node-wide lock during each call, and lets the container through if the call
// times out. So the calls only start work, and wait briefly.
package nri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"

	"istio-cni/pkg/agentapi"
)

// replyMargin is left for the answer to reach the runtime.
const replyMargin = 20 * time.Millisecond

var errUnfinished = errors.New("the agent has not finished capturing it")

// A Sandbox is a pod's sandbox as the runtime describes it. Path is empty if the runtime lists no network
// namespace, as containerd does for the host's network, and from 2.3 on for a sandbox that is older than that.
type Sandbox struct {
	agentapi.Sandbox
	// Static says that the kubelet runs the pod from a file or a URL. The control plane may be such pods.
	Static bool
	// Labels and Annotations are the pod's, as they were when the sandbox was made.
	Labels, Annotations map[string]string
}

// Agent is what the gate needs of the node agent.
type Agent interface {
	// Capture returns nil once the sandbox is captured, or known to be outside the mesh.
	Capture(context.Context, Sandbox) error
	// Adopt tells the agent of a sandbox that was running before the gate connected.
	Adopt(context.Context, Sandbox)
	// IsKnownSafe reports, without waiting, that the agent last found this very sandbox captured, or that
	// its pod was outside the mesh when last heard of.
	IsKnownSafe(Sandbox) bool
}

// A session answers the calls of one connection to the runtime.
type session struct {
	ctx   context.Context
	agent Agent
	// timeout returns the runtime's limit for one call.
	timeout func() time.Duration
	running sync.WaitGroup

	mu sync.Mutex
	// attempts are those in flight, by sandbox id.
	attempts map[string]*attempt
}

type attempt struct {
	done chan struct{}
	err  error
}

// Synchronize is NRI's call with the sandboxes that exist already.
func (s *session) Synchronize(
	_ context.Context, pods []*api.PodSandbox, _ []*api.Container,
) ([]*api.ContainerUpdate, error) {
	s.running.Go(func() {
		for _, pod := range pods {
			s.agent.Adopt(s.ctx, describe(pod))
		}
	})
	return nil, nil
}

// RunPodSandbox never fails, because some versions of containerd then leak the sandbox.
func (s *session) RunPodSandbox(_ context.Context, pod *api.PodSandbox) error {
	s.start(describe(pod))
	return nil
}

// CreateContainer refuses the container unless its pod is captured, outside the mesh or static.
func (s *session) CreateContainer(
	_ context.Context, pod *api.PodSandbox, _ *api.Container,
) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	sandbox := describe(pod)
	if err := s.await(sandbox); err != nil && !sandbox.Static {
		return nil, nil, fmt.Errorf("istio-cni holds back the pod %s/%s: %w", pod.GetNamespace(), pod.GetName(), err)
	}
	return nil, nil, nil
}

func (s *session) await(sandbox Sandbox) error {
	try := s.start(sandbox)
	select {
	case <-try.done:
		return try.err
	case <-time.After(cmp.Or(s.timeout(), stub.DefaultRequestTimeout)/2 - replyMargin):
	}
	// A pod that never restarts would fail for good, only because the agent is slow.
	if s.agent.IsKnownSafe(sandbox) {
		return nil
	}
	return errUnfinished
}

// start joins the sandbox's attempt, or begins one.
func (s *session) start(sandbox Sandbox) *attempt {
	s.mu.Lock()
	defer s.mu.Unlock()
	if try := s.attempts[sandbox.ContainerID]; try != nil {
		return try
	}
	try := &attempt{done: make(chan struct{})}
	s.attempts[sandbox.ContainerID] = try
	s.running.Go(func() {
		try.err = s.agent.Capture(s.ctx, sandbox)
		s.mu.Lock()
		delete(s.attempts, sandbox.ContainerID)
		s.mu.Unlock()
		close(try.done)
	})
	return try
}

func describe(pod *api.PodSandbox) Sandbox {
	// The kubelet overwrites this annotation on every pod, so no user can forge it.
	source := pod.GetAnnotations()["kubernetes.io/config.source"]
	sandbox := Sandbox{Static: source == "file" || source == "http", Sandbox: agentapi.Sandbox{
		Namespace:   pod.GetNamespace(),
		Name:        pod.GetName(),
		UID:         pod.GetUid(),
		ContainerID: pod.GetId(),
	}}
	sandbox.Labels, sandbox.Annotations = pod.GetLabels(), pod.GetAnnotations()
	for _, namespace := range pod.GetLinux().GetNamespaces() {
		if namespace.GetType() == "network" {
			sandbox.Path = namespace.GetPath()
		}
	}
	return sandbox
}
