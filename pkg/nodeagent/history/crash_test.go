package history

import (
	"log/slog"
	"testing"
	"time"
)

func TestAnAgentThatDiesJustAfterAMergeLosesNoStoredHistory(t *testing.T) {
	store := &memoryStore{}
	upload := func(l *Log) {
		must(t, (&Uploader{History: l, Store: store, Log: slog.New(slog.DiscardHandler)}).Upload(t.Context()))
	}
	first := load(t, t.TempDir(), time.Now())
	first.Observe(cart, captured, time.Time{}, time.Now())
	first.Observe(cart, outside, time.Time{}, time.Now())
	upload(first)

	dirAfterReboot := t.TempDir()
	second := load(t, dirAfterReboot, time.Now())
	must(t, second.Beat(time.Now()))
	upload(second)
	upload(load(t, dirAfterReboot, time.Now()))
	if store.object.Gaps != 1 {
		t.Errorf("the object has %d gaps, want the one from before the reboot", store.object.Gaps)
	}
}

func TestAStoredHistoryDoesNotCoverWhatTheAgentMayNotHaveNoticed(t *testing.T) {
	l := load(t, t.TempDir(), at(0))
	for _, second := range []int{2, 4, 6} {
		must(t, l.Beat(at(second)))
	}
	object, err := l.object(at(7))
	must(t, err)
	if !object.Until.Equal(at(4)) {
		t.Errorf("the object covers the time until %v", object.Until)
	}
}

func TestAnAbsenceLastsUntilEachInheritedSandboxIsChecked(t *testing.T) {
	dir := t.TempDir()
	must(t, load(t, dir, at(0)).Beat(at(2)))
	l := load(t, dir, at(10))
	l.Checked("inherited", at(1), true, at(11))
	l.Checked("inherited", at(1), true, at(12))
	l.Checked("just added", at(9), false, at(13))
	l.Checked("missed the plugin", at(13), true, at(14))
	if absences := l.Snapshot(at(15)).Absences; len(absences) != 1 || !absences[0].Until.Equal(at(11)) {
		t.Errorf("the absences are %v", absences)
	}
}
