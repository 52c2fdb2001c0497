package cli

import (
	"strings"
	"testing"
)

func TestThePeriodIsReadAsPeopleWriteIt(t *testing.T) {
	for flags, c := range map[string]struct {
		status int
		says   string
	}{
		"--since 2026-01-03 --until 2026-01-03": {0, `"from": "2026-01-03T00:00:00Z", "until": "2026-01-04T00:00:00Z"`},
		"--since 2026-01-03T09:00:00+02:00":     {0, `"from": "2026-01-03T09:00:00+02:00"`},
		"--since 2026-01-03T09:00":              {0, `"from": "2026-01-03T09:00:00Z"`},
		"--since 2026-01-03_09:00:05":           {0, `"from": "2026-01-03T09:00:05Z"`},
		"--since 2026-01-03_09:00:00+02:00":     {0, `"from": "2026-01-03T09:00:00+02:00"`},
		"--since 2026-01-03t09:00:00z":          {0, `"from": "2026-01-03T09:00:00Z"`},
		"--since 2026-01-03T09:00:00-0500":      {0, `"from": "2026-01-03T09:00:00-05:00"`},
		"--since 2026-01-03_09:00_EST":          {2, "a date such as"},
		"--since 1w --until 90m":                {0, `"clean": true`},
		"--since 7d --until 2999-01-01":         {0, `"clean": true`},
		"--since 1d --until 2d":                 {2, "before --until"},
		"--since 2999-01-01":                    {2, "must be in the past"},
		"--since 2026-02-30":                    {2, "a date such as"},
		"--since 99999w":                        {2, "not a length of time"},
		"--until -1h":                           {2, "not a length of time"},
	} {
		args := strings.Fields("report -o json " + flags)
		for i, arg := range args {
			args[i] = strings.ReplaceAll(arg, "_", " ")
		}
		out, status := onNode(replyAbout(cart), nil, args...)
		if status != c.status {
			t.Errorf("%s gives the status %d:\n%s", flags, status, out)
		}
		expectWords(t, out, c.says)
	}
}
