package htmlreport

import (
	"cmp"
	"fmt"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

const (
	// mostLanes is how many pods of a namespace get a lane of their own.
	mostLanes = 12
	// leastWidth, in percent, keeps a gap of a millisecond visible in a month.
	leastWidth = 0.5
)

// A kind is what a bar stands for. It is also the bar's class in the style sheet.
type kind string

// The kinds, in the order of drawing, so that nothing hides a gap.
const (
	outside  kind = "outside"
	captured kind = "captured"
	exempt   kind = "exempt"
	unserved kind = "unserved"
	partly   kind = "partly"
	unknown  kind = "unknown"
	gap      kind = "gap"
)

// layers holds the times of each kind. Each span has both of its bounds.
type layers map[kind][]agentapi.Span

// A lane is one line of a timeline.
type lane struct {
	Label string
	Bars  []bar
}

// A bar's place is in percent of its lane.
type bar struct {
	Kind     kind
	X, Width string
	Title    string
}

// A tick is a label on the axis.
type tick struct{ X, Label string }

// An axis is the time that all timelines show.
type axis struct{ from, until time.Time }

func newAxis(report cluster.Report) axis {
	if !report.From.IsZero() {
		return axis{report.From, report.Until}
	}
	a := axis{report.Until.Add(-time.Minute), report.Until}
	for _, node := range report.Nodes {
		if !node.Since.IsZero() && node.Since.Before(a.from) {
			a.from = node.Since
		}
	}
	return a
}

// percent places a time on the axis, or at its nearer end.
func (a axis) percent(t time.Time) float64 {
	return min(max(100*t.Sub(a.from).Seconds()/a.until.Sub(a.from).Seconds(), 0), 100)
}

// ticks returns up to eight round times.
func (a axis) ticks() (ticks []tick) {
	const day, most = 24 * time.Hour, 8
	length := a.until.Sub(a.from)
	step, layout := (length/most/day+1)*day, "Jan 2"
	for _, shorter := range []time.Duration{
		12 * time.Hour, 6 * time.Hour, 3 * time.Hour, time.Hour, 15 * time.Minute, 5 * time.Minute, time.Minute,
	} {
		if length <= most*shorter {
			step, layout = shorter, "Jan 2 15:04"
		}
	}
	for t := a.from.Truncate(min(step, day)); t.Before(a.until); t = t.Add(step) {
		// A label at the very edge would be cut off.
		if x := a.percent(t); x > 4 && x < 96 {
			ticks = append(ticks, tick{fmt.Sprintf("%.2f%%", x), t.UTC().Format(layout)})
		}
	}
	return ticks
}

func (a axis) lane(label string, times layers) lane {
	l := lane{Label: label}
	// Bars that are less than a pixel apart are joined, which bounds the page's size.
	pixel := a.until.Sub(a.from) / 1000
	for _, k := range []kind{outside, captured, exempt, unserved, partly, unknown, gap} {
		for _, span := range cluster.Union(times[k], pixel) {
			x := min(a.percent(span.From), 100-leastWidth)
			l.Bars = append(l.Bars, bar{
				Kind: k, X: fmt.Sprintf("%.2f%%", x), Width: fmt.Sprintf("%.2f%%", max(a.percent(span.Until)-x, leastWidth)),
				Title: cli.Timestamp(span.From) + " to " + cli.Timestamp(span.Until),
			})
		}
	}
	return l
}

// omissionLane has the times that some node does not cover. Any namespace may have had a pod there.
func (a axis) omissionLane(report cluster.Report) lane {
	times := layers{}
	add := func(omissions []cluster.Omission) {
		for _, o := range omissions {
			if o.Fails {
				times.add(unknown, cmp.Or(o.From, a.from), cmp.Or(o.Until, a.until))
			} else if !o.From.IsZero() {
				times.add(partly, o.From, cmp.Or(o.Until, o.From))
			}
		}
	}
	add(report.NotCovered)
	for _, node := range report.Nodes {
		add(node.NotCovered)
	}
	return a.lane("Not covered, on some node", times)
}

func (l layers) add(k kind, from, until time.Time) {
	l[k] = append(l[k], agentapi.Span{From: from, Until: until})
}

func (l layers) addPod(pod cluster.PodRecord, a axis) {
	end := cmp.Or(pod.Left, a.until)
	for _, interval := range pod.Intervals {
		until := cmp.Or(interval.Until, end)
		switch {
		case interval.Outside:
			l.add(outside, interval.From, until)
		case interval.Unserved:
			l.add(unserved, interval.From, until)
		case interval.Cause == "":
			l.add(captured, interval.From, until)
		}
		if len(interval.Exemptions) > 0 {
			l.add(exempt, interval.From, until)
		}
	}
	// An older agent sends no intervals.
	if len(pod.Intervals) == 0 && !pod.CapturedSince.IsZero() {
		l.add(captured, pod.CapturedSince, end)
	}
	for _, g := range pod.Gaps {
		l.add(gap, cmp.Or(g.LastGood, g.Noticed), cmp.Or(g.Ended, end))
	}
	if pod.HasFault() && len(pod.Gaps) == 0 {
		l.add(unknown, a.from, end)
	}
}
