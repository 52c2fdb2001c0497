package nodeagent

import (
	"context"
	"hash/crc32"
	"sync/atomic"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/sandbox"
)

const (
	// sweepInterval leaves time to heal within 10 s where the kernel tells us nothing.
	sweepInterval = 8 * time.Second
	// fullEvery is how many sweeps pass between looks at a pod that gives no reason for one.
	fullEvery = 16
	// lookTimeout bounds all that is done for one pod in one look.
	lookTimeout = time.Minute
)

// A look is one turn of a pod's that no request asked for.
type look struct {
	began time.Time
	// alarm is nil unless the kernel asked for it.
	alarm *alarm
}

// A dispatcher decides when each pod is looked at.
type dispatcher struct {
	pods       *podTable
	reconciler *reconciler
	sandboxes  *sandbox.Registry
	// urgent is for the kernel's news, which must not queue behind a sweep. routine is for the rest.
	urgent, routine *scheduler
	// socket is the plugin's, once the agent listens.
	socket atomic.Pointer[netns.Listener]
	// wasDisplaced says that some pod's turn has been skipped.
	wasDisplaced atomic.Bool
}

// displaced reports that a second agent has taken the node over. Two would undo each other's work.
func (d *dispatcher) displaced() bool {
	socket := d.socket.Load()
	if socket == nil || !socket.Displaced() {
		return false
	}
	d.wasDisplaced.Store(true)
	return true
}

// kernelChanged is called, without the pod's lock, when somebody else changes the pod's namespace.
func (d *dispatcher) kernelChanged(p *pod) {
	news := &alarm{rang: time.Now(), quietUntil: d.reconciler.reporter.history.Watching()}
	p.alarm.CompareAndSwap(nil, news)
	d.urgent.wakeIn(p.uid, time.Until(time.Unix(0, p.pausedUntil.Load())))
}

// look is a pod's turn.
func (d *dispatcher) look(ctx context.Context, uid string) {
	if d.displaced() {
		return
	}
	p := d.pods.lockOrWake(uid)
	if p == nil {
		return
	}
	defer d.pods.unlock(p)
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()

	p.look = look{began: time.Now(), alarm: p.alarm.Swap(nil)}
	d.reconciler.reconcile(ctx, p, decide.Background)
	if p.look.alarm != nil {
		now := time.Now()
		pause := p.capture.pace.Looked(now, now.Sub(p.look.began))
		p.pausedUntil.Store(now.Add(pause).UnixNano())
	}
	p.look = look{}
}

// wakeAll wakes every pod that exists, or that anything is still held for.
func (d *dispatcher) wakeAll() {
	for _, p := range d.pods.all() {
		d.routine.wake(p.uid)
	}
	d.wakeStrays()
}

// wakeStrays wakes the pods that have a record or a history, and no place in the table.
func (d *dispatcher) wakeStrays() {
	d.sandboxes.Records.RemoveLeftovers()
	for _, uids := range [][]string{d.sandboxes.Records.UIDs(), d.reconciler.reporter.history.Present()} {
		for _, uid := range uids {
			if d.pods.peek(uid) == nil {
				d.routine.wake(uid)
			}
		}
	}
}

// sweep is the safety net under the kernel's news and the API server's. A settled pod costs it one stat.
func (d *dispatcher) sweep(round uint32) {
	d.urgent.wake(canary)
	d.routine.wake(canary)
	if d.displaced() {
		return
	}
	if d.wasDisplaced.Swap(false) {
		d.wakeAll()
		return
	}
	d.wakeStrays()
	for _, p := range d.pods.all() {
		isDue := crc32.ChecksumIEEE([]byte(p.uid))%fullEvery == round%fullEvery
		if isDue || !d.isSettled(p.uid) {
			d.routine.wake(p.uid)
		}
	}
}

func (d *dispatcher) isSettled(uid string) bool {
	p := d.pods.lockOrWake(uid)
	if p == nil {
		return true
	}
	defer d.pods.unlock(p)
	last, box := p.published.Load(), p.slot.Current
	switch {
	case p.obj == nil || p.unlisted || !last.status.State.Healthy() || last.contested:
		return false
	case box == nil:
		// A mesh pod with an address may have a sandbox that nobody announced.
		return last.status.Mode == mesh.None || len(p.obj.IPs()) == 0 || p.obj.Finished()
	case last.status.State == agentapi.Captured && !box.Kernel.State().Watched:
		return false
	}
	return p.slot.Settled()
}
