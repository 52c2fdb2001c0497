package history

import (
	"testing"
	"time"
	"unsafe"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
)

// stepped returns a reading of both clocks, of which only the wall clock has been stepped. Package time has no way to
// make one. Such a time holds its wall clock's seconds in its first word, above 30 bits of nanoseconds.
func stepped(t *testing.T, reading time.Time, step time.Duration) time.Time {
	t.Helper()
	moved := reading
	*(*int64)(unsafe.Pointer(&moved)) += int64(step/time.Second) << 30
	if moved.Sub(reading) != 0 || moved.Round(0).Sub(reading) != step {
		t.Fatalf("%v is not %v after a step of %v", moved, reading, step)
	}
	return moved
}

func TestAStepOfTheClockChangesNoLengthAcrossARestart(t *testing.T) {
	for name, c := range map[string]struct{ firstAgents, secondAgents time.Duration }{
		"no step":                   {},
		"forward after the restart": {secondAgents: time.Hour},
		"back after the restart":    {secondAgents: -time.Hour},
		"forward during it":         {firstAgents: -time.Hour},
		"back during it":            {firstAgents: time.Hour},
		"beyond the retention":      {secondAgents: 2 * month},
	} {
		dir, began := t.TempDir(), time.Now()
		second := func(n time.Duration, step time.Duration) time.Time {
			return stepped(t, began.Add(n*time.Second), step)
		}
		l := load(t, dir, began)
		l.Observe(cart, flushed, began, second(1, 0))
		must(t, l.Beat(second(2, c.firstAgents)))

		l = load(t, dir, second(5, 0))
		must(t, l.Beat(second(6, c.secondAgents)))
		now := second(7, c.secondAgents)
		l.Observe(cart, captured, now, now)
		h := l.Snapshot(now)
		if len(h.Absences) != 1 || len(h.Pods[0].Gaps) != 1 {
			t.Fatalf("%s: the history is %+v", name, h)
		}
		absence, gap := h.Absences[0], h.Pods[0].Gaps[0]
		for want, got := range map[time.Duration]time.Duration{
			3 * time.Second: absence.Until.Sub(absence.From),
			6 * time.Second: gap.Ended.Sub(gap.Noticed),
			7 * time.Second: h.Until.Sub(h.Since),
		} {
			// Each agent measures the time of the boot for itself.
			if (got - want).Abs() > 2*clockStep {
				t.Errorf("%s: %v became %v in %+v", name, want, got, h)
			}
		}
	}
}

func TestAFileFromAnEarlierBootKeepsItsTimes(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	booted, _ := thisBoot()
	began := booted.Add(-time.Hour).Round(0)
	first := load(t, dir, began)
	first.bootID, first.booted = "earlier", began.Add(-time.Minute)
	must(t, first.Beat(began))

	second := New(dir, "node", 100*month, now)
	must(t, second.Load(now))
	must(t, second.Beat(stepped(t, now, time.Hour)))
	if h := second.Snapshot(now); !h.Since.Equal(began) {
		t.Errorf("the history began at %v, and now at %v", began, h.Since)
	}
}

func TestWhatExpiresUnderAWrongClockIsNotCovered(t *testing.T) {
	now := time.Now()
	l, yesterday := load(t, t.TempDir(), now), now.Add(-24*time.Hour).Round(0)
	l.merge(&nodehistory.Object{}, agentapi.History{Since: yesterday, Until: yesterday.Add(time.Hour)})
	must(t, l.Beat(stepped(t, now, 2*month)))
	must(t, l.Beat(now))
	if h := l.Snapshot(now); h.Since.Before(yesterday.Add(time.Hour)) {
		t.Errorf("the history from before the reboot has expired, yet all is covered since %v", h.Since)
	}
}

// A report takes an object that ends before its agent's history begins for that of an earlier node.
func TestAStepOfTheClockIsStoredAtOnce(t *testing.T) {
	now := time.Now()
	for step, want := range map[time.Duration]int{0: 0, time.Hour: 1} {
		l := load(t, t.TempDir(), now)
		must(t, l.Beat(stepped(t, now, step)))
		if got := len(l.incident); got != want {
			t.Errorf("a step of %v asks for %d uploads", step, got)
		}
	}
}

func TestANodeThatBootsWithAWrongClockContinuesItsHistory(t *testing.T) {
	now := time.Now()
	older := agentapi.History{Since: now.Add(-time.Hour).Round(0), Until: now.Add(-10 * time.Minute).Round(0)}
	for _, wrongBy := range []time.Duration{0, -24 * time.Hour, 24 * time.Hour} {
		l := load(t, t.TempDir(), stepped(t, now, wrongBy))
		l.booted = stepped(t, now.Add(-time.Minute), wrongBy)
		must(t, l.Beat(now))
		l.merge(&nodehistory.Object{}, older)
		h := l.Snapshot(now)
		isOffTimeKnown := len(h.Absences) == 1 && h.Absences[0].Until.Equal(now) && len(h.Restarts) == 1
		if !h.Since.Equal(older.Since) || !isOffTimeKnown {
			t.Errorf("with a clock that was wrong by %v, the history is %+v", wrongBy, h)
		}
	}
}
