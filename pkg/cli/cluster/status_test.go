package cluster

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

var (
	// inMesh has the ambient pod shop/cart on the node a.
	inMesh = setup{NamespaceLabels: "istio.io/dataplane-mode: ambient"}
	noon   = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)
)

func cart(mode mesh.Mode, state agentapi.State) agentapi.PodStatus {
	return agentapi.PodStatus{Namespace: "shop", Name: "cart", UID: "u1", Mode: mode, State: state}
}

// answerOf is the answer to every question, by an agent that claims to be on this node.
func answerOf(node string, pod agentapi.PodStatus) Answer {
	return Answer{Node: "a", Reply: agentapi.Reply{
		Node:    &agentapi.NodeStatus{Name: node, Pods: []agentapi.PodStatus{pod}},
		Pod:     &agentapi.Explanation{PodStatus: pod},
		History: &agentapi.History{Node: node, Since: noon, Pods: []agentapi.PodHistory{{PodStatus: pod}}},
	}}
}

func TestOnlyAnAgentsAnswerMakesAPodCaptured(t *testing.T) {
	captured := cart(mesh.Ambient, agentapi.Captured)
	stranger := captured
	stranger.Name, stranger.UID = "other", "u2"
	namesake := captured
	namesake.UID = "u0"
	failed := answerOf("a", captured)
	failed.Err = errors.New("it broke off")
	for name, c := range map[string]struct {
		answer Answer
		health Health
		state  agentapi.State
	}{
		"captured":     {answerOf("a", captured), Healthy, agentapi.Captured},
		"uncaptured":   {answerOf("a", cart(mesh.Ambient, agentapi.Uncaptured)), Unhealthy, agentapi.Uncaptured},
		"a new state":  {answerOf("a", cart(mesh.Ambient, "paused")), Unhealthy, "paused"},
		"left out":     {answerOf("a", cart(mesh.None, agentapi.Outside)), Unhealthy, agentapi.Unknown},
		"another pod":  {answerOf("a", stranger), Unhealthy, agentapi.Unknown},
		"a namesake":   {answerOf("a", namesake), Unhealthy, agentapi.Unknown},
		"no sandbox":   {answerOf("a", cart(mesh.Ambient, agentapi.Waiting)), Unhealthy, agentapi.Unknown},
		"another node": {answerOf("b", captured), Unknown, agentapi.Unknown},
		"an error":     {failed, Unknown, agentapi.Unknown},
		"nothing":      {Answer{Node: "a"}, Unknown, agentapi.Unknown},
	} {
		snapshot := inMesh.Snapshot(t)
		well := c.health == Healthy
		status := NewStatus(snapshot, []Answer{c.answer}, "")
		if status.Healthy != well || status.Nodes[0].Health != c.health || status.Pods[0].State != c.state {
			t.Errorf("%s: the status is %+v", name, status)
		}
		if findings := Diagnose(status, []Answer{c.answer}, ""); (len(findings) == 0) != well {
			t.Errorf("%s: the findings are %+v", name, findings)
		}
		if got := Explain(snapshot, snapshot.Pods[0], c.answer); got.Pod.State != c.state {
			t.Errorf("%s: the explanation is %+v", name, got.Pod)
		}
		if report := NewReport(snapshot, []Answer{c.answer}, "", Period{}); report.Clean != well {
			t.Errorf("%s: the report is %+v", name, report)
		}
	}
}

func TestAnEarlierPodOfTheSameNameProvesNothing(t *testing.T) {
	answer := answerOf("a", cart(mesh.Ambient, agentapi.Captured))
	answer.Reply.History.Pods[0].UID = "u0"
	if report := NewReport(inMesh.Snapshot(t), []Answer{answer}, "", Period{}); report.Clean || len(report.Pods) != 2 {
		t.Errorf("the report is %+v", report)
	}
}

func TestALongAbsenceIsNotClean(t *testing.T) {
	for length, clean := range map[time.Duration]bool{time.Minute: true, time.Hour: false} {
		answer := answerOf("a", cart(mesh.Ambient, agentapi.Captured))
		answer.Reply.History.Absences = []agentapi.Span{{From: noon, Until: noon.Add(length)}}
		if report := NewReport(inMesh.Snapshot(t), []Answer{answer}, "", Period{}); report.Clean != clean {
			t.Errorf("after an absence of %v, the report is %+v", length, report)
		}
	}
}

func TestGapsAreBoundedAndKeptToThePeriod(t *testing.T) {
	at := func(minutes time.Duration) time.Time { return noon.Add(minutes * time.Minute) }
	answer := answerOf("a", cart(mesh.Ambient, agentapi.Captured))
	answer.Reply.History.Pods[0].EarlierGaps = 4
	answer.Reply.History.Pods[0].Gaps = []agentapi.Gap{
		{LastGood: at(0), Noticed: at(1), Ended: at(2)},
		{LastGood: at(8), Noticed: at(9), Ended: at(11)},
		{Noticed: at(19)},
	}
	pod := NewReport(inMesh.Snapshot(t), []Answer{answer}, "", Last(10*time.Minute, at(20))).Pods[0]
	if len(pod.Gaps) != 2 || pod.EarlierGaps != 0 {
		t.Fatalf("the record is %+v", pod)
	}
	ended, open := pod.Gaps[0], pod.Gaps[1]
	if ended.AtLeastSeconds != 120 || *ended.AtMostSeconds != 180 ||
		open.AtLeastSeconds != 60 || open.AtMostSeconds != nil {
		t.Errorf("the gaps are %+v", pod.Gaps)
	}
}

func TestFoldLosesNothingInAnyOrder(t *testing.T) {
	var findings []Finding
	for i := range 30 {
		node, pod := fmt.Sprint("n", i%5), fmt.Sprint("shop/p", i)
		problem := fmt.Sprintf("%s, at 10.0.0.%d:80 on %s, has the fault %c.", pod, i, node, 'A'+i%3)
		findings = append(findings, Finding{Node: node, Finding: agentapi.Finding{Check: "pod", Problem: problem, Pod: pod}})
	}
	want := Fold(findings)
	isWrong := func(f Folded) bool { return f.Count != 10 || len(f.Pods) != 10 || len(f.Nodes) != 5 }
	if len(want) != 3 || slices.ContainsFunc(want, isWrong) {
		t.Fatalf("they fold into %+v", want)
	}
	random := rand.New(rand.NewPCG(13, 0))
	for range 20 {
		random.Shuffle(len(findings), reflect.Swapper(findings))
		if got := Fold(findings); !reflect.DeepEqual(got, want) {
			t.Fatalf("in another order they fold into %+v", got)
		}
	}
}
