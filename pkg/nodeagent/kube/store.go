package kube

import (
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

// catchUp is how long a resumed watch is given to deliver what it missed.
const catchUp = time.Second

// An object is a *Pod or a *Namespace.
type object interface {
	comparable
	runtime.Object
	metav1.Object
}

// A store holds what one watch has seen, and what direct reads have learnt ahead of it. An object
// never goes back to an older version, so a watch that is behind cannot undo a direct read.
// It is a cache.ReflectorStore.
type store[T object] struct {
	// changed is called after each change, outside the lock. One of the two is nil if the object came or went.
	changed func(before, after T)
	// listed is closed by the first list.
	listed chan struct{}

	mu    sync.RWMutex
	byKey map[string]T
	byUID map[types.UID]T
	// ahead holds, by key, when each object that the watch has yet to reach was read.
	ahead map[string]time.Time
	// version is that of the last list or event.
	version string
	// freshFrom is when the store can be trusted from. It is zero while no watch is connected.
	freshFrom  time.Time
	justListed bool
	// lost says that the connection has been lost since the last list, so that versions may have gone back.
	lost bool
	// askedAt is when the last list was asked for, and listedAt the same for the last one that is in the store.
	askedAt, listedAt time.Time
}

type change[T object] struct{ before, after T }

func newStore[T object](changed func(before, after T)) *store[T] {
	return &store[T]{
		changed: changed,
		listed:  make(chan struct{}),
		byKey:   map[string]T{},
		byUID:   map[types.UID]T{},
		ahead:   map[string]time.Time{},
	}
}

func keyOf(o metav1.Object) string { return o.GetNamespace() + "/" + o.GetName() }

// newer reports whether version a comes after b.
func newer(a, b string) bool {
	order, err := resourceversion.CompareResourceVersion(a, b)
	return err != nil || order > 0
}

// edit runs f under the lock, and then announces the changes that it returns.
func (s *store[T]) edit(f func() []change[T]) {
	s.mu.Lock()
	changes := f()
	s.mu.Unlock()
	for _, c := range changes {
		s.changed(c.before, c.after)
	}
}

// set puts an object under a key, or with nil removes what is there.
func (s *store[T]) set(key string, after T) []change[T] {
	var none T
	before := s.byKey[key]
	delete(s.ahead, key)
	delete(s.byKey, key)
	if before != none {
		delete(s.byUID, before.GetUID())
	}
	if after != none {
		s.byKey[key] = after
	}
	if after != none && after.GetUID() != "" {
		s.byUID[after.GetUID()] = after
	}
	if before == after {
		return nil
	}
	return []change[T]{{before, after}}
}

// isAheadOf reports whether a direct read has given the key an object newer than this version.
func (s *store[T]) isAheadOf(key, version string) bool {
	_, ahead := s.ahead[key]
	return ahead && newer(s.byKey[key].GetResourceVersion(), version)
}

// event applies one event of the watch, which leaves after under the object's key.
func (s *store[T]) event(subject, after T) error {
	s.edit(func() []change[T] {
		s.version = subject.GetResourceVersion()
		if s.isAheadOf(keyOf(subject), s.version) {
			return nil
		}
		return s.set(keyOf(subject), after)
	})
	return nil
}

func (s *store[T]) Add(o any) error    { return s.event(o.(T), o.(T)) }
func (s *store[T]) Update(o any) error { return s.event(o.(T), o.(T)) }
func (s *store[T]) Resync() error      { return nil }

func (s *store[T]) Delete(o any) error {
	var none T
	return s.event(o.(T), none)
}

func (s *store[T]) Replace(items []any, version string) error {
	listed := make(map[string]T, len(items))
	for _, item := range items {
		listed[keyOf(item.(T))] = item.(T)
	}
	s.edit(func() (changes []change[T]) {
		for key := range s.byKey {
			if _, ok := listed[key]; !ok {
				var none T
				listed[key] = none
			}
		}
		for key, item := range listed {
			// A list outranks all that was read before it, even if a restore of etcd has given it a lower version.
			if !s.isAheadOf(key, version) || s.ahead[key].Before(s.askedAt) {
				changes = append(changes, s.set(key, item)...)
			}
		}
		s.version, s.justListed, s.lost, s.listedAt = version, true, false, s.askedAt
		return changes
	})
	if !s.hasListed() {
		close(s.listed)
	}
	return nil
}

// learn takes in an object that was read directly. If the watch has passed its version, the store
// knows better: the object may have been deleted since. After a lost connection, versions prove nothing.
func (s *store[T]) learn(o T) {
	s.edit(func() []change[T] {
		key, version := keyOf(o), o.GetResourceVersion()
		if !s.lost && (!newer(version, s.version) || s.isAheadOf(key, version)) {
			return nil
		}
		changes := s.set(key, o)
		s.ahead[key] = time.Now()
		return changes
	})
}

func (s *store[T]) hasListed() bool {
	select {
	case <-s.listed:
		return true
	default:
		return false
	}
}

func (s *store[T]) listAsked() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.askedAt = time.Now()
}

func (s *store[T]) listedAfter(t time.Time) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.listedAt.After(t)
}

func (s *store[T]) watchOpened() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.freshFrom = time.Now()
	if !s.justListed {
		s.freshFrom = s.freshFrom.Add(catchUp)
	}
}

// watchClosed is also called for a watch that could not be opened.
func (s *store[T]) watchClosed(lost bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.freshFrom, s.justListed, s.lost = time.Time{}, false, lost
}

func (s *store[T]) mustList() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.lost
}

func (s *store[T]) connected() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return !s.freshFrom.IsZero() || s.justListed
}

func (s *store[T]) fresh() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return !s.freshFrom.IsZero() && !time.Now().Before(s.freshFrom)
}

func (s *store[T]) named(namespace, name string) T {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byKey[namespace+"/"+name]
}

func (s *store[T]) withUID(uid string) T {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byUID[types.UID(uid)]
}

func (s *store[T]) all() []T {
	s.mu.RLock()
	defer s.mu.RUnlock()
	all := make([]T, 0, len(s.byKey))
	for _, o := range s.byKey {
		all = append(all, o)
	}
	return all
}
