package nodeagent

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// stalledAfter is several sweeps, so that a busy node does not get its agent killed.
	stalledAfter = 45 * time.Second
	// stuckAfter is longer than all the deadlines of one pod's work together.
	stuckAfter = 3 * time.Minute
)

// health answers the liveness and readiness probes. ztunnel plays no part: its own pod needs the agent to be ready.
type health struct {
	phase     *phaseState
	queue     *queue
	pods      *reconciler
	installer installer
	calls     *pluginCalls
	// probes is nil with ambient mode off.
	probes *probeRule
	// backendErr holds the result of the last trial of the back end.
	backendErr atomic.Pointer[error]
}

// whyDead says why the agent should be restarted. Nothing that waits for ztunnel or the API server can cause it.
func (h *health) whyDead(now time.Time) error {
	if idle := now.Sub(h.queue.lastProgress()); idle > stalledAfter {
		return fmt.Errorf("the agent's work has not moved for %v", idle.Round(time.Second))
	}
	if uid, since := h.pods.longestLock(now); now.Sub(since) > stuckAfter {
		return fmt.Errorf("the work on the pod with the UID %s has been stuck for %v", uid, now.Sub(since).Round(time.Second))
	}
	return nil
}

// WhyUnready says why the node cannot capture pods.
func (h *health) WhyUnready() error {
	err := errors.New("trying the kernel's back end")
	if tried := h.backendErr.Load(); tried != nil {
		err = *tried
	}
	_, installErr := h.installer.State()
	err = errors.Join(err, installErr)
	if slices.Contains(startPhases, h.phase.get()) {
		err = errors.Join(err, errNotListed)
	}
	if h.probes != nil {
		err = errors.Join(err, h.probes.Problem())
	}
	if count := h.UncalledPods(); count > 0 {
		err = errors.Join(err, fmt.Errorf("%d pods have started, and the runtime has never called the plugin", count))
	}
	return err
}

// UncalledPods is part of inspect.Health.
func (h *health) UncalledPods() int { return h.calls.uncalledPods() }
