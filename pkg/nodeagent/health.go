package nodeagent

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
)

const (
	// stalledAfter is several sweeps, so that a busy node does not get its agent killed.
	stalledAfter = 45 * time.Second
	// stuckAfter is longer than all the deadlines of one pod's work together.
	stuckAfter = 3 * time.Minute
	// uncalledLimit is how many pods may start before the plugin's silence means that it is not in the chain.
	uncalledLimit = 3
)

// health answers the kubelet's two questions.
type health struct {
	pods       *podTable
	schedulers []*scheduler
	starts     *startCounter
	// conditions each return why the node cannot capture pods. ztunnel plays no part: its own pod needs us ready.
	conditions []func() error
	// kernel holds the result of the last trial of the back end.
	kernel atomic.Pointer[error]
}

// progress returns when the agent's own work was last seen to move.
func (h *health) progress() time.Time {
	var times []time.Time
	for _, s := range h.schedulers {
		times = append(times, s.progress())
	}
	return slices.MinFunc(times, time.Time.Compare)
}

// dead says why the agent should be restarted. Nothing that waits for ztunnel or the API server can cause it.
func (h *health) dead(now time.Time) error {
	if idle := now.Sub(h.progress()); idle > stalledAfter {
		return fmt.Errorf("the agent's work has not moved for %v", idle.Round(time.Second))
	}
	for _, p := range h.pods.all() {
		lockedAt := p.lockedAt.Load()
		if held := now.Sub(time.Unix(0, lockedAt)); lockedAt != 0 && held > stuckAfter {
			return fmt.Errorf("the work on the pod with the UID %s has been stuck for %v", p.uid, held.Round(time.Second))
		}
	}
	return nil
}

func (h *health) kernelProblem() error {
	if result := h.kernel.Load(); result != nil {
		return *result
	}
	return errors.New("trying the kernel's back end")
}

// unready says why the node cannot capture pods.
func (h *health) unready() error {
	err := h.kernelProblem()
	for _, condition := range h.conditions {
		err = errors.Join(err, condition())
	}
	if count := h.starts.uncalled(); count > 0 {
		err = errors.Join(err, fmt.Errorf("%d pods have started, and the runtime has never called the plugin", count))
	}
	return err
}

// A startCounter counts the pods that start while the runtime has never called the plugin. That
// shows a runtime that reads another directory, or another file, than the one that we have joined.
type startCounter struct {
	settings mesh.Settings
	// inChain reports whether the runtime should be calling the plugin for every pod by now.
	inChain func() bool

	called  atomic.Bool
	started atomic.Int32
}

func (c *startCounter) pluginCalled() { c.called.Store(true) }

// observe needs the pod's lock.
func (c *startCounter) observe(p *pod, trigger decide.Trigger) {
	obj := p.obj
	if c.called.Load() || obj.Spec.HostNetwork || slices.Contains(c.settings.ExcludeNamespaces, obj.Namespace) {
		return
	}
	// A pod that was there before we joined may have had its sandbox long before it shows an address.
	isNew := trigger != decide.Start && p.published.Load().status.State == ""
	switch hasStarted := len(obj.IPs()) > 0; {
	case isNew && !hasStarted:
		p.awaitsStart = c.inChain()
	case p.awaitsStart && hasStarted:
		p.awaitsStart = false
		c.started.Add(1)
	}
}

// uncalled returns zero unless there are too many such pods.
func (c *startCounter) uncalled() int {
	if count := c.started.Load(); count >= uncalledLimit && !c.called.Load() {
		return int(count)
	}
	return 0
}
