package nodeagent

import (
	"context"
	"errors"
	"sync"
	"time"

	"istio-cni/pkg/netns"
)

// A phase is where the agent is in its life. lifecycle.run has the transitions.
type phase string

const (
	// phaseStarting lasts until the agent knows every pod's sandbox, or gives up waiting for the API server.
	phaseStarting phase = "starting"
	// phaseStandby does nothing until the API server has listed the pods, because an earlier agent has the node.
	phaseStandby phase = "standby"
	// phaseWaiting heals the recorded sandboxes until the API server has listed the node's pods.
	phaseWaiting phase = "waiting"
	phaseServing phase = "serving"
	// phaseDisplaced does nothing, because a second agent has the node. Two would undo each other's work.
	phaseDisplaced phase = "displaced"
	// phaseLeaving follows the signal to stop.
	phaseLeaving phase = "leaving"
)

// startPhases are those in which the agent does not know all the pods yet.
var startPhases = []phase{phaseStarting, phaseStandby, phaseWaiting}

// startGrace is how long after the start of a phase, or of listening, a request of the runtime's waits for the
// agent to serve.
const startGrace = 3 * time.Second

var errNotListed = errors.New("waiting for the API server's list of pods and namespaces")

// A phaseState holds the phase for all parts to read. Only the lifecycle changes it.
type phaseState struct {
	// displaced tells the lifecycle that another agent has taken the plugin's socket.
	displaced chan struct{}

	mu      sync.Mutex
	current phase
	since   time.Time
	// changed is closed when the phase ends.
	changed chan struct{}
	// socket is the plugin's socket, while this agent listens on it. Whoever has that socket has the node.
	socket *netns.Listener
}

func newPhaseState() *phaseState {
	return &phaseState{
		displaced: make(chan struct{}, 1),
		current:   phaseStarting,
		since:     time.Now(),
		changed:   make(chan struct{}),
	}
}

func (s *phaseState) get() phase {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

func (s *phaseState) set(next phase) {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.changed)
	s.current, s.since, s.changed = next, time.Now(), make(chan struct{})
}

func (s *phaseState) setSocket(socket *netns.Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.socket, s.since = socket, time.Now()
}

func (s *phaseState) getSocket() *netns.Listener {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.socket
}

// hasNode reports whether this agent may change the node just now. It checks the socket itself, since the kernel
// reports a second agent's first write sooner than the lifecycle could notice that agent.
func (s *phaseState) hasNode() bool {
	s.mu.Lock()
	current, socket := s.current, s.socket
	s.mu.Unlock()
	if current != phaseWaiting && current != phaseServing {
		return false
	}
	if socket == nil || !socket.Displaced() {
		return true
	}
	signal(s.displaced)
	return false
}

// awaitServing reports whether the agent admits pods. It does so while it leaves, until the plugin's socket closes.
func (s *phaseState) awaitServing(ctx context.Context) bool {
	s.mu.Lock()
	current, deadline, changed := s.current, s.since.Add(startGrace), s.changed
	s.mu.Unlock()
	if current == phaseServing || current == phaseLeaving {
		return true
	}
	select {
	case <-changed:
		return s.get() == phaseServing
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}
	return false
}

// signal sends on a channel with room for one, unless a signal is waiting there already.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
