package tick

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestChecksThatBeganApartFallDueTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const short, long = 2 * time.Second, 8 * time.Second
		time.Sleep(300 * time.Millisecond)
		Wait(t.Context(), long)
		if got := Until(short); got != short {
			t.Errorf("after a long period, the short one is next due in %s", got)
		}
		time.Sleep(700 * time.Millisecond)
		if got := Until(long); got != long-700*time.Millisecond {
			t.Errorf("the long period is next due in %s", got)
		}
	})
}
