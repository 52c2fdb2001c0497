// Package sandbox finds each pod's network namespace, from the runtime or by scanning /proc.
//
// What the runtime says counts first, and a record keeps that for the next agent. Without it, a search takes
// the namespace that has both the pod's address and a process of the pod. A namespace belongs to one pod.
package sandbox

import (
	"context"
	"net/netip"
	"reflect"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

// Kernel is one namespace's rules, routes and addresses. redirect.Pod describes each method.
type Kernel interface {
	Apply(context.Context, rules.Capture) (rules.Drift, error)
	Check(context.Context, rules.Capture) (rules.Drift, error)
	Captures(context.Context, rules.Capture) (bool, error)
	HandBack(context.Context, rules.Flavours, rules.Capture) error
	Recall(rules.Capture)
	Remove(context.Context) error
	Addresses() ([]netip.Addr, error)
	HasUplink() (bool, error)
	HasAmbientRouting() (bool, error)
	Dump(context.Context) (string, error)
	State() redirect.State
	Close()
}

// A Sandbox is a pod's network namespace, held open.
type Sandbox struct {
	record.Record
	Handle *netns.NS
	Kernel Kernel
	// RuntimeID is the runtime's id of it, which for a sandbox that was found may be learnt later.
	RuntimeID string
	// Addrs are the namespace's addresses as last read.
	Addrs []netip.Addr
	// HasRules says that it may hold capture rules, which must go if the pod is outside the mesh.
	HasRules bool

	// anchor is a path of ours that leads to the namespace for as long as the pod uses it: the
	// runtime's mount, or a process of the pod. It is empty if we can see neither.
	anchor string
}

// FromRuntime tells a sandbox that the runtime announced from one that was found running.
func (s *Sandbox) FromRuntime() bool { return s.ContainerID != "" }

// IsEnrolledWith reports that this release has recorded the sandbox with c. A sidecar's capture never changes.
func (s *Sandbox) IsEnrolledWith(c rules.Capture) bool {
	return (s.Sidecar != nil || reflect.DeepEqual(s.Capture(), c)) && s.Writer == agentapi.Version
}

// anchorGone reports that the mount or the process by which we knew the sandbox has gone. It costs one stat.
func (s *Sandbox) anchorGone() bool { return s.anchor != "" && !leadsTo(s.anchor, s.NS) }

// AssignedAddrs returns the addresses that the kubelet or the runtime gave the pod. A pod can give
// itself any other, and in the probe rule would then take over the node's connections to it.
func (s *Sandbox) AssignedAddrs(reported []netip.Addr) []netip.Addr {
	if present := common(reported, s.Addrs); len(present) > 0 {
		return present
	}
	return s.IPs
}

// lostAddresses is true while the primary plugin's DEL is under way, and also of a pod that is renewing its lease.
func (s *Sandbox) lostAddresses() bool { return len(s.Addrs) == 0 && len(s.IPs) > 0 }

// isTornDown reports that the primary plugin's DEL has run: the sandbox has lost both the addresses that it was
// given and its interface. The namespace and its processes can outlast that.
func (s *Sandbox) isTornDown(assigned []netip.Addr) bool {
	if len(assigned) == 0 || overlap(assigned, s.Addrs) {
		return false
	}
	hasUplink, err := s.Kernel.HasUplink()
	return err == nil && !hasUplink
}

func (s *Sandbox) close() {
	s.Kernel.Close()
	s.Handle.Close()
}

func leadsTo(path string, want netns.ID) bool {
	id, err := netns.IDOf(path)
	return err == nil && id == want
}

func common(a, b []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(a), func(addr netip.Addr) bool { return !slices.Contains(b, addr) })
}

func overlap(a, b []netip.Addr) bool {
	return slices.ContainsFunc(a, func(addr netip.Addr) bool { return slices.Contains(b, addr) })
}
