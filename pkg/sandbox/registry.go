package sandbox

import (
	"log/slog"
	"maps"
	"sync"
	"time"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/sandbox/record"
)

// deletedFor is far longer than an ADD can be under way in the agent.
const deletedFor = time.Minute

// An Owner says whose a namespace is, for those who do not hold that pod's lock.
type Owner struct {
	UID string
	// ContainerID and Network are empty unless the runtime announced the sandbox.
	ContainerID, Network string
	NS                   netns.ID
	Since                time.Time
}

// A Registry holds the owners of the node's sandboxes. It is safe for concurrent use once its
// exported fields are set.
type Registry struct {
	Log     *slog.Logger
	Records record.Store
	Finder  *Finder

	mu     sync.Mutex
	owners map[netns.ID]Owner
	// deleted holds when each recent DEL came, by container id.
	deleted map[string]time.Time
}

// OwnerOf returns the zero Owner for a namespace that is nobody's.
func (r *Registry) OwnerOf(id netns.ID) Owner {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.owners[id]
}

// Owners returns those that match.
func (r *Registry) Owners(matches func(Owner) bool) (owners []Owner) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, owner := range r.owners {
		if matches(owner) {
			owners = append(owners, owner)
		}
	}
	return owners
}

// NoteDel remembers a DEL, so that an ADD which it has overtaken changes nothing.
func (r *Registry) NoteDel(containerID string, asked time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.deleted == nil {
		r.deleted = map[string]time.Time{}
	}
	maps.DeleteFunc(r.deleted, func(_ string, at time.Time) bool { return asked.Sub(at) > deletedFor })
	r.deleted[containerID] = asked
}

func (r *Registry) deletedSince(containerID string, asked time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.deleted[containerID].After(asked)
}

// take returns the UID of the pod that had the namespace, if that was another.
func (r *Registry) take(owner Owner) (loser string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.owners == nil {
		r.owners = map[netns.ID]Owner{}
	}
	if before := r.owners[owner.NS].UID; before != owner.UID {
		loser = before
	}
	r.owners[owner.NS] = owner
	return loser
}

func (r *Registry) give(id netns.ID, uid string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.owners[id].UID == uid {
		delete(r.owners, id)
	}
}

// mayTake reports whether a search may give the namespace to a pod. It overrules the runtime only about a pod
// that no longer exists.
func (r *Registry) mayTake(id netns.ID, uid string, podExists func(uid string) bool) bool {
	owner := r.OwnerOf(id)
	return owner.UID == uid || owner.ContainerID == "" || !podExists(owner.UID)
}
