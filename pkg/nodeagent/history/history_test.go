package history

import (
	"fmt"
	"os"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
)

func at(seconds int) time.Time { return time.Unix(1_000_000+int64(seconds), 0) }

func open(t *testing.T, dir string, now time.Time) *Log {
	l, err := Open(dir, now)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func TestWhatAKilledAgentLeftUnsavedFallsInAnAbsence(t *testing.T) {
	dir, pod := t.TempDir(), Pod{"shop", "cart", "uid"}
	l := open(t, dir, at(0))
	l.Captured(pod, at(0))
	l.Lost(pod, agentapi.Gap{Cause: "missing", LastGood: at(0), Noticed: at(1)})
	l.Lost(pod, agentapi.Gap{Cause: "the same gap, seen again"})
	l.Captured(pod, at(2))
	if err := l.Beat(at(2)); err != nil {
		t.Fatal(err)
	}
	l.Lost(pod, agentapi.Gap{Cause: "unsaved", Noticed: at(3)})

	got := open(t, dir, at(60)).Snapshot()
	absence, past := got.Absences[0], got.Pods[0]
	if !got.Since.Equal(at(0)) || !absence.From.Equal(at(2)) || !absence.Until.Equal(at(60)) {
		t.Errorf("it vouches since %v, but for %v", got.Since, got.Absences)
	}
	if len(past.Gaps) != 1 || !past.Gaps[0].Ended.Equal(at(2)) || !past.CapturedSince.Equal(at(2)) {
		t.Errorf("the pod's history is %+v", past)
	}
}

func TestAFrozenAgentWasNotWatching(t *testing.T) {
	l := open(t, t.TempDir(), at(0))
	for _, second := range []int{2, 4, 64} {
		if err := l.Beat(at(second)); err != nil {
			t.Fatal(err)
		}
	}
	if got := l.Snapshot().Absences; len(got) != 1 || !got[0].From.Equal(at(4)) || !l.RunningBefore(at(1000)).Equal(at(4)) {
		t.Errorf("the absences are %v, and it was watching at %v", got, l.RunningBefore(at(1000)))
	}
}

func TestWhatIsDroppedForRoomIsNotVouchedFor(t *testing.T) {
	l := open(t, t.TempDir(), at(0))
	for i := range maxDeparted + 10 {
		flushed, healthy := Pod{UID: fmt.Sprint("flushed", i)}, Pod{UID: fmt.Sprint("healthy", i)}
		l.Lost(flushed, agentapi.Gap{Noticed: at(i)})
		l.Captured(healthy, at(i))
		l.Left(flushed.UID, at(i))
		l.Left(healthy.UID, at(i))
	}
	busy := Pod{UID: "busy"}
	for range maxGapsPerPod + 3 {
		l.Lost(busy, agentapi.Gap{})
		l.Captured(busy, at(500))
	}
	got := l.Snapshot()
	if len(got.Pods) != maxDeparted+1 || !got.Since.Equal(at(9)) {
		t.Errorf("it has %d pods since %v", len(got.Pods), got.Since)
	}
	if first := got.Pods[0]; len(first.Gaps) != maxGapsPerPod || first.EarlierGaps != 3 {
		t.Errorf("%s has %d gaps and %d earlier ones", first.UID, len(first.Gaps), first.EarlierGaps)
	}
}

func TestADamagedFileVouchesForNothing(t *testing.T) {
	for _, text := range []string{`{"version":1,"si`, `{"version":2}`} {
		dir := t.TempDir()
		if err := os.WriteFile(agentapi.HistoryPath(dir), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		l, err := Open(dir, at(5))
		if err == nil || !l.Snapshot().Since.Equal(at(5)) {
			t.Errorf("%s gives %v, since %v", text, err, l.Snapshot().Since)
		}
	}
}
