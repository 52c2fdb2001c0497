package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"istio-cni/pkg/cli/cluster"
)

// BindSince defines --since. The function that it returns gives the period that was asked for, ending at that call.
func BindSince(cmd *cobra.Command) func() cluster.Period {
	var since time.Duration
	const usage = "cover this `duration`, such as 90m, 24h or 7d; unset, all that is remembered"
	cmd.Flags().Func("since", usage, func(text string) (err error) {
		since, err = parseSince(text)
		return err
	})
	return func() cluster.Period { return cluster.Last(since, time.Now()) }
}

func parseSince(text string) (time.Duration, error) {
	length, err := time.ParseDuration(text)
	if count, inDays := strings.CutSuffix(text, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(count, 10, 16)
		length = time.Duration(days) * 24 * time.Hour
	}
	if err != nil || length <= 0 {
		return 0, errors.New("it is not a length of time such as 90m, 24h or 7d")
	}
	return length, nil
}

// ReportResult presents a report, which is healthy only if it is clean.
func ReportResult(report cluster.Report) Result {
	write := func(p *Page) {
		writeCoverage(p, report.Nodes)
		writeRecords(p, report.Pods)
		writeGaps(p, report.Pods)
		p.Gap()
		p.Line("%s", conclusion(report))
	}
	return Result{Value: report, Write: write, Healthy: report.Clean}
}

func timestamp(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func writeCoverage(p *Page, nodes []cluster.Coverage) {
	p.Row("NODE", "HISTORY SINCE", "NOTES")
	for _, node := range nodes {
		var notes []string
		if node.Problem != "" {
			notes = append(notes, node.Problem)
		}
		notes = append(notes, node.Caveats...)
		for _, absence := range node.Absences {
			length := seconds(absence.Until.Sub(absence.From).Seconds())
			notes = append(notes, fmt.Sprintf("no agent watched for %s from %s", length, timestamp(absence.From)))
		}
		p.Row(node.Name, timestamp(node.Since), strings.Join(notes, "; "))
	}
}

func writeRecords(p *Page, pods []cluster.PodRecord) {
	if len(pods) == 0 {
		return
	}
	p.Gap()
	p.Row("POD", "NODE", "MODE", "STATE", "CAPTURED SINCE", "GAPS", "NOTES")
	for _, pod := range pods {
		state := string(pod.State)
		var notes []string
		switch {
		case !pod.Left.IsZero():
			state = "left"
			notes = append(notes, "left at "+timestamp(pod.Left))
		case pod.Problem != "":
			notes = append(notes, pod.Problem)
		}
		if pod.EarlierGaps > 0 {
			notes = append(notes, "no details are kept of "+cluster.Count(pod.EarlierGaps, "earlier gap"))
		}
		notes = append(notes, qualifications(pod.PodStatus)...)
		p.Row(pod.Namespace+"/"+pod.Name, pod.Node, pod.Mode, state, timestamp(pod.CapturedSince),
			len(pod.Gaps)+pod.EarlierGaps, strings.Join(notes, "; "))
	}
}

func writeGaps(p *Page, pods []cluster.PodRecord) {
	if !slices.ContainsFunc(pods, func(pod cluster.PodRecord) bool { return len(pod.Gaps) > 0 }) {
		return
	}
	p.Gap()
	p.Row("GAP IN", "CAUSE", "NOTICED", "ENDED", "AT LEAST", "AT MOST")
	for _, pod := range pods {
		for _, gap := range pod.Gaps {
			atMost := "unknown"
			if gap.AtMostSeconds != nil {
				atMost = seconds(*gap.AtMostSeconds)
			}
			p.Row(pod.Namespace+"/"+pod.Name, gap.Cause, timestamp(gap.Noticed), timestamp(gap.Ended),
				seconds(gap.AtLeastSeconds), atMost)
		}
	}
}

// seconds spells a length with as much precision as its size deserves.
func seconds(count float64) string {
	length := time.Duration(count * float64(time.Second))
	switch {
	case length >= time.Minute:
		return length.Round(time.Second).String()
	case length >= 10*time.Millisecond:
		return length.Round(time.Millisecond).String()
	}
	return fmt.Sprintf("%.1fms", count*1000)
}

func conclusion(report cluster.Report) string {
	var faulty, uncovered, absences int
	for _, pod := range report.Pods {
		if pod.HasFault() {
			faulty++
		}
	}
	for _, node := range report.Nodes {
		absences += len(node.Absences)
		if node.Problem != "" {
			uncovered++
		}
	}
	pods := cluster.Count(len(report.Pods), "mesh pod")
	text := fmt.Sprintf("No gap was seen in %s, in the time that each node's history covers.", pods)
	if faulty > 0 {
		text = fmt.Sprintf("With a gap, or not known to be captured: %d of %s.", faulty, pods)
	}
	if uncovered > 0 {
		text += fmt.Sprintf(" The history of %s does not cover the whole period.", cluster.Count(uncovered, "node"))
	}
	if absences > 0 {
		text += " A gap that began and ended while no agent watched would not show."
	}
	return text
}
