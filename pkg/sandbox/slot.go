package sandbox

import (
	"context"
	"net/netip"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/sandbox/record"
)

// A Slot holds one pod's sandbox. The pod's lock guards it.
type Slot struct {
	// Current is nil while the pod has no sandbox that we know of.
	Current *Sandbox
	// Ended is when the last one went. It is zero if there is one, or none was ever seen.
	Ended time.Time

	registry *Registry
	uid      string
	hooks    Hooks
	// admitted is when the runtime asked for the newest sandbox.
	admitted time.Time
	// previous is the namespace that the pod had last, and left says when it lost it.
	previous netns.ID
	left     time.Time
	// sought holds the addresses of the search that is going on, and soughtSince when it began.
	sought      []netip.Addr
	soughtSince time.Time
}

// Hooks tie a slot to the rest of its pod.
type Hooks struct {
	// Changed is called, from any goroutine, when somebody else changes the namespace. It must not block.
	Changed func()
	// Ending is called before a sandbox is closed, so that whoever borrowed it can let go.
	Ending func(context.Context)
}

// NewSlot returns an empty slot for the pod with this UID.
func (r *Registry) NewSlot(uid string, hooks Hooks) *Slot {
	return &Slot{registry: r, uid: uid, hooks: hooks}
}

// Overtaken reports that, since an ADD was asked for, its DEL or the ADD of a newer sandbox has come.
func (s *Slot) Overtaken(containerID string, asked time.Time) bool {
	return s.admitted.After(asked) || s.registry.deletedSince(containerID, asked)
}

// Admit makes ns the pod's sandbox on the runtime's word, and records it. It takes ownership of ns.
func (s *Slot) Admit(ctx context.Context, r record.Record, ns *netns.NS, asked time.Time) error {
	box, err := s.open(ns)
	if err != nil {
		return err
	}
	// A Multus delegate and the NRI gate are given no addresses.
	r.IPs = common(r.IPs, box.Addrs)
	if len(r.IPs) == 0 {
		r.IPs = box.Addrs
	}
	s.attach(ctx, box, r)
	s.admitted = asked
	s.Save()
	return nil
}

// Adopt takes a sandbox that the runtime names when it is running already. Nothing is known of how it
// started, so it counts as found. Adopt takes ownership of ns.
func (s *Slot) Adopt(ctx context.Context, named agentapi.Sandbox, ns *netns.NS) error {
	box, err := s.open(ns)
	if err != nil {
		return err
	}
	found := agentapi.Sandbox{Namespace: named.Namespace, Name: named.Name, Path: named.Path, IPs: box.Addrs}
	s.attachFound(ctx, box, record.Record{Sandbox: found})
	return nil
}

// Save writes the current sandbox's record.
func (s *Slot) Save() {
	if err := s.registry.Records.Save(s.uid, s.Current.Record); err != nil {
		s.registry.Log.Warn("cannot record the sandbox, so a restart will have to search for it",
			"pod", s.Current.Namespace+"/"+s.Current.Name, "error", err)
	}
}

// RecordedAt returns when the pod's record was last written, or the zero time if it has none.
func (s *Slot) RecordedAt() time.Time { return s.registry.Records.SavedAt(s.uid) }

// End lets go of all that keeps the sandbox alive. Its rules stay: if anything still runs there, it
// is better cut off than uncaptured. A guessed sandbox may be a bystander's, so it loses them.
func (s *Slot) End(ctx context.Context) {
	s.hooks.Ending(ctx)
	box, records := s.Current, s.registry.Records
	if box == nil {
		records.Remove(s.uid)
		return
	}
	// The plugin, working alone, may have recorded the pod's next sandbox.
	records.RemoveUnless(s.uid, func(r *record.Record) bool { return r.NS != box.NS })
	if box.Guessed && s.registry.OwnerOf(box.NS).UID == s.uid {
		if err := box.Kernel.Remove(ctx); err != nil {
			s.registry.Log.Warn("cannot remove the rules from a sandbox that may be another pod's",
				"pod", box.Namespace+"/"+box.Name, "error", err)
		}
	}
	s.registry.give(box.NS, s.uid)
	box.close()
	s.Current, s.Ended = nil, time.Now()
	s.previous, s.left = box.NS, s.Ended
	s.soughtSince = time.Time{}
}

// Close closes the sandbox and leaves its record, for an agent that is stopping.
func (s *Slot) Close() {
	if s.Current != nil {
		s.Current.close()
		s.Current = nil
	}
}

// open takes ownership of ns, even when it fails.
func (s *Slot) open(ns *netns.NS) (*Sandbox, error) {
	box := &Sandbox{Handle: ns, Kernel: s.registry.NewKernel(ns, s.hooks.Changed)}
	addrs, err := box.Kernel.Addresses()
	if err != nil {
		box.close()
		return nil, err
	}
	box.Addrs = addrs
	return box, nil
}

// attach takes ownership of box. A pod that had the namespace loses it at its next look.
func (s *Slot) attach(ctx context.Context, box *Sandbox, r record.Record) {
	r.NS = box.Handle.ID
	box.Record = r
	box.HasRules, box.RuntimeID = r.Enrolled(), r.ContainerID
	box.anchor = s.registry.Finder.pathTo(r.Path, r.NS)
	switch old := s.Current; {
	case old != nil && old.NS == box.NS:
		// ztunnel has the old descriptor already.
		box.close()
		box.Handle, box.Kernel = old.Handle, old.Kernel
		box.HasRules = box.HasRules || old.HasRules
	case old != nil:
		s.End(ctx)
	}
	owner := Owner{UID: s.uid, ContainerID: r.ContainerID, Network: r.Network, NS: r.NS, Since: time.Now()}
	if loser := s.registry.take(owner); loser != "" {
		box.HasRules = true
		s.registry.Wake(loser, 0)
	}
	s.Current, s.Ended, s.soughtSince = box, time.Time{}, time.Time{}
}

// attachFound is attach for a sandbox that Istio, or an agent whose records are lost, may have enrolled.
func (s *Slot) attachFound(ctx context.Context, box *Sandbox, r record.Record) {
	s.attach(ctx, box, r)
	enrolled, err := box.Kernel.HasAmbientRouting()
	box.HasRules = box.HasRules || err == nil && enrolled
}
