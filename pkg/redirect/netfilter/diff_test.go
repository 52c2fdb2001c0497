package netfilter

import (
	"reflect"
	"testing"

	"istio-cni/pkg/rules"
)

func TestDiff(t *testing.T) {
	const nftables, iptables = rules.Nftables, rules.IptablesNft
	ours := func(b rules.Backend, match rules.Drift) finding {
		return finding{b, rules.Holding{Present: true, Ours: true}, match}
	}
	istios := func(b rules.Backend) finding {
		return finding{b, rules.Holding{Present: true, Istio: true}, rules.Changed}
	}
	behindThePods := func(f finding) finding {
		f.OwnFirst, f.OwnNAT = true, true
		return f
	}
	onIptables := []rules.Backend{iptables}
	for name, c := range map[string]struct {
		scope    rules.Scope
		findings []finding
		want     diff
	}{
		"nothing": {want: diff{drift: rules.Missing, backend: nftables, write: true}},
		"right":   {findings: []finding{ours(nftables, rules.InPlace)}, want: diff{backend: nftables}},
		"an earlier release's": {
			findings: []finding{ours(nftables, rules.Outdated)},
			want:     diff{drift: rules.Outdated, backend: nftables, write: true},
		},
		"Istio's": {
			findings: []finding{istios(iptables)},
			want:     diff{drift: rules.Foreign, backend: nftables, write: true, clear: onIptables},
		},
		"right, with leftovers": {
			findings: []finding{ours(nftables, rules.InPlace), istios(iptables)},
			want:     diff{drift: rules.Foreign, backend: nftables, clear: onIptables},
		},
		"damaged in another back end, so not capturing": {
			findings: []finding{ours(iptables, rules.Changed)},
			want:     diff{drift: rules.Changed, backend: nftables, write: true, clear: onIptables},
		},
		"Istio's behind the pod's own": {
			findings: []finding{behindThePods(istios(iptables))},
			want:     diff{drift: rules.Foreign, backend: iptables, write: true, ownNAT: true, ownFirst: true},
		},
		"a pod cannot draw our rules to iptables": {
			findings: []finding{ours(nftables, rules.Changed), behindThePods(istios(iptables))},
			want:     diff{drift: rules.Changed, backend: nftables, write: true, clear: onIptables, ownNAT: true},
		},
		"nor can the node": {
			scope:    rules.OnHost,
			findings: []finding{behindThePods(istios(iptables))},
			want:     diff{drift: rules.Foreign, backend: nftables, write: true, clear: onIptables, ownNAT: true},
		},
	} {
		if got := diffOf(nftables, c.scope, c.findings); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestRemovalClearsEachBackendThatHasRules(t *testing.T) {
	got := diffForRemoval(rules.Nftables, []finding{
		{backend: rules.Nftables},
		{backend: rules.IptablesNft, Holding: rules.Holding{OwnNAT: true}},
		{backend: rules.IptablesLegacy, Holding: rules.Holding{Present: true}},
	})
	if got.write || !reflect.DeepEqual(got.clear, []rules.Backend{rules.IptablesLegacy}) {
		t.Errorf("got %+v", got)
	}
}
