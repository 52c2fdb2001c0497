package decide

import (
	"slices"
	"time"
)

const (
	// A namespace may wake the agent freeWakes times in a row, and earns one more each earnTime.
	freeWakes = 20
	earnTime  = 500 * time.Millisecond
	// After that it waits costFactor times as long as its last sync took, which keeps it to a small
	// share of a core.
	costFactor = 30
	minPause   = 250 * time.Millisecond
	maxPause   = 5 * time.Second

	// Rules are contested once they have been healed contestHeals times within contestWindow.
	contestHeals  = 10
	contestWindow = time.Minute
)

// A RateLimiter slows down the syncs of one namespace whose rules never stop changing. The zero value is ready.
type RateLimiter struct {
	// spentUntil is when the namespace will have all its free wakes back.
	spentUntil time.Time
	heals      []time.Time
}

// Synced records a sync for a kernel event, and returns how long the next such sync must wait.
func (p *RateLimiter) Synced(now time.Time, took time.Duration) time.Duration {
	if p.spentUntil.Before(now) {
		p.spentUntil = now
	}
	if p.spentUntil.Sub(now) < (freeWakes-1)*earnTime {
		p.spentUntil = p.spentUntil.Add(earnTime)
		return 0
	}
	return min(max(costFactor*took, minPause), maxPause)
}

// Healed records that the rules had to be put back.
func (p *RateLimiter) Healed(now time.Time) {
	p.heals = append(p.heals, now)
	if len(p.heals) > contestHeals {
		p.heals = slices.Delete(p.heals, 0, 1)
	}
}

// Contested reports that something keeps undoing the rules.
func (p *RateLimiter) Contested(now time.Time) bool {
	return len(p.heals) == contestHeals && now.Sub(p.heals[0]) < contestWindow
}
