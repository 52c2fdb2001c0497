package cli

import (
	"cmp"
	"encoding/csv"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"

	"istio-cni/pkg/cli/cluster"
)

// CSV is the output format that holds a whole report in one table.
const CSV = "csv"

var csvHead = []string{
	"record", "fails", "node", "namespace", "pod", "mode", "state", "from", "until", "atLeastSeconds", "atMostSeconds",
	"count", "detail",
}

// A csvRow is one line, in the order of csvHead. Each kind of record fills the cells that apply to it.
type csvRow struct {
	record                            string
	fails                             bool
	node, namespace, pod, mode, state string
	from, until                       time.Time
	atLeast, atMost                   *float64
	count, detail                     string
}

// formulaStart matches where a spreadsheet would begin a formula. In some locales it splits lines at semicolons.
var formulaStart = regexp.MustCompile(`(^|;)([\s\pZ"]*[-=+@])`)

func (r csvRow) cells() []string {
	cells := []string{
		r.record, yesOrNo(r.fails), r.node, r.namespace, r.pod, r.mode, r.state, csvTime(r.from), csvTime(r.until),
		csvNumber(r.atLeast), csvNumber(r.atMost), r.count, r.detail,
	}
	for i, cell := range cells {
		cells[i] = formulaStart.ReplaceAllString(EscapeLine(cell), "$1'$2")
	}
	return cells
}

func csvTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return Timestamp(t)
}

func csvNumber(number *float64) string {
	if number == nil {
		return ""
	}
	return strconv.FormatFloat(*number, 'f', 3, 64)
}

func writeCSV(w io.Writer, report cluster.Report) error {
	out := csv.NewWriter(w)
	// The writer keeps its first error for the end.
	_ = out.Write(csvHead)
	write := func(row csvRow) { _ = out.Write(row.cells()) }
	writeOmissions := func(node string, omissions []cluster.Omission) {
		for _, o := range omissions {
			write(csvRow{record: "not-covered", fails: o.Fails, node: node, from: o.From, until: o.Until, detail: o.Why})
		}
	}

	write(csvRow{
		record: "report", fails: !report.Clean, namespace: string(report.Scope), from: report.From, until: report.Until,
		count: strconv.Itoa(report.MeshPods), detail: strings.Join(Conclusion(report), " "),
	})
	writeOmissions("", report.NotCovered)
	for _, node := range report.Nodes {
		write(csvRow{
			record: "node", fails: node.Problem != "", node: node.Name, from: node.Since, until: node.StoredUntil,
			detail: nodeNotes(node),
		})
		writeOmissions(node.Name, node.NotCovered)
		for _, o := range node.Outages {
			write(csvRow{record: "outage", node: node.Name, from: o.From, until: o.Until, atLeast: &o.Seconds})
		}
	}
	for _, n := range report.Namespaces {
		write(csvRow{record: "mesh-pods", namespace: n.Name, count: strconv.Itoa(n.MeshPods), detail: CountedNotes(n)})
		write(csvRow{record: "outside-pods", namespace: n.Name, count: strconv.Itoa(n.OutsidePods)})
	}
	for _, pod := range report.Pods {
		for _, row := range podRows(pod) {
			row.node, row.namespace, row.pod, row.mode = pod.Node, pod.Namespace, pod.Name, string(pod.Mode)
			write(row)
		}
	}
	out.Flush()
	return out.Error()
}

func podRows(pod cluster.PodRecord) []csvRow {
	rows := []csvRow{{
		record: "pod", fails: pod.HasFault(), state: podState(pod), from: pod.CapturedSince, until: pod.Left,
		count: strconv.Itoa(len(pod.Gaps) + pod.EarlierGaps), detail: podNotes(pod),
	}}
	for _, gap := range pod.Gaps {
		rows = append(rows, csvRow{
			record: "gap", fails: true, from: gap.Noticed, until: cmp.Or(gap.Ended, pod.Left),
			atLeast: &gap.AtLeastSeconds, atMost: gap.AtMostSeconds, detail: string(gap.Cause),
		})
	}
	for _, e := range pod.ExemptionChanges {
		rows = append(rows, csvRow{record: "exemption", from: e.From, until: e.Until, detail: e.Traffic})
	}
	return rows
}
