package sandbox

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

// A Slot holds one pod's sandbox. It is not safe for concurrent use; the agent guards it with the pod's lock.
type Slot struct {
	registry  *Registry
	uid       string
	newKernel func(*netns.NS) Kernel

	// current is nil while the pod has no known sandbox, and endedAt then says when the last one ended.
	current *Sandbox
	endedAt time.Time
	// admitted is when the runtime asked for the newest sandbox.
	admitted time.Time
	// previous is the namespace that the pod had last, and left says when it lost it.
	previous netns.ID
	left     time.Time
	// sought holds the addresses of the search that is going on, and soughtSince when it began.
	sought      []netip.Addr
	soughtSince time.Time
	// unsaved says that the current sandbox's record is out of date. unremoved, if set, is an ended sandbox
	// that still has one.
	unsaved   bool
	unremoved netns.ID
	// change collects the result of the call that is going on.
	change Change
}

// A Change is what a call of a Slot has done that its caller must act on.
type Change struct {
	// Ended says that the sandbox which the slot held has been closed. Another may have replaced it.
	Ended bool
	// TakenFrom is the UID of a pod that has lost its namespace to this one, and that has yet to notice.
	TakenFrom string
	// RetryIn, if set, is when a search may find more.
	RetryIn time.Duration
}

// NewSlot returns an empty slot for the pod with this UID. newKernel makes the Kernel of each sandbox.
func (r *Registry) NewSlot(uid string, newKernel func(*netns.NS) Kernel) *Slot {
	return &Slot{registry: r, uid: uid, newKernel: newKernel}
}

// Current returns the pod's sandbox, or nil. Only the slot may change its fields.
func (s *Slot) Current() *Sandbox { return s.current }

// EndedAt returns when the last sandbox ended. It is zero if there is one, or none was ever seen.
func (s *Slot) EndedAt() time.Time { return s.endedAt }

func (s *Slot) takeChange() Change {
	change := s.change
	s.change = Change{}
	return change
}

// Overtaken reports that, since an ADD was asked for, its DEL or the ADD of a newer sandbox has come.
func (s *Slot) Overtaken(containerID string, asked time.Time) bool {
	return s.admitted.After(asked) || s.registry.deletedSince(containerID, asked)
}

// Admit makes ns the pod's sandbox, as the runtime has named it, and records it with the capture that it is to
// get. It takes ownership of ns.
func (s *Slot) Admit(
	ctx context.Context, named agentapi.Sandbox, ns *netns.NS, c rules.Capture, asked time.Time,
) (Change, error) {
	box, err := s.open(ns)
	if err != nil {
		return Change{}, err
	}
	r := record.Record{
		Sandbox:        named,
		Sidecar:        c.Sidecar,
		Ambient:        c.Ambient != nil,
		AmbientCapture: c.Ambient,
		Writer:         agentapi.Version,
	}
	// A Multus delegate and the NRI gate are given no addresses.
	r.IPs = common(r.IPs, box.Addrs)
	if len(r.IPs) == 0 {
		r.IPs = box.Addrs
	}
	s.attach(ctx, box, r)
	s.admitted = asked
	s.save()
	return s.takeChange(), nil
}

// Adopt takes a sandbox that the runtime names when it is running already. Nothing is known of how it
// started, so it counts as found. Adopt takes ownership of ns.
func (s *Slot) Adopt(ctx context.Context, named agentapi.Sandbox, ns *netns.NS) Change {
	box, err := s.open(ns)
	if err != nil {
		s.registry.Log.Warn("cannot open the sandbox that the runtime names",
			"pod", named.Namespace+"/"+named.Name, "error", err)
		return Change{}
	}
	found := agentapi.Sandbox{Namespace: named.Namespace, Name: named.Name, Path: named.Path, IPs: box.Addrs}
	s.attachFound(ctx, box, record.Record{Sandbox: found})
	return s.takeChange()
}

// SetRuntimeID notes the id by which the runtime knows the current sandbox.
func (s *Slot) SetRuntimeID(id string) { s.current.RuntimeID = id }

// Enroll records that the current sandbox has, or is about to get, the rules of c. A sidecar capture that is
// recorded already stays.
func (s *Slot) Enroll(c rules.Capture) {
	box := s.current
	box.HasRules = true
	if box.IsEnrolledWith(c) {
		return
	}
	box.Sidecar = cmp.Or(box.Sidecar, c.Sidecar)
	box.Ambient, box.AmbientCapture, box.Writer = c.Ambient != nil, c.Ambient, agentapi.Version
	s.save()
}

// Unenroll records that the current sandbox's rules have been removed.
func (s *Slot) Unenroll() {
	box := s.current
	box.HasRules, box.Ambient, box.AmbientCapture, box.Writer = false, false, nil, ""
	s.save()
}

