package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"istio-cni/pkg/cli/cluster"
)

// ReportResult presents a report, which is healthy only if it is clean.
func ReportResult(report cluster.Report) Result {
	write := func(p *Page) {
		p.Table(NodeTable(report.Nodes))
		p.Table(NamespaceTable(report.Namespaces))
		p.Table(PodTable(report.Pods))
		p.Table(GapTable(report.Pods))
		p.Table(ExemptionTable(report.Pods))
		p.Table(OutageTable(report.Nodes))
		p.Table(OmissionTable(report))
		p.Gap()
		for _, sentence := range Conclusion(report) {
			p.Line("%s", sentence)
		}
		p.Line("%s", resultLine(report))
	}
	documents := map[string]func(io.Writer) error{CSV: func(w io.Writer) error { return writeCSV(w, report) }}
	return Result{Value: report, Write: write, Documents: documents, Healthy: report.Clean}
}

func resultLine(report cluster.Report) string {
	from := Timestamp(report.From)
	if report.From.IsZero() {
		from = "the start of each node's history"
	}
	return fmt.Sprintf("Result: %s, from %s until %s.", strings.ToLower(Verdict(report)), from, Timestamp(report.Until))
}

// Verdict sums a report up in a few words.
func Verdict(report cluster.Report) string {
	switch {
	case !report.Clean:
		return "Not clean"
	case report.MeshPods == 0:
		return "No mesh pods"
	case len(OmissionTable(report).Rows) > 0:
		return "Clean, in what it covers"
	}
	return "Clean"
}

// Timestamp spells a time in UTC, and the zero time as a dash.
func Timestamp(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

// NodeTable says when each node's history starts.
func NodeTable(nodes []cluster.Coverage) Table {
	t := Table{Head: []string{"Node", "History since", "Notes"}}
	for _, node := range nodes {
		t.add(node.Name, Timestamp(node.Since), nodeNotes(node))
	}
	return t
}

func nodeNotes(node cluster.Coverage) string {
	var notes []string
	if node.Gone {
		notes = append(notes, "gone")
	}
	if !node.StoredUntil.IsZero() {
		notes = append(notes, "as stored at "+Timestamp(node.StoredUntil))
	}
	if node.Problem != "" {
		notes = append(notes, node.Problem)
	}
	return strings.Join(append(notes, node.Caveats...), "; ")
}

// NamespaceTable counts each namespace's pods.
func NamespaceTable(namespaces []cluster.NamespaceRecord) Table {
	t := Table{Head: []string{"Namespace", "Mesh pods", "Never in the mesh", "Notes"}}
	for _, namespace := range namespaces {
		t.add(namespace.Name, namespace.MeshPods, namespace.OutsidePods, CountedNotes(namespace))
	}
	return t
}

// CountedNotes describes a namespace's mesh pods that are not listed.
func CountedNotes(namespace cluster.NamespaceRecord) string {
	if namespace.CountedPods == 0 {
		return ""
	}
	text := cluster.Count(namespace.CountedPods, "mesh pod") + " with no incident, counted and not listed"
	for _, exemption := range namespace.Exemptions {
		text += "; exempt in some: " + exemption
	}
	return text
}

// PodTable has a row for each pod.
func PodTable(pods []cluster.PodRecord) Table {
	t := Table{Head: []string{"Pod", "Node", "Mode", "State", "Captured since", "Gaps", "Notes"}}
	for _, pod := range pods {
		t.add(pod.Namespace+"/"+pod.Name, pod.Node, pod.Mode, podState(pod), Timestamp(pod.CapturedSince),
			len(pod.Gaps)+pod.EarlierGaps, podNotes(pod))
	}
	return t
}

func podState(pod cluster.PodRecord) string {
	if !pod.Left.IsZero() {
		return "ended"
	}
	return cmp.Or(string(pod.State), "-")
}

func podNotes(pod cluster.PodRecord) string {
	var notes []string
	switch {
	case !pod.Left.IsZero():
		notes = append(notes, "last seen at "+Timestamp(pod.Left))
	case pod.Problem != "":
		notes = append(notes, pod.Problem)
	}
	if joined := pod.Joined(); !joined.IsZero() {
		notes = append(notes, "ran outside the mesh until "+Timestamp(joined))
	}
	if pod.EarlierGaps > 0 {
		notes = append(notes, "no details are kept of "+cluster.Count(pod.EarlierGaps, "earlier gap"))
	}
	return strings.Join(append(notes, qualifications(pod.PodStatus)...), "; ")
}

// GapTable has a row for each gap.
func GapTable(pods []cluster.PodRecord) Table {
	t := Table{Head: []string{"Gap in", "Cause", "Noticed", "Ended", "At least", "At most"}}
	for _, pod := range pods {
		for _, gap := range pod.Gaps {
			atMost := "unknown"
			if gap.AtMostSeconds != nil {
				atMost = cluster.Seconds(*gap.AtMostSeconds)
			}
			t.add(pod.Namespace+"/"+pod.Name, gap.Cause, Timestamp(gap.Noticed), Timestamp(gap.Ended),
				cluster.Seconds(gap.AtLeastSeconds), atMost)
		}
	}
	return t
}

// ExemptionTable has a row for each exemption that came or went.
func ExemptionTable(pods []cluster.PodRecord) Table {
	t := Table{Head: []string{"Exemption in", "From", "Until", "Traffic"}}
	for _, pod := range pods {
		for _, exemption := range pod.ExemptionChanges {
			t.add(pod.Namespace+"/"+pod.Name, Timestamp(exemption.From), Timestamp(exemption.Until), exemption.Traffic)
		}
	}
	return t
}

// OutageTable has a row for each time without ztunnel.
func OutageTable(nodes []cluster.Coverage) Table {
	t := Table{Head: []string{"No ztunnel on", "From", "Until", "Length"}}
	for _, node := range nodes {
		for _, outage := range node.Outages {
			t.add(node.Name, Timestamp(outage.From), Timestamp(outage.Until), cluster.Seconds(outage.Seconds))
		}
	}
	return t
}

// OmissionTable has a row for each thing that the report does not cover, and starts with those that fail it.
func OmissionTable(report cluster.Report) Table {
	t := Table{Head: []string{"Not covered", "From", "Until", "Fails", "Why"}}
	add := func(place string, omissions []cluster.Omission, fails bool) {
		for _, omission := range omissions {
			if omission.Fails == fails {
				t.add(place, Timestamp(omission.From), Timestamp(omission.Until), yesOrNo(fails), omission.Why)
			}
		}
	}
	for _, fails := range []bool{true, false} {
		add("(cluster)", report.NotCovered, fails)
		for _, node := range report.Nodes {
			add(node.Name, node.NotCovered, fails)
		}
	}
	return t
}

func yesOrNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}

