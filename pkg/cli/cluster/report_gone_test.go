package cluster

import (
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
)

func TestANodeThatHasGoneIsNamedForAsLongAsItMayHaveLived(t *testing.T) {
	lastWrite := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	object, err := nodehistory.New(agentapi.History{Node: "old", Since: lastWrite.Add(-time.Hour), Until: lastWrite})
	if err != nil {
		t.Fatal(err)
	}
	snapshot := &Snapshot{Archive: Archive{Objects: map[string]*nodehistory.Object{"old": object}}}
	for after, want := range map[time.Duration]int{5*time.Minute + 33*time.Second: 1, 10 * time.Minute: 0} {
		report := NewReport(snapshot, nil, "", Period{From: lastWrite.Add(after), Until: lastWrite.Add(time.Hour)})
		if len(report.Nodes) != want || !report.Clean {
			t.Errorf("from %s after the last write: want %d nodes and a clean report, got %+v", after, want, report)
		}
	}
}
