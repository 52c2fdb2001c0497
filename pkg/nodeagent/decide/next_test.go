package decide

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

var errTest = errors.New("it broke")

// follow takes the steps that Next asks for, and returns them with the outcome.
func follow(t *testing.T, f Facts) (taken []Action, outcome Step) {
	for {
		step := Next(f)
		if step.Do == 0 {
			return taken, step
		}
		if f.Done&step.Do != 0 {
			t.Fatalf("%v is asked for twice, after %v, with %+v", step.Do, taken, f)
		}
		taken = append(taken, step.Do)
		f.Done |= step.Do
	}
}

func running(mode mesh.Mode) Facts {
	return Facts{
		Node:    NodeFacts{Ambient: true, SeesProcesses: true},
		Pod:     PodFacts{HasAddress: true, Running: true, MayRepair: true},
		Sandbox: &SandboxFacts{HasRules: mode != mesh.None, Offered: time.Hour},
		Mode:    mode,
		Ztunnel: ZtunnelServes,
	}
}

func TestNext(t *testing.T) {
	const none, sidecar, ambient = mesh.None, mesh.Sidecar, mesh.Ambient
	waitsFor := func(z Ztunnel, trigger Trigger) func(*Facts) {
		return func(f *Facts) { f.Trigger, f.Ztunnel, f.ZtunnelErr = trigger, z, errTest }
	}
	for name, c := range map[string]struct {
		mode       mesh.Mode
		change     func(*Facts)
		actions    []Action
		state      agentapi.State
		refuse     bool
		annotation Annotation
		problem    string
	}{
		"ambient": {ambient, nil, []Action{Offer, Write}, agentapi.Captured, false, SetAnnotation, ""},
		"sidecar": {sidecar, nil, []Action{Write, Withdraw}, agentapi.Captured, false, RemoveAnnotation, ""},
		"outside": {none, nil, []Action{Withdraw}, agentapi.Outside, false, RemoveAnnotation, ""},
		"a leaving pod loses its rules before its proxy": {none, func(f *Facts) { f.Sandbox.HasRules = true },
			[]Action{Remove, Withdraw}, agentapi.Outside, false, RemoveAnnotation, ""},
		"a pod that keeps its rules keeps its proxy": {
			none, func(f *Facts) { f.Sandbox.HasRules, f.Done, f.KernelErr = true, Remove, errTest },
			nil, agentapi.Unserved, true, LeaveAnnotation, "removing its rules"},
		"a failed write": {ambient, func(f *Facts) { f.KernelErr = errTest },
			[]Action{Offer, Write}, agentapi.Uncaptured, true, LeaveAnnotation, "writing its rules"},
		"a bad annotation": {sidecar, func(f *Facts) { f.PlanErr = errTest },
			nil, agentapi.Uncaptured, true, LeaveAnnotation, "it broke"},

		"ADD waits for ztunnel": {ambient, waitsFor(ZtunnelAbsent, Add),
			[]Action{Offer, Write, Await}, agentapi.Unserved, true, LeaveAnnotation, "it broke"},
		"a worker never waits": {ambient, waitsFor(ZtunnelPending, Background),
			[]Action{Offer, Write}, agentapi.Unserved, true, LeaveAnnotation, "it broke"},
		"the gate does not wait for an absent ztunnel": {ambient, waitsFor(ZtunnelAbsent, Gate),
			[]Action{Offer, Write}, agentapi.Unserved, true, LeaveAnnotation, "it broke"},
		"a refusal is not waited out": {ambient, waitsFor(ZtunnelRefused, Add),
			[]Action{Offer, Write}, agentapi.Unserved, true, LeaveAnnotation, "it broke"},
		"a joining pod lets ztunnel listen first": {
			ambient, func(f *Facts) { f.Sandbox, f.Ztunnel = &SandboxFacts{}, ZtunnelPending },
			[]Action{Offer}, agentapi.Uncaptured, true, LeaveAnnotation, "joining"},
		"no probe address": {ambient, func(f *Facts) { f.ProbeErr = errTest },
			[]Action{Offer, Write}, agentapi.Unserved, true, LeaveAnnotation, "it broke"},

		"repair is off": {
			sidecar, func(f *Facts) { f.Sandbox.HasRules, f.Pod.MayRepair, f.Drift = false, false, rules.Missing },
			[]Action{Read}, agentapi.Uncaptured, true, LeaveAnnotation, "restart the pod"},
		"Istio's sidecar is adopted with repair off": {
			sidecar, func(f *Facts) { f.Sandbox.HasRules, f.Pod.MayRepair, f.Drift = false, false, rules.Foreign },
			[]Action{Read, Write, Withdraw}, agentapi.Captured, false, RemoveAnnotation, ""},
		"an inspection only reads": {ambient, func(f *Facts) { f.Trigger, f.Drift = Inspect, rules.Changed },
			[]Action{Read}, agentapi.Uncaptured, true, LeaveAnnotation, "changed"},
		"the start only collects": {ambient, func(f *Facts) { f.Trigger = Start },
			[]Action{Offer}, "", false, LeaveAnnotation, ""},

		"a pod that is not found keeps its proxy": {ambient, func(f *Facts) { f.Sandbox = nil },
			[]Action{Keep}, agentapi.Unknown, true, LeaveAnnotation, "still looking"},
		"a pod that has just had its DEL": {ambient, func(f *Facts) { f.Sandbox, f.Pod.SandboxGone = nil, time.Second },
			[]Action{Withdraw}, agentapi.Waiting, false, LeaveAnnotation, ""},
		"a pod that runs long after its DEL": {ambient, func(f *Facts) { f.Sandbox, f.Pod.SandboxGone = nil, time.Hour },
			[]Action{Withdraw}, agentapi.Unknown, true, LeaveAnnotation, "still looking"},
		"a sandbox that the runtime has dropped": {sidecar, func(f *Facts) { f.Sandbox.Doubtful = true },
			[]Action{Write, Withdraw}, agentapi.Unknown, false, RemoveAnnotation, "dropped"},
		"gVisor": {sidecar, func(f *Facts) { f.Pod.SandboxedRuntime = "gvisor" },
			[]Action{Write, Withdraw}, agentapi.Uncaptured, false, RemoveAnnotation, "gvisor"},
		"peers are not told that a Kata pod is served": {ambient, func(f *Facts) { f.Pod.SandboxedRuntime = "kata" },
			[]Action{Offer, Write}, agentapi.Uncaptured, false, RemoveAnnotation, "kata"},
		"an enrolled pod that cannot be found to be released": {
			none, func(f *Facts) { f.Sandbox, f.Node.Ambient, f.Pod.Annotated = nil, false, true },
			[]Action{Withdraw}, agentapi.Unknown, true, LeaveAnnotation, "restart the pod"},
		"a refused annotation": {ambient, func(f *Facts) { f.Pod.AnnotationErr = errTest },
			[]Action{Offer, Write}, agentapi.Unserved, false, SetAnnotation, "cannot be set"},
		"a refused removal": {none, func(f *Facts) { f.Pod.AnnotationErr, f.Pod.Annotated = errTest, true },
			[]Action{Withdraw}, agentapi.Unserved, false, RemoveAnnotation, "cannot be removed"},
		"no API server yet": {sidecar, func(f *Facts) { f.Pod.FromRecord = true },
			[]Action{Write, Withdraw}, agentapi.Captured, false, LeaveAnnotation, ""},
	} {
		facts := running(c.mode)
		if c.change != nil {
			c.change(&facts)
		}
		actions, got := follow(t, facts)
		problem := ""
		if got.Problem != nil {
			problem = got.Problem.Error()
		}
		sameProblem := strings.Contains(problem, c.problem) && (problem == "") == (c.problem == "")
		sameOutcome := got.State == c.state && got.Refuse == c.refuse && got.Annotation == c.annotation
		if !slices.Equal(actions, c.actions) || !sameOutcome || !sameProblem {
			t.Errorf("%s: took %v and ended with %+v", name, actions, got)
		}
	}
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomFacts(r *rand.Rand) Facts {
	flip := func() bool { return r.IntN(2) == 0 }
	f := Facts{
		Trigger:    pick(r, Background, Start, Inspect, Add, Check, Del, GC, Gate),
		Node:       NodeFacts{true, flip()},
		Pod:        PodFacts{HasAddress: flip(), Running: flip(), Annotated: flip(), MayRepair: flip()},
		Sandbox:    pick(r, nil, &SandboxFacts{HasRules: flip(), Doubtful: r.IntN(8) == 0, Offered: pick(r, 0, time.Hour)}),
		Mode:       pick(r, mesh.None, mesh.Sidecar, mesh.Ambient),
		PlanErr:    pick(r, nil, nil, nil, errTest),
		Drift:      pick(r, rules.InPlace, rules.Missing, rules.Changed, rules.Foreign, rules.Routes),
		KernelErr:  pick(r, nil, nil, errTest),
		ProbeErr:   pick(r, nil, nil, errTest),
		Ztunnel:    pick(r, ZtunnelAbsent, ZtunnelPending, ZtunnelRefused, ZtunnelServes),
		ZtunnelErr: errTest,
	}
	f.Pod.SandboxedRuntime = pick(r, "", "", "kata")
	return f
}

func TestCapturedIsNeverSaidWithoutEvidence(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	captured := 0
	for range 50000 {
		f := randomFacts(r)
		taken, got := follow(t, f)
		did := func(a Action) bool { return slices.Contains(taken, a) }
		if f.Trigger == Inspect && len(taken) > 0 && !slices.Equal(taken, []Action{Read}) {
			t.Fatalf("an inspection took %v, with %+v", taken, f)
		}
		if did(Await) && !f.Trigger.Admits() {
			t.Fatalf("a worker waits for ztunnel, with %+v", f)
		}
		if got.State != agentapi.Captured {
			continue
		}
		captured++
		seen := f.KernelErr == nil && (did(Write) || did(Read) && f.Drift.Captures())
		served := f.Mode == mesh.Sidecar || f.Ztunnel == ZtunnelServes && f.ProbeErr == nil
		if !seen || !served || f.PlanErr != nil || f.Sandbox.Doubtful || f.Pod.SandboxedRuntime != "" {
			t.Fatalf("captured after %v, with %+v", taken, f)
		}
	}
	if captured == 0 {
		t.Fatal("no pod was ever captured")
	}
}
