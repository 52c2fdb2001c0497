package nodeagent

import (
	"hash/crc32"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// fullSyncEvery is how many sweeps pass between syncs of a pod that gives no reason for one.
const fullSyncEvery = 64

// allUIDs lists every pod that exists, or that anything is still held for.
func (r *reconciler) allUIDs() []string { return append(r.pods.uids(), r.uidsOutsideTable()...) }

// dueUIDs lists the pods that one round of the sweep must sync. A settled pod costs it one stat.
func (r *reconciler) dueUIDs(round uint32) []string {
	due := slices.DeleteFunc(r.pods.uids(), func(uid string) bool {
		isFullSync := crc32.ChecksumIEEE([]byte(uid))%fullSyncEvery == round%fullSyncEvery
		return !isFullSync && r.isSettled(uid)
	})
	return append(due, r.uidsOutsideTable()...)
}

// uidsOutsideTable lists the pods that something knows of, and that no sync has dealt with.
func (r *reconciler) uidsOutsideTable() []string {
	known := slices.Concat(r.cache.PodUIDs(), r.sandboxes.Records.Sweep(), r.reporter.runningUIDs())
	return slices.DeleteFunc(known, func(uid string) bool { return r.pods.peek(uid) != nil })
}

// isSettled reports that a sync would find nothing to do, and no failed write to repeat. Any later change to such a
// pod comes with an event.
func (r *reconciler) isSettled(uid string) bool {
	p := r.pods.lockOrWake(uid)
	if p == nil {
		return true
	}
	defer r.pods.unlock(p)
	last, box := p.last.Load(), p.slot.Current()
	// No sync can mend a pod that is bypassed.
	isAsGoodAsItGets := last.status.State.Healthy() || last.status.State == agentapi.Bypassed
	switch {
	case p.obj == nil || p.fromRecord || !isAsGoodAsItGets || last.contested:
		return false
	case p.slot.OwesRecord():
		return false
	case last.status.State == agentapi.Outside && !r.cache.Connected():
		// It may have been labelled into the mesh, and only a sync notes that its labels are stale.
		return false
	case box == nil:
		// A mesh pod with an address may have a sandbox that nobody announced.
		return last.status.Mode == mesh.None || len(p.obj.IPs()) == 0 || p.obj.Finished()
	case last.rulesInPlace && (!box.Kernel.State().Watched || box.Kernel.State().OtherOwner):
		// The kernel reports neither a change to such rules, nor that their owner has let go.
		return false
	}
	return p.slot.Settled()
}

// lastOutcomes returns each pod's last outcome, without waiting for any pod.
func (r *reconciler) lastOutcomes() (outcomes []*outcome) {
	for _, p := range r.pods.peekAll() {
		outcomes = append(outcomes, p.last.Load())
	}
	return outcomes
}

// longestLock returns the pod whose lock has been held for longest, and since when. With none it returns now.
func (r *reconciler) longestLock(now time.Time) (uid string, since time.Time) {
	since = now
	for _, p := range r.pods.peekAll() {
		if lockedAt := p.lockedAt.Load(); lockedAt != nil && lockedAt.Before(since) {
			uid, since = p.uid, *lockedAt
		}
	}
	return uid, since
}
