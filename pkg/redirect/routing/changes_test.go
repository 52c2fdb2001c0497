package routing

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"istio-cni/pkg/rules"
)

var (
	ambient = rules.PolicyOf(rules.Capture{Ambient: &rules.Ambient{}})
	tproxy  = rules.PolicyOf(rules.Capture{Sidecar: &rules.Sidecar{TProxy: true}})
)

func ambientRule(priority, table int) rule {
	return rule{priority: priority, mark: ambient.Mark, mask: ambient.Mask, table: table}
}

func TestPlans(t *testing.T) {
	ours, istios := ambientRule(usualPriority, firstTable), ambientRule(32764, 100)
	local, taken := table{deliversLocally: true}, table{hasOthers: true}
	for name, c := range map[string]struct {
		have   state
		policy rules.Policy
		layout Layout
		want   changes
	}{
		"a new pod": {policy: ambient, want: changes{drift: rules.Routes, addRoutes: []int{1337}, addRules: []rule{ours}}},
		"right":     {have: state{[]rule{ours}, map[int]table{1337: local}}, policy: ambient},
		"our first table is the pod's": {
			have: state{tables: map[int]table{1337: taken}}, policy: ambient,
			want: changes{drift: rules.Routes, addRoutes: []int{1338}, addRules: []rule{ambientRule(90, 1338)}},
		},
		"a VPN has come first": {
			have: state{[]rule{ours, {priority: 50, table: 52}}, map[int]table{1337: local}}, policy: ambient,
			want: changes{drift: rules.Outdated, addRules: []rule{ambientRule(49, 1337)}, removeRules: []rule{ours}},
		},
		"a rule for another mark is no rival": {
			have:   state{[]rule{ours, {priority: 50, mark: 2, mask: 0xff, table: 52}}, map[int]table{1337: local}},
			policy: ambient,
		},
		"Istio's": {
			have: state{[]rule{istios}, map[int]table{100: local}}, policy: ambient,
			want: changes{rules.Outdated, []int{1337}, []rule{ours}, []rule{istios}, []int{100}},
		},
		"handing back": {
			have: state{[]rule{ours}, map[int]table{1337: local}}, policy: ambient, layout: Istios,
			want: changes{rules.InPlace, []int{100}, []rule{istios}, []rule{ours}, []int{1337}},
		},
		"handing back a pod that uses Istio's table": {
			have: state{[]rule{ours}, map[int]table{1337: local, 100: taken}}, policy: ambient, layout: Istios,
		},
		"leaving a pod whose own proxy needs the route": {
			have: state{[]rule{istios, {priority: 9, mark: 1, mask: 1, table: 100}}, map[int]table{100: local}},
			want: changes{removeRules: []rule{istios}},
		},
	} {
		got, err := c.have.changesFor(c.policy, c.layout)
		if err != nil || !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}

func (s *state) carryOut(c changes) {
	for _, id := range c.addRoutes {
		s.tables[id] = table{true, s.tables[id].hasOthers}
	}
	for _, id := range c.removeRoutes {
		s.tables[id] = table{false, s.tables[id].hasOthers}
	}
	s.rules = append(s.rules, c.addRules...)
	s.rules = slices.DeleteFunc(s.rules, func(r rule) bool { return slices.Contains(c.removeRules, r) })
}

func TestOnePlanIsEnoughAndSparesThePodsRules(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		s := state{tables: map[int]table{}}
		var own []rule
		for _, policy := range []rules.Policy{ambient, tproxy, ambient, tproxy, {}} {
			added := rule{priority: dice.IntN(200), table: []int{52, 100, 1337, 1338}[dice.IntN(4)], narrow: true}
			own, s.rules = append(own, added), append(s.rules, added)

			first, err := s.changesFor(policy, Ours)
			if err != nil {
				t.Fatal(err)
			}
			s.carryOut(first)
			second, _ := s.changesFor(policy, Ours)
			works := policy == rules.Policy{} || s.works(policy.Mark)
			if !reflect.DeepEqual(second, changes{}) || !works {
				t.Fatalf("after %+v, %+v still needs %+v", first, s, second)
			}
		}
		if !slices.Equal(s.rules, own) {
			t.Fatalf("the pod added %+v, and is left with %+v", own, s.rules)
		}
	}
}