func (s *Slot) save() {
	err := s.registry.Records.Save(s.uid, s.current.Record)
	if err != nil && !s.unsaved {
		s.registry.Log.Warn("cannot record the sandbox, so a restart will have to search for it; trying again",
			"pod", s.current.Namespace+"/"+s.current.Name, "error", err)
	}
	s.unsaved = err != nil
	if s.unsaved {
		// The next agent would believe a record from before the pod joined or left the mesh. With none, it searches.
		s.registry.Records.RemoveUnless(s.uid, func(old *record.Record) bool {
			return old.NS != s.current.NS || old.Ambient == s.current.Ambient
		})
	}
}

func (s *Slot) removeRecordOf(id netns.ID) {
	s.unremoved = netns.ID{}
	// The plugin, working alone, may have recorded the pod's next sandbox.
	if s.registry.Records.TryRemoveUnless(s.uid, func(r *record.Record) bool { return r.NS != id }) != nil {
		s.unremoved = id
	}
}

// OwesRecord reports that a write or a removal of the pod's record has failed. Locate tries it again.
func (s *Slot) OwesRecord() bool { return s.unsaved || s.unremoved != netns.ID{} }

func (s *Slot) retryRecord() {
	if s.unremoved != (netns.ID{}) {
		s.removeRecordOf(s.unremoved)
	}
	// The record of a sandbox that has gone must not replace one that the plugin has written since.
	if s.unsaved && !s.current.anchorGone() {
		s.save()
	}
}

// RecordedAt returns when the pod's record was last written, or the zero time if it has none.
func (s *Slot) RecordedAt() time.Time { return s.registry.Records.SavedAt(s.uid) }

// RecordEnded leaves a record that names no sandbox, as evidence that the pod has had one. The next End removes it.
func (s *Slot) RecordEnded() {
	// The plugin, working alone, may have recorded the pod's next sandbox.
	if s.RecordedAt().IsZero() {
		_ = s.registry.Records.Save(s.uid, record.Record{})
	}
}

// End lets go of all that keeps the sandbox alive. Its rules stay: if anything still runs there, it
// is better cut off than uncaptured. A guessed sandbox may be a bystander's, so it loses them.
func (s *Slot) End(ctx context.Context) Change {
	s.end(ctx)
	return s.takeChange()
}

func (s *Slot) end(ctx context.Context) {
	box := s.current
	if box == nil {
		s.registry.Records.Remove(s.uid)
		s.retryRecord()
		return
	}
	s.unsaved = false
	s.removeRecordOf(box.NS)
	if box.Guessed && s.registry.OwnerOf(box.NS).UID == s.uid {
		if err := box.Kernel.Remove(ctx); err != nil {
			s.registry.Log.Warn("cannot remove the rules from a sandbox that may be another pod's",
				"pod", box.Namespace+"/"+box.Name, "error", err)
		}
	}
	s.registry.give(box.NS, s.uid)
	box.close()
	s.change.Ended = true
	s.current, s.endedAt = nil, time.Now()
	s.previous, s.left = box.NS, s.endedAt
	s.soughtSince = time.Time{}
}

// Close closes the sandbox and leaves its record, for an agent that gives up the node.
func (s *Slot) Close() {
	if s.current != nil {
		s.registry.give(s.current.NS, s.uid)
		s.current.close()
		s.current, s.unsaved = nil, false
	}
}

// open takes ownership of ns, even when it fails.
func (s *Slot) open(ns *netns.NS) (*Sandbox, error) {
	box := &Sandbox{Handle: ns, Kernel: s.newKernel(ns)}
	addrs, err := box.Kernel.Addresses()
	if err != nil {
		box.close()
		return nil, err
	}
	box.Addrs = addrs
	return box, nil
}

// attach takes ownership of box. A pod that had the namespace loses it at its next Locate.
func (s *Slot) attach(ctx context.Context, box *Sandbox, r record.Record) {
	r.NS = box.Handle.ID
	box.Record = r
	box.HasRules, box.RuntimeID = r.Enrolled(), r.ContainerID
	box.anchor = s.registry.Finder.pathTo(r.Path, r.NS)
	switch old := s.current; {
	case old != nil && old.NS == box.NS:
		// ztunnel has the old descriptor already.
		box.close()
		box.Handle, box.Kernel = old.Handle, old.Kernel
		box.HasRules = box.HasRules || old.HasRules
	case old != nil:
		s.end(ctx)
	}
	if s.unremoved == r.NS {
		// The namespace's ID and the pod's record now belong to the new sandbox.
		s.unremoved = netns.ID{}
	}
	owner := Owner{UID: s.uid, ContainerID: r.ContainerID, Network: r.Network, NS: r.NS, Since: time.Now()}
	if loser := s.registry.take(owner); loser != "" {
		box.HasRules = true
		s.change.TakenFrom = loser
	}
	s.current, s.endedAt, s.soughtSince = box, time.Time{}, time.Time{}
}

// attachFound is attach for a sandbox that Istio, or an agent whose records are lost, may have enrolled.
func (s *Slot) attachFound(ctx context.Context, box *Sandbox, r record.Record) {
	s.attach(ctx, box, r)
	enrolled, err := box.Kernel.HasAmbientRouting()
	box.HasRules = box.HasRules || err == nil && enrolled
}
