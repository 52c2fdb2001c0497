package decide

import (
	"testing"
	"time"

	"istio-cni/pkg/rules"
)

func TestClassify(t *testing.T) {
	for name, c := range map[string]struct {
		written Written
		want    Repair
	}{
		"ADD":                      {Written{Drift: rules.Missing, NewSandbox: true, Enrolled: true}, NoRepair},
		"just labelled":            {Written{Drift: rules.Missing, WasUnenrolled: true}, NoRepair},
		"edited annotation":        {Written{Drift: rules.Changed, Enrolled: true, Verified: true}, NoRepair},
		"an earlier release's":     {Written{Drift: rules.Outdated, Enrolled: true, SamePlan: true}, NoRepair},
		"missed the plugin":        {Written{Drift: rules.Missing}, Missed},
		"Istio's":                  {Written{Drift: rules.Foreign}, Takeover},
		"another back end":         {Written{Drift: rules.Foreign, Enrolled: true, SamePlan: true}, Takeover},
		"edited in the pod":        {Written{Drift: rules.Changed, Enrolled: true, SamePlan: true}, Healed},
		"flushed during an update": {Written{Drift: rules.Missing, Enrolled: true}, Healed},
	} {
		if got := Classify(c.written); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestRateLimiterSlowsOnlyWhatNeverStops(t *testing.T) {
	var pace RateLimiter
	now := time.Unix(1000, 0)
	for look := 1; look <= freeWakes; look++ {
		if pause := pace.Synced(now, time.Millisecond); (pause > 0) != (look == freeWakes) {
			t.Fatalf("look %d is followed by a pause of %v", look, pause)
		}
	}
	if pause := pace.Synced(now, time.Minute); pause != maxPause {
		t.Errorf("a costly look is followed by a pause of %v", pause)
	}
	if pause := pace.Synced(now.Add(earnTime), time.Millisecond); pause != 0 {
		t.Errorf("after a rest the pause is %v", pause)
	}
}

func TestContestedPasses(t *testing.T) {
	var pace RateLimiter
	now := time.Unix(1000, 0)
	for heal := 1; heal <= 2*contestHeals; heal++ {
		pace.Healed(now)
		if pace.Contested(now) != (heal >= contestHeals) {
			t.Fatalf("wrong after %d heals", heal)
		}
	}
	if pace.Contested(now.Add(contestWindow)) {
		t.Error("it stays contested")
	}
}
