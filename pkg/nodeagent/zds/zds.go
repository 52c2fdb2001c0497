// Package zds is the server that ztunnel connects to for its pods.
//
// The server holds the workloads that ztunnel should have, and each connection works towards that.
// A connection has one request in flight, and is closed if the answer never comes, so an answer
// cannot be taken for another request's.
package zds

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/netns"
)

// The reasons why a workload is not served, besides a refusal.
var (
	ErrNoZtunnel = errors.New("no ztunnel is connected; check the ztunnel pod on this node")
	ErrPending   = errors.New("ztunnel has not answered yet")
)

// retryAfter is ztunnel's own pause between attempts at a pod that it refused.
const retryAfter = 5 * time.Second

// Workload is a pod for ztunnel to serve.
type Workload struct {
	UID, Name, Namespace, ServiceAccount string
	// NS is nil while the sandbox is unknown; a proxy that is running is then kept. The caller owns
	// NS, and must replace or remove the workload when it closes NS.
	NS *netns.NS
}

// Server keeps connected ztunnels in step with its workloads.
type Server struct {
	log      *slog.Logger
	answered func(uid string)

	mu        sync.Mutex
	want      map[string]Workload
	conns     []*conn // oldest first
	lastHello time.Time
	// progress is closed and replaced whenever a connection gets an answer, comes or goes.
	progress chan struct{}
}

// New returns a server that calls answered, which must not block, when ztunnel takes or refuses a
// pod, and for every pod when the ztunnel that serves them comes or goes.
func New(log *slog.Logger, answered func(uid string)) *Server {
	return &Server{log: log, answered: answered, want: map[string]Workload{}, progress: make(chan struct{})}
}

// Set adds or replaces a workload. Setting it again retries a refusal.
func (s *Server) Set(w Workload) {
	s.mu.Lock()
	defer s.mu.Unlock()
	same := s.want[w.UID] == w
	s.want[w.UID] = w
	for _, c := range s.conns {
		if !same || c.has[w.UID].due() {
			c.mark(w.UID)
		}
	}
}

// Remove takes a workload from every ztunnel.
func (s *Server) Remove(uid string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, ok := s.want[uid]; ok {
		delete(s.want, uid)
		for _, c := range s.conns {
			c.mark(uid)
		}
	}
}

// Connections counts the ztunnels that have said hello.
func (s *Server) Connections() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.conns)
}

// Ready reports whether a ztunnel has its snapshot.
func (s *Server) Ready() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.active() != nil
}

// Served returns nil if the newest ztunnel has taken the workload as it was last set.
func (s *Server) Served(uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.served(uid)
}

func (s *Server) served(uid string) error {
	c := s.active()
	if c == nil {
		return ErrNoZtunnel
	}
	if has := c.has[uid]; has.ns != nil && has.ns == s.want[uid].NS {
		return has.refusal
	}
	return ErrPending
}

// Wait is Served, after waiting for an answer until ctx is done.
func (s *Server) Wait(ctx context.Context, uid string) (err error) {
	s.until(ctx, func() bool {
		err = s.served(uid)
		return !errors.Is(err, ErrNoZtunnel) && !errors.Is(err, ErrPending)
	})
	return err
}

// Drain waits until every ztunnel has heard every change, or ctx is done.
func (s *Server) Drain(ctx context.Context) {
	s.until(ctx, func() bool {
		return !slices.ContainsFunc(s.conns, func(c *conn) bool { return c.busy || len(c.queue) > 0 })
	})
}

// AwaitSnapshots waits for a snapshot that is being sent, until it is a second old.
func (s *Server) AwaitSnapshots(ctx context.Context) {
	s.mu.Lock()
	deadline := s.lastHello.Add(time.Second)
	s.mu.Unlock()
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	s.until(ctx, func() bool { return !slices.ContainsFunc(s.conns, func(c *conn) bool { return !c.synced }) })
}

func (s *Server) until(ctx context.Context, holds func() bool) {
	for {
		s.mu.Lock()
		done, progress := holds(), s.progress
		s.mu.Unlock()
		if done {
			return
		}
		select {
		case <-progress:
		case <-ctx.Done():
			return
		}
	}
}

// active returns the connection that gets new pods: the newest that has its snapshot. During a
// rollout the older ztunnel is draining, and hears only of pods that go.
func (s *Server) active() *conn {
	for _, c := range slices.Backward(s.conns) {
		if c.synced {
			return c
		}
	}
	return nil
}

// update changes the server's state, tells the waiters, and lets a connection that has just become
// the active one catch up.
func (s *Server) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.active()
	change()
	if after := s.active(); after != before {
		for uid := range s.want {
			if after != nil {
				after.mark(uid)
			}
			s.answered(uid)
		}
	}
	close(s.progress)
	s.progress = make(chan struct{})
}
