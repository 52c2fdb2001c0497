package nodeagent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/node/record"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/redirect"
)

// afterDel is how long a released sandbox may take to lose its address. A search would find it again.
const afterDel = 3 * time.Second

// locate brings p.sandbox up to date: it drops a dead one, and takes one from a record or, if
// search is set, from the host's processes.
func (a *agent) locate(ctx context.Context, p *pod, search bool) {
	if s := p.sandbox; s != nil {
		addrs, err := s.kernel.Addresses()
		// The primary plugin's DEL takes the addresses away, whether or not ours was heard.
		if err == nil && len(addrs) == 0 && len(s.IPs) > 0 || a.ownerOf(s.NS).uid != p.uid {
			a.detach(ctx, p)
			p.released = p.released.Add(-afterDel)
		} else if err == nil {
			s.addrs = addrs
		}
	}
	var recorded *record.Record
	if p.sandbox == nil {
		recorded = a.reopen(ctx, p)
	}
	ips := p.obj.IPs()
	if !search || len(ips) == 0 || p.sandbox != nil && !p.sandbox.Guessed && len(common(ips, p.sandbox.addrs)) > 0 {
		return
	}
	if wait := afterDel - time.Since(p.released); wait > 0 {
		a.queue.AddAfter(p.uid, wait)
		return
	}

	// A first search needs a scan that is newer than the pod's addresses. Repeats can share one.
	notBefore := time.Now().Add(-sweepInterval / 2)
	if !slices.Equal(p.sought, ips) || p.soughtAt.Before(p.released) {
		notBefore = time.Now()
	}
	if !a.serving.Load() {
		notBefore = a.began
	}
	p.sought, p.soughtAt = ips, time.Now()
	free := func(id netns.ID) bool {
		o := a.ownerOf(id)
		return o.uid == "" || o.uid == p.uid || o.containerID == "" || a.cache.Pod(o.uid) == nil
	}
	s := a.finder.byProcess(p.obj, notBefore, free)
	if s == nil && p.sandbox == nil {
		s = a.guess(ctx, p)
	}
	if s == nil {
		return
	}
	r := record.Record{Sandbox: agentapi.Sandbox{Namespace: p.obj.Namespace, Name: p.obj.Name, Path: s.Path, IPs: common(ips, s.addrs)}}
	// The kernel gives a dead namespace's number to the next one.
	if recorded != nil && recorded.NS == s.kernel.NS.ID && len(common(recorded.IPs, s.addrs)) > 0 {
		r = *recorded
	}
	r.Guessed = s.Guessed
	a.attach(ctx, p, r, s)
	// Istio, or an agent whose records are lost, may have enrolled it.
	if found, err := s.kernel.HasAmbientRouting(); err == nil && found {
		s.dirty = true
	}
}

// reopen attaches the sandbox that the pod's record names, if it is still there, and returns the record.
func (a *agent) reopen(ctx context.Context, p *pod) *record.Record {
	r, err := a.records.Load(p.uid)
	if err != nil {
		a.log.Warn("ignoring a sandbox record", "pod", nameOf(p.obj), "error", err)
		a.records.Remove(p.uid)
	}
	if r == nil {
		return nil
	}
	ns := a.finder.byPath(r.Path, func(id netns.ID) bool { return id == r.NS && a.ownerOf(id).uid == "" })
	if ns == nil {
		return r
	}
	if s, err := openSandbox(ns); err == nil && (len(r.IPs) == 0 || len(common(r.IPs, s.addrs)) > 0) {
		a.attach(ctx, p, *r, s)
	} else {
		s.close()
	}
	return r
}

// guess takes a sandbox with no process for the pod's, on its address alone. That address may be
// stale, so this is only for a sidecar pod that is known to lack its rules, which grant nothing.
func (a *agent) guess(ctx context.Context, p *pod) *sandbox {
	plan, _ := a.decide(p)
	if plan.Capture.Sidecar == nil || !a.serving.Load() || p.obj.DeletionTimestamp != nil || !failedValidation(a.set.Repair, p.obj) {
		return nil
	}
	s := a.finder.byMount(a.uncontested(p), func(id netns.ID) bool { return a.ownerOf(id).uid == "" })
	if s == nil {
		return nil
	}
	s.kernel.Backend, s.Guessed = a.backend, true
	if drift, err := s.kernel.Check(ctx, plan.Capture); err != nil || drift != redirect.Missing {
		s.close()
		return nil
	}
	return s
}

// uncontested returns the addresses in the pod's status that no other pod reports.
func (a *agent) uncontested(p *pod) []netip.Addr {
	ips := p.obj.IPs()
	for _, other := range a.cache.Pods() {
		if other.UID != p.obj.UID && !other.Finished() {
			ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return slices.Contains(other.IPs(), ip) })
		}
	}
	return ips
}
