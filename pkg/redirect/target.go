package redirect

import (
	"encoding/json"
	"reflect"
	"sync"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// A target is what a pod should have. It is kept between calls, so it holds no rules.
type target struct {
	capture rules.Capture
	stack   rules.Stack
	// keepIPv6 says that IPv6 rules are no fault, though the pod has no use for them just now.
	keepIPv6 bool
}

func targetOf(c rules.Capture, n routing.Network) target {
	t := target{capture: c, stack: rules.StackOf(c, n.Addrs)}
	if !n.IPv6 {
		t.stack = rules.IPv4Only
	}
	mayHaveBeenIPv6Only := c.Sidecar != nil && len(n.Addrs) == 0
	t.keepIPv6 = t.stack == rules.IPv4Only && (!n.IPv6 || mayHaveBeenIPv6Only)
	return t
}

// same compares nothing but pointers if they are equal.
func (t target) same(other target) bool {
	sameCapture := t.capture == other.capture || reflect.DeepEqual(t.capture, other.capture)
	return sameCapture && t.stack == other.stack && t.keepIPv6 == other.keepIPv6
}

func (t target) goal() netfilter.Goal {
	if t.capture == (rules.Capture{}) {
		return netfilter.Goal{}
	}
	return netfilter.Goal{Stack: t.stack, KeepIPv6: t.keepIPv6, Build: t.build}
}

func (t target) routing(layout routing.Layout) routing.Want {
	policy := rules.PolicyOf(t.capture)
	alias := t.capture.Sidecar != nil && t.proxied() == rules.DualStack
	return routing.Want{Policy: policy, Alias: alias, Stack: t.proxied(), Layout: layout}
}

// proxied returns the families whose traffic goes to the proxy.
func (t target) proxied() rules.Stack {
	if t.capture.ResetsIPv6() {
		return rules.IPv4Only
	}
	return t.stack
}

// Most pods of a node have one of a few small captures. Their rules are built and rendered once.
const (
	maxSharedItems = 32
	maxSharedSets  = 32
)

type sharedKey struct {
	capture string
	stack   rules.Stack
}

var shared = struct {
	sync.Mutex
	sets map[sharedKey]*rules.Set
}{sets: map[sharedKey]*rules.Set{}}

func (t target) build(stack rules.Stack, format rules.Format) *rules.Set {
	if format != rules.Current || rules.ListItems(t.capture) > maxSharedItems {
		return rules.Build(t.capture, stack, format)
	}
	text, err := json.Marshal(t.capture)
	if err != nil {
		return rules.Build(t.capture, stack, format)
	}
	key := sharedKey{string(text), stack}
	shared.Lock()
	defer shared.Unlock()
	if shared.sets[key] == nil {
		if len(shared.sets) == maxSharedSets {
			clear(shared.sets)
		}
		shared.sets[key] = rules.Build(t.capture, stack, format)
	}
	return shared.sets[key]
}
