// Package tick has the agent's periodic checks fall due at the same moments. Waking an idle process costs more than
// most of those checks do.
package tick

import (
	"context"
	"time"
)

var start = time.Now()

// Until returns the time to the next multiple of period since the process started. It is at most period.
func Until(period time.Duration) time.Duration {
	return period - (time.Since(start)%period+period)%period
}

// Wait reports whether that moment came before ctx was done.
func Wait(ctx context.Context, period time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(Until(period)):
		return true
	}
}
