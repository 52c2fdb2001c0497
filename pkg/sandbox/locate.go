package sandbox

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

const (
	// afterEnd is how long a deleted sandbox may take to lose its address. A search would find it again.
	afterEnd = 3 * time.Second
	// afterReplacement is how long the kubelet may go on reporting the address of a replaced sandbox.
	afterReplacement = 30 * time.Second
)

// Effort says how far Locate goes.
type Effort uint8

// The efforts.
const (
	// RecordOnly is for a pod outside the mesh, and for one that the API server has yet to tell of.
	RecordOnly Effort = iota
	// Search asks for a scan of the node's processes if need be. Finder.Scans names the pod when that is done.
	Search
	// SearchLastScan is for the agent's start, when one scan serves every pod.
	SearchLastScan
)

// A Subject is what the API server says of the pod to be located.
type Subject struct {
	Namespace, Name string
	IPs             []netip.Addr
	// Terminating says that the pod is being deleted, so that it gets no further sandbox.
	Terminating bool
	// CgroupNames returns the names by which a cgroup's path can name the pod.
	CgroupNames func() []string
	// PodExists reports whether the API server still has another pod.
	PodExists func(uid string) bool
	// GuessIPs, if any, allow a sandbox with no process to be taken on its address alone, provided
	// that it lacks GuessFor's rules. That address may be stale, so the rules must grant nothing.
	GuessIPs []netip.Addr
	GuessFor rules.Capture
}

// Locate brings the slot up to date. It never waits for a scan.
func (s *Slot) Locate(ctx context.Context, pod Subject, effort Effort) Change {
	s.retryRecord()
	s.locate(ctx, pod, effort)
	return s.takeChange()
}

func (s *Slot) locate(ctx context.Context, pod Subject, effort Effort) {
	s.refresh(ctx, effort)
	if !s.inDoubt(pod) {
		s.soughtSince = time.Time{}
		return
	}
	recorded := s.reopen(ctx, pod)
	if !s.inDoubt(pod) {
		return
	}
	if effort == RecordOnly || s.registry.Finder.NoProc {
		// Letting go of a sandbox that has no rules of ours costs no more than a later search.
		if s.seemsDead() && (!s.current.HasRules || s.registry.Finder.NoProc && s.current.anchorGone()) {
			s.end(ctx)
		}
		return
	}
	if s.current == nil && len(pod.IPs) == 0 {
		return
	}
	if processes := s.processes(pod, effort); processes != nil {
		s.search(ctx, pod, processes, recorded)
	}
}

// Settled reports that Locate would find nothing new, unless the kernel or the API server says so.
func (s *Slot) Settled() bool {
	box := s.current
	return box != nil && box.anchor != "" && s.soughtSince.IsZero() && !box.anchorGone()
}

// Doubtful reports that the pod may have left its sandbox, and that no search has said yet.
func (s *Slot) Doubtful() bool {
	return s.current.anchorGone() || s.registry.Finder.NoProc && s.current.lostAddresses()
}

func (s *Slot) refresh(ctx context.Context, effort Effort) {
	box := s.current
	switch {
	case box == nil:
	case s.registry.OwnerOf(box.NS).UID != s.uid:
		s.end(ctx)
	case effort == RecordOnly && !box.HasRules && box.anchor != "":
		// Nothing depends on its addresses.
	default:
		if addrs, err := box.Kernel.Addresses(); err == nil {
			box.Addrs = addrs
		}
		if box.isTornDown(box.IPs) {
			s.end(ctx)
		}
	}
}

func (s *Slot) inDoubt(pod Subject) bool {
	box := s.current
	if box == nil || box.Guessed || s.seemsDead() {
		return true
	}
	return len(pod.IPs) > 0 && !overlap(pod.IPs, box.Addrs)
}

func (s *Slot) seemsDead() bool {
	return s.current != nil && (s.current.anchorGone() || s.current.lostAddresses())
}

// reopen attaches the sandbox that the pod's record names, if that is a new one and still there. It
// returns the record.
func (s *Slot) reopen(ctx context.Context, pod Subject) *record.Record {
	r, err := s.registry.Records.Load(s.uid)
	if err != nil {
		s.registry.Log.Warn("ignoring a sandbox record", "pod", pod.Namespace+"/"+pod.Name, "error", err)
	}
	if errors.Is(err, record.ErrUnusable) {
		s.registry.Records.Remove(s.uid)
	}
	if r == nil || s.registry.OwnerOf(r.NS).UID != "" || r.NS == s.unremoved {
		return r
	}
	box := s.openAt(s.registry.Finder.pathTo(r.Path, r.NS), r.NS)
	if box == nil {
		return r
	}
	if box.isTornDown(r.IPs) {
		box.close()
		s.noteMissedEnd()
		return r
	}
	// The kernel reuses the numbers of namespaces and of processes, so only a mount's name proves much.
	isRenewing := len(box.Addrs) == 0 && !isProcessPath(r.Path)
	if len(r.IPs) > 0 && !overlap(r.IPs, box.Addrs) && !isRenewing {
		box.close()
		return r
	}
	s.attach(ctx, box, *r)
	return r
}

// openAt returns nil unless path leads to that very namespace.
func (s *Slot) openAt(path string, id netns.ID) *Sandbox {
	ns := s.registry.Finder.open(path, id)
	if ns == nil {
		return nil
	}
	box, _ := s.open(ns)
	return box
}

// processes returns a scan that is newer than the doubt, or nil if the pod must wait for one.
func (s *Slot) processes(pod Subject, effort Effort) *scan {
	if s.soughtSince.IsZero() || !slices.Equal(s.sought, pod.IPs) {
		s.sought, s.soughtSince = pod.IPs, time.Now()
	}
	if effort == SearchLastScan {
		return s.registry.Finder.lastScan()
	}
	return s.registry.Finder.scanSince(s.soughtSince, s.uid)
}

