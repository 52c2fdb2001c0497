package history

import (
	"testing"
	"time"
)

func TestTheLimitOnIntervalsStretchesNoOutage(t *testing.T) {
	const day, days = 24 * 60 * 60, 30
	l := load(t, t.TempDir(), at(0))
	l.Observe(cart, captured, time.Time{}, at(0))
	for second := day; second <= days*day; second += day {
		l.Observe(cart, unserved, time.Time{}, at(second))
		l.Observe(cart, captured, time.Time{}, at(second+5))
	}
	outages := l.Snapshot(at(days*day + 9)).Outages
	var total time.Duration
	for _, outage := range outages {
		total += outage.Until.Sub(outage.From)
	}
	if len(outages) != days || total != days*5*time.Second {
		t.Errorf("%d outages of 5 s became %d, of %v in all", days, len(outages), total)
	}
}
