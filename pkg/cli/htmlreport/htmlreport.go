// Package htmlreport writes a report as one HTML page, which has no script and loads nothing.
//
// It is apart from package cli so that the agent's binary links no template engine.
package htmlreport

import (
	_ "embed"
	"html/template"
	"io"
	"regexp"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli"
	"istio-cni/pkg/cli/cluster"
)

// Format is the value of -o.
const Format = "html"

// shortTable is the most rows that a table shows before the reader opens it.
const shortTable = 25

//go:embed page.html
var pageText string

// A page is all that the template shows.
type page struct {
	cluster.Report
	Version    string
	Verdict    string
	Conclusion []string
	Ticks      []tick
	Sections   []section
	// Outside has the namespaces with no mesh pod.
	Omissions, Outages, Outside, NodeTable cli.Table
}

// A section is one namespace's part.
type section struct {
	cluster.NamespaceRecord
	Faulty int
	Notes  string
	Lanes  []lane
	// Undrawn counts the pods with an incident that have no lane of their own.
	Undrawn                int
	Gaps, Changes, PodList cli.Table
}

// A fold is a table that the reader can open and close.
type fold struct {
	Title string
	Open  bool
	cli.Table
}

var timestamp = regexp.MustCompile(`(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)Z`)

// text spells out control characters, and eases the reading of times. The template escapes markup.
func text(s string) string { return timestamp.ReplaceAllString(cli.EscapeLine(s), "$1 $2") }

// Write writes the page.
func Write(w io.Writer, report cluster.Report) error {
	layout, err := template.New("page").Funcs(template.FuncMap{
		"text": text, "time": cli.Timestamp, "count": cluster.Count,
		"fold": func(title string, open bool, t cli.Table) fold {
			return fold{Title: title, Open: open && len(t.Rows) <= shortTable, Table: t}
		},
	}).Parse(pageText)
	if err != nil {
		return err
	}
	return layout.Execute(w, newPage(report))
}

func newPage(report cluster.Report) page {
	axis := newAxis(report)
	p := page{
		Report: report, Version: agentapi.Version, Ticks: axis.ticks(),
		Verdict: cli.Verdict(report), Conclusion: cli.Conclusion(report),
		Omissions: cli.OmissionTable(report), Outages: cli.OutageTable(report.Nodes), NodeTable: cli.NodeTable(report.Nodes),
	}
	byNamespace := map[string][]cluster.PodRecord{}
	for _, pod := range report.Pods {
		byNamespace[pod.Namespace] = append(byNamespace[pod.Namespace], pod)
	}
	omitted := axis.omissionLane(report)
	var outside []cluster.NamespaceRecord
	for _, namespace := range report.Namespaces {
		if namespace.MeshPods == 0 {
			outside = append(outside, namespace)
			continue
		}
		s := newSection(namespace, byNamespace[namespace.Name], axis)
		if len(omitted.Bars) > 0 {
			s.Lanes = append(s.Lanes, omitted)
		}
		p.Sections = append(p.Sections, s)
	}
	p.Outside = cli.NamespaceTable(outside)
	// Namespaces with a fault come first.
	slices.SortStableFunc(p.Sections, func(a, b section) int { return min(b.Faulty, 1) - min(a.Faulty, 1) })
	return p
}

func newSection(namespace cluster.NamespaceRecord, pods []cluster.PodRecord, axis axis) section {
	s := section{
		NamespaceRecord: namespace, Notes: cli.CountedNotes(namespace),
		Gaps: cli.GapTable(pods), Changes: cli.ExemptionTable(pods), PodList: cli.PodTable(pods),
	}
	all := layers{captured: slices.Clone(namespace.Counted)}
	var faulty, exempted []cluster.PodRecord
	for _, pod := range pods {
		all.addPod(pod, axis)
		if pod.HasFault() {
			faulty = append(faulty, pod)
		} else if len(pod.ExemptionChanges) > 0 {
			exempted = append(exempted, pod)
		}
	}
	s.Faulty, s.Lanes = len(faulty), []lane{axis.lane("All mesh pods", all)}
	drawn := slices.Concat(faulty, exempted)
	s.Undrawn = max(len(drawn)-mostLanes, 0)
	for _, pod := range drawn[:len(drawn)-s.Undrawn] {
		own := layers{}
		own.addPod(pod, axis)
		s.Lanes = append(s.Lanes, axis.lane(pod.Name, own))
	}
	return s
}