func (s *Slot) search(ctx context.Context, pod Subject, processes *scan, recorded *record.Record) {
	finder, names := s.registry.Finder, pod.CgroupNames()
	found, ok := finder.byProcess(processes, pod.IPs, names, func(id netns.ID) bool { return s.mayTake(id, pod) })
	if !ok && s.current != nil {
		// A pod that has lost its address has not lost its sandbox.
		found, ok = finder.inNamespace(processes, s.current.NS, names)
	}
	switch {
	case ok && s.current != nil && found.ns == s.current.NS:
		s.confirm(processes, found)
	case ok:
		s.take(ctx, pod, processes, found, recorded)
	case s.seemsDead():
		s.end(ctx)
	case s.current == nil && len(pod.GuessIPs) > 0:
		s.guess(ctx, pod, processes)
	case s.current == nil && pod.Terminating && s.endedAt.IsZero() && !s.mayHaveNetwork(pod, processes):
		s.noteMissedEnd()
	}
}

// noteMissedEnd is for a sandbox that ended while no agent held it. Its pod has none, rather than an unknown one.
func (s *Slot) noteMissedEnd() {
	if s.current == nil && s.endedAt.IsZero() {
		s.endedAt, s.change.Ended = time.Now(), true
	}
}

// mayHaveNetwork reports half of the evidence that a search needs: a namespace that is nobody's has the pod's
// address, or has a process of the pod and is not torn down.
func (s *Slot) mayHaveNetwork(pod Subject, processes *scan) bool {
	finder, names := s.registry.Finder, pod.CgroupNames()
	for id := range processes.pids {
		if s.registry.OwnerOf(id).UID != "" {
			continue
		}
		if overlap(pod.IPs, finder.addresses(processes, id)) {
			return true
		}
		found, ok := finder.inNamespace(processes, id, names)
		if !ok {
			continue
		}
		box := s.openAt(finder.procFile(found.pid, "ns/net"), id)
		if box == nil {
			return true
		}
		isTornDown := box.isTornDown(pod.IPs)
		box.close()
		if !isTornDown {
			return true
		}
	}
	return false
}

// mayTake keeps a search from going back to the sandbox that the pod has just left.
func (s *Slot) mayTake(id netns.ID, pod Subject) bool {
	if id != s.previous || s.current != nil && s.current.NS == id {
		return s.registry.mayTake(id, s.uid, pod.PodExists)
	}
	wait := afterReplacement
	if s.current == nil {
		wait = afterEnd
	}
	if left := wait - time.Since(s.left); left > 0 {
		s.change.RetryIn = left
		return false
	}
	return s.registry.mayTake(id, s.uid, pod.PodExists)
}

// pathOf returns the host's path to a process's namespace, and ours. Its mount may have gone since the scan.
func (s *Slot) pathOf(processes *scan, found process) (hostPath, ours string) {
	for _, hostPath := range []string{processes.hostPath(found), found.hostPath()} {
		if ours := s.registry.Finder.pathTo(hostPath, found.ns); ours != "" {
			return hostPath, ours
		}
	}
	return "", ""
}

// confirm notes that a process of the pod is in the current sandbox.
func (s *Slot) confirm(processes *scan, found process) {
	box := s.current
	if !box.Guessed && box.anchor != "" && !box.anchorGone() {
		return
	}
	if hostPath, ours := s.pathOf(processes, found); ours != "" {
		box.Path, box.anchor, box.Guessed = hostPath, ours, false
		// If the sandbox is in doubt again, that needs a newer scan than this one.
		s.soughtSince = time.Time{}
		s.save()
	}
}

func (s *Slot) take(ctx context.Context, pod Subject, processes *scan, found process, recorded *record.Record) {
	hostPath, ours := s.pathOf(processes, found)
	box := s.openAt(ours, found.ns)
	if box == nil {
		return
	}
	if !overlap(pod.IPs, box.Addrs) {
		// It has lost the address since the scan.
		box.close()
		return
	}
	r := pod.record(hostPath, box)
	// The kernel gives a dead namespace's number to the next one, so the number alone is not enough.
	if recorded != nil && recorded.NS == found.ns && overlap(recorded.IPs, box.Addrs) {
		r = *recorded
		r.Path, r.Guessed = hostPath, false
	}
	s.attachFound(ctx, box, r)
}

func (s *Slot) guess(ctx context.Context, pod Subject, processes *scan) {
	finder := s.registry.Finder
	for id, hostPath := range processes.mounts {
		if s.registry.OwnerOf(id).UID != "" || finder.hasPodProcess(processes, id) {
			continue
		}
		box := s.openAt(finder.pathTo(hostPath, id), id)
		if box == nil {
			continue
		}
		if !overlap(pod.GuessIPs, box.Addrs) || !lacksRules(ctx, box, pod.GuessFor) {
			box.close()
			continue
		}
		r := pod.record(hostPath, box)
		r.Guessed = true
		s.attach(ctx, box, r)
		return
	}
}

func lacksRules(ctx context.Context, box *Sandbox, c rules.Capture) bool {
	drift, err := box.Kernel.Check(ctx, c)
	return err == nil && drift == rules.Missing
}

func (pod Subject) record(hostPath string, box *Sandbox) record.Record {
	ips := common(pod.IPs, box.Addrs)
	return record.Record{Sandbox: agentapi.Sandbox{Namespace: pod.Namespace, Name: pod.Name, Path: hostPath, IPs: ips}}
}