// Conclusion sums a report up in a few sentences.
func Conclusion(report cluster.Report) []string {
	var faulty, joined, changes, uncovered, outages int
	omissions := len(report.NotCovered)
	for _, pod := range report.Pods {
		changes += len(pod.ExemptionChanges)
		if pod.HasFault() {
			faulty++
		}
		if !pod.Joined().IsZero() {
			joined++
		}
	}
	for _, node := range report.Nodes {
		omissions += len(node.NotCovered)
		outages += len(node.Outages)
		if node.Problem != "" {
			uncovered++
		}
	}
	pods := cluster.Count(report.MeshPods, "mesh pod")
	verdict := fmt.Sprintf("No gap was seen in %s, in the time that each node's history covers.", pods)
	switch {
	case faulty > 0:
		verdict = fmt.Sprintf("With a gap, or not known to be captured: %d of %s.", faulty, pods)
	case report.MeshPods == 0:
		verdict = "No mesh pod was found in what was asked about, so this is no evidence that anything was captured."
	}
	sentences := []string{verdict}
	add := func(format string, args ...any) { sentences = append(sentences, fmt.Sprintf(format, args...)) }
	if report.OutsidePods > 0 {
		add("Never in the mesh: %s.", cluster.Count(report.OutsidePods, "pod"))
	}
	if joined > 0 {
		add("Ran outside the mesh before they joined it: %s.", cluster.Count(joined, "pod"))
	}
	if changes > 0 {
		add("Exemptions that came or went: %d.", changes)
	}
	if outages > 0 {
		add("Outages of ztunnel, in which traffic stopped and none leaked: %d.", outages)
	}
	if uncovered > 0 {
		add("The history of %s does not cover the whole period.", cluster.Count(uncovered, "node"))
	}
	if slices.ContainsFunc(report.NotCovered, func(o cluster.Omission) bool { return o.Fails }) {
		add("Histories of nodes that have gone are missing.")
	}
	if omissions > 0 {
		add("The report does not cover %s, in which a gap would not show.", cluster.Count(omissions, "listed item"))
	}
	return sentences
}
