package history

import (
	"cmp"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
)

// The limits of the history on the node. The copy in the API server has a limit in bytes besides.
const (
	maxIntervals = 40
	maxEndedPods = 512
	maxCounts    = 4096
	maxSpans     = 256
	// expirySlack keeps a little more than the retention, so that a report on just that long is covered.
	expirySlack = time.Hour
)

// isPlain reports that a count says all that an auditor needs of a pod: it had no gap, and nothing about its
// capture changed. Its outages are kept for the node as a whole.
func isPlain(intervals []agentapi.Interval) bool {
	return len(intervals) > 0 && !slices.ContainsFunc(intervals, func(i agentapi.Interval) bool {
		return i.Cause != "" || i.Outside != intervals[0].Outside || !slices.Equal(i.Exemptions, intervals[0].Exemptions)
	})
}

// addEnded puts a pod that has ended into a history. It leaves the pod's own intervals as they are.
func addEnded(h *agentapi.History, pod agentapi.PodHistory, end time.Time) {
	pod.Intervals = slices.Clone(pod.Intervals)
	if last := openInterval(&pod); last != nil {
		end = later(end, last.From)
		last.Until = end
	}
	pod.Left = end
	h.Outages = addOutages(h.Outages, pod.Intervals)
	if isPlain(pod.Intervals) {
		addCount(h, pod, end)
	} else if len(pod.Intervals) > 0 {
		h.Pods = append(h.Pods, pod)
	}
}

// addCount counts a pod that had no gap, under every exemption that it ever had. end is zero if it still runs.
func addCount(h *agentapi.History, pod agentapi.PodHistory, end time.Time) {
	count := agentapi.Count{Namespace: pod.Namespace, Span: spanOf(pod), Outside: 1}
	count.Until = end
	for _, i := range pod.Intervals {
		count.Exemptions = union(count.Exemptions, i.Exemptions)
		if !i.Outside {
			count.Captured, count.Outside = 1, 0
		}
	}
	day := func(t time.Time) time.Time { return t.Truncate(24 * time.Hour) }
	for i := len(h.Counts) - 1; i >= 0; i-- {
		same := &h.Counts[i]
		if same.Namespace == count.Namespace && day(same.Until).Equal(day(end)) &&
			slices.Equal(same.Exemptions, count.Exemptions) {
			same.Span = same.Join(count.Span)
			same.Captured, same.Outside = same.Captured+count.Captured, same.Outside+count.Outside
			return
		}
	}
	h.Counts = append(h.Counts, count)
}

