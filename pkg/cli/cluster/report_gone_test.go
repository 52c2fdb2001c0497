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
	for after, want := range map[time.Duration]int{89 * time.Minute: 1, 91 * time.Minute: 0} {
		report := NewReport(snapshot, nil, "", Period{From: lastWrite.Add(after), Until: lastWrite.Add(2 * time.Hour)})
		if len(report.Nodes) != want || !report.Clean {
			t.Errorf("from %s after the last write: want %d nodes and a clean report, got %+v", after, want, report)
		}
	}
}

func TestTheTimeThatANodeWasOffIsNamedAndFailsNothing(t *testing.T) {
	start := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	off := agentapi.Span{From: start.Add(time.Hour), Until: start.Add(80 * time.Minute)}
	for beforeTheAgent, clean := range map[time.Duration]bool{time.Minute: true, 10 * time.Minute: false} {
		history := agentapi.History{Node: "node", Since: start, Until: start.Add(2 * time.Hour)}
		history.Absences, history.Restarts = []agentapi.Span{off}, []time.Time{off.Until.Add(-beforeTheAgent)}
		answers := []Answer{{Node: "node", Reply: agentapi.Reply{History: &history}}}
		report := NewReport(&Snapshot{}, answers, "", Period{From: start, Until: history.Until})
		if report.Clean != clean || len(report.Nodes[0].NotCovered) != 1 {
			t.Errorf("with a boot %s before the agent: %+v", beforeTheAgent, report)
		}
	}
}

func TestAPeriodThatEndsBeforeAHistoryBeginsIsNotCovered(t *testing.T) {
	created := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	since := created.Add(24 * time.Hour)
	history := agentapi.History{Node: "node", NodeCreated: created, Since: since, Until: since.Add(time.Hour)}
	answers := []Answer{{Node: "node", Reply: agentapi.Reply{History: &history}}}
	for after, clean := range map[time.Duration]bool{-25 * time.Hour: true, -time.Hour: false, time.Minute: true} {
		report := NewReport(&Snapshot{}, answers, "", Period{Until: since.Add(after), Past: true})
		if report.Clean != clean {
			t.Errorf("until %s after its history begins: %+v", after, report)
		}
	}
}

func TestAClockThatIsAheadDoesNotMakeAHistoryBeginLate(t *testing.T) {
	created := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	now := created.Add(2 * time.Hour)
	for _, ahead := range []time.Duration{0, time.Hour} {
		for late, clean := range map[time.Duration]bool{time.Minute: true, 30 * time.Minute: false} {
			history := agentapi.History{
				Node: "node", NodeCreated: created, Since: created.Add(late + ahead), Until: now.Add(ahead),
			}
			answers := []Answer{{Node: "node", Reply: agentapi.Reply{History: &history}}}
			if report := NewReport(&Snapshot{}, answers, "", Last(24*time.Hour, now)); report.Clean != clean {
				t.Errorf("%s ahead, with an agent that came after %s: %+v", ahead, late, report)
			}
		}
	}
}
