package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// A leak is a packet that passed the proxy by, in a sandbox that was or had been in the mesh.
type leak struct {
	pod           *Pod
	inbound       bool
	sent, arrived time.Time
}

func (l leak) String() string {
	return fmt.Sprintf("one of %s (%s, inbound %v) at %s", l.pod, l.pod.UID, l.inbound, l.sent.Format(time.RFC3339Nano))
}

// A sandboxTraffic is what the sender knows of one sandbox.
type sandboxTraffic struct {
	pod   *Pod
	proxy Owner
	// wasInMesh is set if the sandbox started in the mesh, or once a packet of it has been captured.
	wasInMesh bool
	// direct says whether the last packet out, and the last one in, passed the proxy by. They were sent at sampled.
	direct  [2]bool
	sampled time.Time
}

// A sender sends packets out of and into each of its sandboxes, until the test ends.
type sender struct {
	running sync.WaitGroup
	// mu is held during a sandbox's packets, so that no sandbox ends under them.
	mu        sync.Mutex
	sandboxes []*sandboxTraffic
	leaks     []leak
}

func startSender(t *testing.T) *sender {
	s := &sender{}
	s.running.Go(func() { s.run(t.Context()) })
	return s
}

func (s *sender) run(ctx context.Context) {
	for turn := 0; ctx.Err() == nil; turn++ {
		s.send(turn)
		time.Sleep(5 * time.Millisecond)
	}
}

func (s *sender) send(turn int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.sandboxes) == 0 {
		return
	}
	sandbox := s.sandboxes[turn%len(s.sandboxes)]
	probe := sandbox.pod.Probe(4, sandbox.proxy)
	defer probe.Close()
	sandbox.sampled = time.Now()
	for i, flow := range []string{"app tcp service:80", "remote tcp pod:80"} {
		sent := time.Now()
		landed := probe.Where(flow)
		sandbox.direct[i] = strings.HasPrefix(landed, "direct")
		sandbox.wasInMesh = sandbox.wasInMesh || strings.HasPrefix(landed, "1500")
		if sandbox.direct[i] && sandbox.wasInMesh {
			s.leaks = append(s.leaks, leak{pod: sandbox.pod, inbound: i == 1, sent: sent, arrived: time.Now()})
		}
	}
}

func (s *sender) add(sandbox sandboxTraffic) {
	// Clean-ups run in reverse order, so the sender ends before this sandbox does.
	sandbox.pod.Node.T.Cleanup(s.running.Wait)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes = append(s.sandboxes, &sandbox)
}

func (s *sender) remove(pod *Pod) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes = slices.DeleteFunc(s.sandboxes, func(b *sandboxTraffic) bool { return b.pod == pod })
}

// latest returns what the sender knows of a pod's sandbox now.
func (s *sender) latest(pod *Pod) sandboxTraffic {
	s.mu.Lock()
	defer s.mu.Unlock()
	return *s.sandboxes[slices.IndexFunc(s.sandboxes, func(b *sandboxTraffic) bool { return b.pod == pod })]
}

func (s *sender) leaksOn(node string) []leak {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.leaks), func(l leak) bool { return l.pod.Node.Name != node })
}
