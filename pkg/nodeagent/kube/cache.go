package kube

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
)

// Change is what happened to a pod, as Istio's metric names it.
type Change string

// The changes. A pod is also updated when its namespace's labels change.
const (
	Added   Change = "add"
	Updated Change = "update"
	Deleted Change = "delete"
)

// deadWatchLimit is longer than the 45 s that client-go takes to notice that a silent connection is dead.
const deadWatchLimit = time.Minute

// ErrNoPod says that the API server has no such pod on this node.
var ErrNoPod = errors.New("no such pod on this node")

// Cache holds this node's pods, and the labels of all namespaces.
type Cache struct {
	client     *Client
	changed    func(uid string, change Change)
	pods       *feed[*Pod]
	namespaces *feed[*Namespace]
	listed     chan struct{}
}

// NewCache returns a cache that keeps the namespace labels with these keys. It calls changed, which
// must not block, for each pod that changes.
func (c *Client) NewCache(log *slog.Logger, labelKeys []string, changed func(uid string, change Change)) *Cache {
	k := &Cache{client: c, changed: changed, listed: make(chan struct{})}
	k.pods = &feed[*Pod]{
		client:        c.rest,
		log:           log,
		resource:      "pods",
		fieldSelector: fields.OneTermEqualSelector("spec.nodeName", c.node).String(),
		store:         newStore(k.podChanged),
		decode: func(data []byte) (*Pod, error) {
			var pod Pod
			var allowed privileges
			err := errors.Join(json.Unmarshal(data, &pod), json.Unmarshal(data, &allowed))
			pod.NetAdmin, pod.GraceSeconds = allowed.hasNetAdmin(), allowed.Spec.TerminationGracePeriodSeconds
			pod.trim()
			return &pod, err
		},
	}
	k.namespaces = &feed[*Namespace]{
		client:   c.rest,
		log:      log,
		resource: "namespaces",
		store:    newStore(k.namespaceChanged),
		decode: func(data []byte) (*Namespace, error) {
			var namespace Namespace
			err := json.Unmarshal(data, &namespace)
			namespace.trim(labelKeys)
			return &namespace, err
		},
	}
	return k
}

func (k *Cache) podChanged(before, after *Pod) {
	if before != nil && after != nil && before.UID == after.UID {
		k.changed(string(after.UID), Updated)
		return
	}
	// After a gap in the watch, a pod can have been replaced under the same name.
	if before != nil {
		k.changed(string(before.UID), Deleted)
	}
	if after != nil {
		k.changed(string(after.UID), Added)
	}
}

func (k *Cache) namespaceChanged(before, after *Namespace) {
	// The agent syncs every pod after the first list.
	if after == nil || !k.namespaces.store.hasListed() || before != nil && maps.Equal(before.Labels, after.Labels) {
		return
	}
	for _, pod := range k.Pods() {
		if pod.Namespace == after.Name {
			k.changed(string(pod.UID), Updated)
		}
	}
}

// Run keeps the cache current until ctx is done.
func (k *Cache) Run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() { k.pods.run(ctx) })
	running.Go(func() { k.namespaces.run(ctx) })
	defer running.Wait()
	for _, listed := range []chan struct{}{k.pods.store.listed, k.namespaces.store.listed} {
		select {
		case <-listed:
		case <-ctx.Done():
			return
		}
	}
	close(k.listed)
}

// Listed returns a channel that is closed once the pods and the namespaces have been listed.
func (k *Cache) Listed() <-chan struct{} { return k.listed }

// HasListed reports whether that has happened.
func (k *Cache) HasListed() bool { return k.pods.store.hasListed() && k.namespaces.store.hasListed() }

// Connected reports that both watches are open.
func (k *Cache) Connected() bool { return k.pods.store.connected() && k.namespaces.store.connected() }

// WatchesPods reports that the watch of pods is open.
func (k *Cache) WatchesPods() bool { return k.pods.store.connected() }

// Fresh reports that both watches are open, and have had time to catch up. A cache that is not
// fresh must not be the reason why a pod starts outside the mesh.
func (k *Cache) Fresh() bool { return k.pods.store.fresh() && k.namespaces.store.fresh() }

// Covers reports that the cache would have heard of a pod that existed at that time. Only then does
// a pod's absence from the cache mean that it has been deleted.
func (k *Cache) Covers(t time.Time) bool {
	return k.pods.store.listedAfter(t) || k.pods.store.fresh() && time.Since(t) > deadWatchLimit
}

// Busy reports that the API server has just answered 429. See Client.Busy.
func (k *Cache) Busy() bool { return k.client.Busy() }

// Refresh reads a pod and its namespace from the API server into the cache.
func (k *Cache) Refresh(ctx context.Context, namespace, name string) error {
	var reading sync.WaitGroup
	var podJSON, namespaceJSON json.RawMessage
	var namespaceErr error
	reading.Go(func() {
		namespaceErr = get(ctx, k.client.rest.Get().Resource("namespaces").Name(namespace), &namespaceJSON)
	})
	podErr := get(ctx, k.client.rest.Get().Namespace(namespace).Resource("pods").Name(name), &podJSON)
	reading.Wait()
	if apierrors.IsNotFound(podErr) {
		return ErrNoPod
	}
	// The namespace goes in first, so that nobody sees the new pod beside the old labels.
	if namespaceErr != nil {
		return namespaceErr
	}
	k.namespaces.store.learn(k.namespaces.object(namespaceJSON))
	if podErr != nil {
		return podErr
	}
	pod := k.pods.object(podJSON)
	if pod.Spec.NodeName != k.client.node {
		return ErrNoPod
	}
	k.pods.store.learn(pod)
	return nil
}

// Pod returns the pod with this UID, or nil.
func (k *Cache) Pod(uid string) *Pod { return k.pods.store.withUID(uid) }

// PodNamed returns the pod with this name, or nil.
func (k *Cache) PodNamed(namespace, name string) *Pod { return k.pods.store.named(namespace, name) }

// Pods returns all of the node's pods.
func (k *Cache) Pods() []*Pod { return k.pods.store.all() }

// Namespace returns the namespace with this name, or nil.
func (k *Cache) Namespace(name string) *Namespace { return k.namespaces.store.named("", name) }

// PodUIDs returns the UIDs of all of the node's pods.
func (k *Cache) PodUIDs() (uids []string) {
	for _, pod := range k.Pods() {
		uids = append(uids, string(pod.UID))
	}
	return uids
}

// UnsharedIPs returns the addresses in a pod's status that no other pod reports.
func (k *Cache) UnsharedIPs(obj *Pod) []netip.Addr {
	ips := obj.IPs()
	for _, other := range k.Pods() {
		if other.UID == obj.UID || other.Finished() {
			continue
		}
		taken := other.IPs()
		ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return slices.Contains(taken, ip) })
	}
	return ips
}