// spanOf covers all of a pod's intervals, from the earliest that any can have begun.
func spanOf(pod agentapi.PodHistory) (span agentapi.Span) {
	for _, i := range pod.Intervals {
		span = span.Join(agentapi.Span{From: cmp.Or(i.Earliest, i.From), Until: i.Until})
	}
	return span
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// addOutages returns the node's outages with those of one pod, in order and without overlaps.
func addOutages(outages []agentapi.Span, intervals []agentapi.Interval) []agentapi.Span {
	before := len(outages)
	for _, i := range intervals {
		if i.Unserved {
			outages = append(outages, i.Span)
		}
	}
	if len(outages) == before {
		return outages
	}
	return joinSpans(outages)
}

// joinSpans sorts spans, and joins those that overlap. Beyond the limit it also joins the oldest.
func joinSpans(spans []agentapi.Span) (joined []agentapi.Span) {
	slices.SortFunc(spans, func(a, b agentapi.Span) int { return a.From.Compare(b.From) })
	for i, span := range spans {
		last := len(joined) - 1
		if last >= 0 && (joined[last].Until.IsZero() || !span.From.After(joined[last].Until) || len(spans)-i >= maxSpans) {
			joined[last] = joined[last].Join(span)
		} else {
			joined = append(joined, span)
		}
	}
	return joined
}

// limitIntervals joins the two neighbours that together are shortest. The joined interval has the gaps and
// exemptions of both, so it still covers each. It is an outage only if both were.
func limitIntervals(pod *agentapi.PodHistory) {
	if len(pod.Intervals) <= maxIntervals {
		return
	}
	// The last interval is still open.
	closed, at := pod.Intervals[:len(pod.Intervals)-1], 0
	length := func(i int) time.Duration { return closed[i+1].Until.Sub(closed[i].From) }
	for i := range len(closed) - 1 {
		if length(i) < length(at) {
			at = i
		}
	}
	first, second := closed[at], closed[at+1]
	joined := agentapi.Interval{Span: first.Join(second.Span), Condition: agentapi.Condition{
		Outside:    first.Outside || second.Outside,
		Cause:      cmp.Or(first.Cause, second.Cause),
		Exemptions: union(first.Exemptions, second.Exemptions),
		Unserved:   first.Unserved && second.Unserved,
	}}
	joined.Earliest = spanOf(agentapi.PodHistory{Intervals: closed[at : at+2]}).From
	if joined.Cause != "" {
		// The gap is no longer known to have lasted all that time.
		joined.From = joined.Until
	}
	if first.Cause != "" && second.Cause != "" {
		pod.EarlierGaps++
	}
	pod.Intervals = slices.Replace(pod.Intervals, at, at+2, joined)
}

// limitCounts keeps the number of ended pods and of counts within their limits.
func limitCounts(h *agentapi.History) {
	if len(h.Pods) > maxEndedPods && !countOldPods(h) {
		dropOldPods(h)
	}
	if len(h.Counts) > maxCounts && !dropOldCounts(h, false) {
		dropOldCounts(h, true)
	}
}

// shrink makes a history smaller, and reports whether it could. Evidence of gaps goes last, so that ordinary churn
// cannot push it out.
func shrink(h *agentapi.History) bool {
	return countOldPods(h) || dropOldCounts(h, false) || dropOldCounts(h, true) || dropOldPods(h)
}

// takeOlderHalf removes, from items that are in the order of their ends, the older half of those that match.
func takeOlderHalf[T any](items *[]T, matches func(T) bool) (taken []T) {
	matching := 0
	for _, item := range *items {
		if matches(item) {
			matching++
		}
	}
	*items = slices.DeleteFunc(*items, func(item T) bool {
		take := 2*len(taken) < matching && matches(item)
		if take {
			taken = append(taken, item)
		}
		return take
	})
	return taken
}

// countOldPods turns ended pods that had no gap into counts.
func countOldPods(h *agentapi.History) bool {
	taken := takeOlderHalf(&h.Pods, func(pod agentapi.PodHistory) bool { return agentapi.GapsOf(pod.Intervals) == nil })
	for _, pod := range taken {
		addCount(h, pod, pod.Left)
	}
	return taken != nil
}

// dropOldCounts drops counts either with exemptions or without. Only the former leave a time that is not covered.
func dropOldCounts(h *agentapi.History, exempt bool) bool {
	taken := takeOlderHalf(&h.Counts, func(c agentapi.Count) bool { return len(c.Exemptions) > 0 == exempt })
	for _, count := range taken {
		h.CountsSince = later(h.CountsSince, count.Until)
		if exempt {
			h.Dropped = h.Dropped.Join(count.Span)
		}
	}
	return taken != nil
}

func dropOldPods(h *agentapi.History) bool {
	taken := takeOlderHalf(&h.Pods, func(agentapi.PodHistory) bool { return true })
	for _, pod := range taken {
		h.Dropped = h.Dropped.Join(spanOf(pod))
	}
	return taken != nil
}

// addAbsence drops the oldest absence beyond the limit. The history then covers nothing before that one's end.
func addAbsence(h *agentapi.History, from, until time.Time) {
	if from.After(until) {
		// The clock has been set back.
		from = until
	}
	h.Absences = append(h.Absences, agentapi.Span{From: from, Until: until})
	if len(h.Absences) > maxSpans {
		h.Since = later(h.Since, h.Absences[0].Until)
		h.Absences = slices.Delete(h.Absences, 0, 1)
	}
}

// expire drops what is older than the retention, about once an hour.
func (l *Log) expire(now time.Time) {
	cutoff := now.Add(-l.retention - expirySlack)
	if l.past.Since.After(cutoff.Add(-expirySlack)) {
		return
	}
	isOld := func(s agentapi.Span) bool { return !s.Until.IsZero() && s.Until.Before(cutoff) }
	h := &l.past
	// A start from before the boot gets no monotonic reading. It would move back over what a wrong clock has expired.
	h.Since, l.unsaved = h.Since.Add(cutoff.Sub(h.Since)), true
	h.Absences, h.Outages = slices.DeleteFunc(h.Absences, isOld), slices.DeleteFunc(h.Outages, isOld)
	h.Counts = slices.DeleteFunc(h.Counts, func(c agentapi.Count) bool { return isOld(c.Span) })
	h.Pods = slices.DeleteFunc(h.Pods, func(p agentapi.PodHistory) bool { return p.Left.Before(cutoff) })
	h.Restarts = slices.DeleteFunc(slices.Clone(h.Restarts), cutoff.After)
	if isOld(h.Dropped) {
		h.Dropped = agentapi.Span{}
	}
	for _, pod := range l.running {
		pod.Intervals = slices.DeleteFunc(pod.Intervals, func(i agentapi.Interval) bool { return isOld(i.Span) })
	}
}
