package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli/cluster"
)

const day = 24 * time.Hour

// BindPeriod defines --since and --until. The function that it returns gives the period that was asked for.
func BindPeriod(cmd *cobra.Command) func() (cluster.Period, error) {
	var since, until moment
	cmd.Flags().Func("since", "start of the period: a `time` such as 2026-03-01, 2026-03-01T09:00:00Z, or 90m, 7d or 1w "+
		"ago; unset, all that is remembered", since.set)
	cmd.Flags().Func("until", "end of the period: a `time` as for --since, where a date includes that day; unset, now",
		until.set)
	return func() (cluster.Period, error) {
		now := time.Now()
		period := cluster.Period{From: since.resolve(now), Until: now}
		end := until.resolve(now)
		if until.isDate {
			end = end.Add(day)
		}
		if !end.IsZero() && end.Before(now) {
			period.Until, period.Past = end, true
		}
		if !period.From.Before(period.Until) {
			return period, errors.New("--since must be in the past, and before --until")
		}
		return period, nil
	}
}

// A moment is a time as a flag gives it. The zero value is unset.
type moment struct {
	at     time.Time
	isDate bool
	ago    time.Duration
}

func (m *moment) set(text string) error {
	text = strings.TrimSpace(text)
	if at, err := time.Parse(time.DateOnly, text); err == nil {
		*m = moment{at: at, isDate: true}
	} else if at, isTime := parseTime(text); isTime {
		*m = moment{at: at}
	} else if ago := parseLength(text); ago > 0 {
		*m = moment{ago: ago}
	} else {
		return errors.New("it is not a length of time such as 90m, 24h, 7d or 1w, a date such as 2026-03-01, " +
			"or a time such as 2026-03-01T09:00:00Z")
	}
	return nil
}

// parseTime reads RFC 3339, also with a space for its T, and without its seconds or its zone, which is then UTC.
// It takes no zone's name, which Go would mistake for UTC.
func parseTime(text string) (time.Time, bool) {
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, clock := range []string{"15:04:05", "15:04"} {
		for _, zone := range []string{"Z07:00", "Z0700", " Z07:00", " Z0700", ""} {
			if at, err := time.Parse(time.DateOnly+"T"+clock+zone, text); err == nil {
				return at, true
			}
		}
	}
	return time.Time{}, false
}

func (m *moment) resolve(now time.Time) time.Time {
	if m.ago > 0 {
		return now.Add(-m.ago)
	}
	return m.at
}

// parseLength reads Go's durations, and whole days or weeks. It returns 0 for anything else.
func parseLength(text string) time.Duration {
	for suffix, unit := range map[string]time.Duration{"d": day, "w": 7 * day} {
		if digits, found := strings.CutSuffix(text, suffix); found {
			// More bits could overflow a Duration.
			if count, err := strconv.ParseUint(digits, 10, 13); err == nil {
				return time.Duration(count) * unit
			}
		}
	}
	length, _ := time.ParseDuration(text)
	return length
}
