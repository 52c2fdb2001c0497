package netfilter

import (
	"encoding/json"
	"reflect"
	"sync"

	"istio-cni/pkg/rules"
)

// A Target is the rules that a namespace should have. At most one of Capture and Set is given, and a
// Target with neither wants no rules.
type Target struct {
	// Capture is a pod's. Its rules can be large, so they are built only to be compared or written.
	Capture rules.Capture
	// Set is for rules that are the same in every format, as the node's are.
	Set   *rules.Set
	Stack rules.Stack
	// KeepIPv6 says that IPv6 rules are not needed now, but that they are no fault either.
	KeepIPv6 bool
}

func (t Target) wantsRules() bool { return t.Set != nil || t.Capture != (rules.Capture{}) }

// Equal reports whether two targets want the same rules. It is cheap when they share their pointers.
func (t Target) Equal(other Target) bool { return t == other || reflect.DeepEqual(t, other) }

// Rules returns the wanted rules in the current format. They may be shared, and must not be changed.
func (t Target) Rules() *rules.Set { return t.build(t.Stack, rules.Current) }

func (t Target) build(stack rules.Stack, format rules.Format) *rules.Set {
	switch {
	case t.Set != nil:
		return t.Set.InFormat(format)
	case format == rules.Current && rules.ListItems(t.Capture) <= maxCachedItems:
		return buildCached(t.Capture, stack)
	}
	return rules.Build(t.Capture, stack, format)
}

// These bound the memory of the cache.
const (
	maxCachedItems = 32
	maxCachedSets  = 32
)

type cacheKey struct {
	// capture is JSON, since a Capture holds slices and cannot be a key itself.
	capture string
	stack   rules.Stack
}

var cache = struct {
	sync.Mutex
	sets map[cacheKey]*rules.Set
}{sets: map[cacheKey]*rules.Set{}}

// buildCached returns one Set for equal captures. Most pods of a node have one of a few small captures, and a
// Set keeps its renderings, so this saves about a fifth of the processor time of a first write to nftables.
func buildCached(c rules.Capture, stack rules.Stack) *rules.Set {
	text, err := json.Marshal(c)
	if err != nil {
		return rules.Build(c, stack, rules.Current)
	}
	key := cacheKey{string(text), stack}
	cache.Lock()
	defer cache.Unlock()
	if cache.sets[key] == nil {
		if len(cache.sets) == maxCachedSets {
			clear(cache.sets)
		}
		cache.sets[key] = rules.Build(c, stack, rules.Current)
	}
	return cache.sets[key]
}
