package cluster

import (
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
)

// Period is the time that a report covers. From may be zero.
type Period struct {
	From, Until time.Time
	// Past says that the period ended before now. Otherwise it takes in the present state, and all that a node
	// dates after Until, since that node's clock may be ahead of ours.
	Past bool
}

// Last returns the period of this length that ends now. A length of 0 leaves its start open.
func Last(length time.Duration, now time.Time) Period {
	if length == 0 {
		return Period{Until: now}
	}
	return Period{From: now.Add(-length), Until: now}
}

// byClock starts a period that ends now earlier by as much as a node's clock is behind ours. The node has just read
// now from that clock, unless its agent is too old to say.
func (p Period) byClock(now time.Time) Period {
	if !p.Past && !p.From.IsZero() && !now.IsZero() && now.Before(p.Until) {
		p.From = p.From.Add(now.Sub(p.Until))
	}
	return p
}

// clockLead returns how far a node's clock is ahead of ours, given what the node has just read from it. A lead of up
// to joinTime may be only the time that the node took to answer, so it counts as none.
func (p Period) clockLead(now time.Time) time.Duration {
	if lead := now.Sub(p.Until); !p.Past && lead > joinTime {
		return lead
	}
	return 0
}

// endsBefore reports whether the period was over at a time.
func (p Period) endsBefore(t time.Time) bool { return p.Past && p.Until.Before(t) }

// overlaps reports whether any of a stretch of time is in the period. A zero bound leaves that side open.
func (p Period) overlaps(from, until time.Time) bool {
	return !p.endsBefore(from) && (until.IsZero() || !until.Before(p.From))
}

// Union returns the fewest spans that cover the same time, in order. Each span must have ended. Those that are no
// further apart than slack are joined. It reuses the slice.
func Union(spans []agentapi.Span, slack time.Duration) []agentapi.Span {
	slices.SortFunc(spans, func(a, b agentapi.Span) int { return a.From.Compare(b.From) })
	joined := spans[:0]
	for _, span := range spans {
		if last := len(joined) - 1; last >= 0 && !span.From.After(joined[last].Until.Add(slack)) {
			joined[last] = joined[last].Join(span)
		} else {
			joined = append(joined, span)
		}
	}
	return joined
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
