package cluster

import (
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
)

func TestAFixActsOnWhatMakesThePod(t *testing.T) {
	for owner, want := range map[Owner]string{
		{}:                         "kubectl label pod/cart -n shop --overwrite istio.io/dataplane-mode=ambient",
		{"ReplicaSet", "web-5d9c"}: `kubectl patch deployment/web -n shop --type=merge -p '{"spec":{"template":{"metadata"`,
		{"ReplicaSet", "web-blue"}: "kubectl get replicaset/web-blue -n shop",
		{"Job", "sum-29000000"}:    `kubectl patch cronjob/sum -n shop --type=merge -p '{"spec":{"jobTemplate"`,
		{"Job", "sum-20250220"}:    "kubectl get job/sum-20250220 -n shop",
		{"StatefulSet", "a'; b"}:   `kubectl patch 'statefulset/a'\''; b' -n shop`,
	} {
		snapshot := setup{podYAML: podYAML{Labels: "pod-template-hash: 5d9c, istio.io/dataplane-mode: ambeint"}}.Snapshot(t)
		pod := snapshot.Pods[0]
		pod.Owner, pod.Created = owner, time.Unix(29000000*60, 0)
		got := Mistakes(snapshot, pod)[0]
		if len(got) != 1 || !got[0].KeepsOut || !strings.Contains(got[0].Fix, want) {
			t.Errorf("%v: want %s, got %+v", owner, want, got)
		}
	}
}

func TestAnAgentsFixForAPodBecomesAKubectlCommand(t *testing.T) {
	var answer Answer
	answer.Reply.Findings = []agentapi.Finding{{Check: "pod", Pod: "team/clash", Fix: "Run install-cni explain."}}
	got := diagnoseNode(NodeSummary{Health: Healthy}, nil, answer, "")
	if len(got) != 1 || !strings.HasSuffix(got[0].Fix, "Run: kubectl describe pod/clash -n team") {
		t.Errorf("got %+v", got)
	}
}

func TestStatusFailsOnAPodWithNoSidecarAndNoNode(t *testing.T) {
	snapshot := setup{NamespaceLabels: injected, podYAML: podYAML{Spec: `nodeName: ""`}}.Snapshot(t)
	status := NewStatus(snapshot, nil, "shop")
	status.AddMistakes(snapshot)
	if status.Healthy || len(status.Pods) != 1 || !strings.Contains(status.Pods[0].Problem, "has no sidecar") {
		t.Errorf("got %+v", status)
	}
}

func TestStatusFailsOnASidecarThatItsOptOutLeftWithoutRules(t *testing.T) {
	for _, annotations := range []string{injectedAnnotation, ""} {
		pod := podYAML{Labels: `sidecar.istio.io/inject: "False"`, Annotations: annotations}
		snapshot := setup{NamespaceLabels: injected, podYAML: pod}.Snapshot(t)
		snapshot.Pods[0].Owner = Owner{"StatefulSet", "cart"}
		status := Status{Healthy: true, Pods: []PodSummary{fromAPIAlone(snapshot, snapshot.Pods[0], nil)}}
		status.AddMistakes(snapshot)
		found := CheckLabels(snapshot, "")
		if status.Healthy || len(found) != 1 || !strings.Contains(found[0].Fix, `inject":"false"`) {
			t.Errorf("with %q, status has %+v, and doctor %+v", annotations, status, found)
		}
	}
}
