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

// A Reporter is the part of the report command that both programs share.
type Reporter struct {
	cmd    *cobra.Command
	output Output
	since  time.Duration
}

// NewReporter defines the command's flags.
func NewReporter(cmd *cobra.Command) *Reporter {
	r := &Reporter{cmd: cmd}
	r.output.Bind(cmd, "table", JSON)
	cmd.Flags().Func("since", "cover this `duration`, such as 90m, 24h or 7d; unset, all that is remembered", r.setSince)
	return r
}

func (r *Reporter) setSince(text string) error {
	length, err := time.ParseDuration(text)
	if count, inDays := strings.CutSuffix(text, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(count, 10, 16)
		length = time.Duration(days) * 24 * time.Hour
	}
	if err != nil || length <= 0 {
		return errors.New("it is not a length of time such as 90m, 24h or 7d")
	}
	r.since = length
	return nil
}

// Period returns the time that was asked for, which ends at this call.
func (r *Reporter) Period() cluster.Period { return cluster.Last(r.since, time.Now()) }

// Print writes the report, and returns ErrUnhealthy unless it is clean.
func (r *Reporter) Print(report cluster.Report) error {
	write := func(p *Page) {
		writeWitnesses(p, report.Nodes)
		writeRecords(p, report.Pods)
		writeGaps(p, report.Pods)
		p.Gap()
		p.Line("%s", conclusion(report))
	}
	return r.output.Print(r.cmd, Answer{Value: report, Write: write, Healthy: report.Clean})
}

func timestamp(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func writeWitnesses(p *Page, nodes []cluster.Witness) {
	p.Row("NODE", "VOUCHES SINCE", "NOTES")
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
	var flawed, unvouched, absences int
	for _, pod := range report.Pods {
		if pod.Flawed() {
			flawed++
		}
	}
	for _, node := range report.Nodes {
		absences += len(node.Absences)
		if node.Problem != "" {
			unvouched++
		}
	}
	pods := cluster.Count(len(report.Pods), "mesh pod")
	text := fmt.Sprintf("No gap was seen in %s, in the time that each node vouches for.", pods)
	if flawed > 0 {
		text = fmt.Sprintf("With a gap, or not known to be captured: %d of %s.", flawed, pods)
	}
	if unvouched > 0 {
		text += fmt.Sprintf(" %s cannot vouch for the whole period.", cluster.Count(unvouched, "node"))
	}
	if absences > 0 {
		text += " A gap that began and ended while no agent watched would not show."
	}
	return text
}
