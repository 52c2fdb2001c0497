package fleet

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
)

// hour is a time in hours after noon.
func hour(n float64) time.Time { return noon.Add(time.Duration(n * float64(time.Hour))) }

func hours(from, until float64) agentapi.Span {
	return agentapi.Span{From: hour(from), Until: hour(until)}
}

// tenHours asks about the time from hour(10) to hour(20).
const tenHours = "report --since 2026-01-02T22:00:00Z --until 2026-01-03T08:00:00Z"

// podWith returns a pod that is captured from noon on, but for a time in which it is in this condition.
func podWith(name string, span agentapi.Span, condition agentapi.Condition) agentapi.PodHistory {
	pod := agentapi.PodHistory{PodStatus: captured(name).PodStatus, CapturedSince: span.Until}
	pod.UID = name
	pod.Intervals = []agentapi.Interval{
		{Earliest: noon, Span: agentapi.Span{From: noon, Until: span.From}},
		{Earliest: span.From.Add(-time.Second), Span: span, Condition: condition},
		{Earliest: span.Until, Span: agentapi.Span{From: span.Until}},
	}
	pod.Gaps = agentapi.GapsOf(pod.Intervals)
	return pod
}

// store ends each pod, as an agent does in the history that it stores.
func (w world) store(history agentapi.History) {
	history.Pods = slices.Clone(history.Pods)
	for i := range history.Pods {
		history.Pods[i].Left = history.Until
	}
	object, err := nodehistory.New(history)
	if err != nil {
		w.t.Fatal(err)
	}
	text, _ := json.Marshal(object)
	w.Add(nodehistory.Resource, string(text))
}

func remembering(history agentapi.History) http.Handler {
	text, _ := json.Marshal(agentapi.Reply{History: &history})
	return saying(string(text))
}

func TestWhatFailsAReportAndWhatIsOnlyNamed(t *testing.T) {
	type history = agentapi.History
	left := agentapi.Condition{Cause: agentapi.GapLeft}
	exempt := agentapi.Condition{Exemptions: []string{"port 80"}}
	pod := func(span agentapi.Span, c agentapi.Condition) func(world, *history) {
		return func(_ world, h *history) { h.Pods = []agentapi.PodHistory{podWith("cart", span, c)} }
	}
	stored := func(other history) func(world, *history) { return func(w world, _ *history) { w.store(other) } }
	leaky := []agentapi.PodHistory{podWith("old", hours(12, 13), left)}
	for name, c := range map[string]struct {
		change func(world, *history)
		status int
		says   string
	}{
		"nothing":             {func(world, *history) {}, 0, "!NOT COVERED"},
		"left the mesh":       {pod(hours(12, 13), left), 1, "shop/cart left 2026-01-03T00:00:00Z"},
		"left before":         {pod(hours(2, 3), left), 0, "No gap was seen in 4 mesh pods"},
		"left after":          {pod(hours(22, 23), left), 0, "Never in the mesh: 2 pods"},
		"left throughout":     {pod(hours(2, 23), left), 1, "21h0m0s 21h0m1s"},
		"bypassed":            {pod(hours(12, 13), agentapi.Condition{Cause: agentapi.GapBypassed}), 1, "cart bypassed"},
		"not yet in the mesh": {pod(hours(2, 23), agentapi.Condition{Outside: true}), 0, "Never in the mesh: 3 pods"},
		"an exemption":        {pod(hours(12, 13), exempt), 0, "2026-01-03T00:00:00Z 2026-01-03T01:00:00Z port 80"},
		"an old exemption":    {pod(hours(2, 3), exempt), 0, "!port 80"},
		"an outage":           {func(_ world, h *history) { h.Outages = []agentapi.Span{hours(12, 13)} }, 0, "NO ZTUNNEL ON"},
		"no mesh pod":         {func(_ world, h *history) { h.Counts = nil }, 0, "No mesh pod was found"},
		"a restart":           {func(_ world, h *history) { h.Absences = []agentapi.Span{hours(12, 12.01)} }, 0, "for 36s"},
		"a long absence":      {func(_ world, h *history) { h.Absences = []agentapi.Span{hours(12, 13)} }, 1, "for 1h0m0s"},
		"a later absence":     {func(_ world, h *history) { h.Absences = []agentapi.Span{hours(22, 23)} }, 0, "!watched"},
		"dropped":             {func(_ world, h *history) { h.Dropped = hours(2, 11) }, 1, "dropped from its history"},
		"dropped before":      {func(_ world, h *history) { h.Dropped = hours(2, 3) }, 0, "!dropped"},
		"upgraded":            {func(_ world, h *history) { h.RulesOnlyUntil = hour(11) }, 0, "an older agent"},
		"an old agent":        {func(_ world, h *history) { h.Until = time.Time{} }, 0, "an older agent"},
		"not stored":          {func(_ world, h *history) { h.NotStored = "no role" }, 0, "not stored: no role"},
		"a short history":     {func(_ world, h *history) { h.Since = hour(12) }, 1, "begins after the period does"},
		"joined":              {func(_ world, h *history) { h.NodeCreated, h.Since = hour(12), hour(12.01) }, 0, "joined"},
		"joined after":        {func(_ world, h *history) { h.NodeCreated, h.Since = hour(21), hour(22) }, 0, "!begins"},
		"joined, no agent":    {func(_ world, h *history) { h.NodeCreated, h.Since = hour(12), hour(13) }, 1, "begins after"},
		"a name used again": {func(_ world, h *history) {
			h.Restarts, h.Absences = []time.Time{hour(13)}, []agentapi.Span{hours(11, 13.01)}
		}, 0, "for 2h0m36s, of which 36s"},
		"gone":            {stored(history{Node: "z", Since: noon, Until: hour(15)}), 0, "z 2026-01-03T03:00:00Z - no"},
		"gone before":     {stored(history{Node: "z", Since: noon, Until: hour(5)}), 0, "!gone"},
		"gone with a gap": {stored(history{Node: "z", Since: noon, Until: hour(15), Pods: leaky}), 1, "shop/old left"},
		"its own object":  {stored(history{Node: "a", Since: noon, Until: hour(15), Pods: leaky}), 0, "!shop/old"},
		"an earlier namesake": {func(w world, h *history) {
			h.NodeCreated, h.Since = hour(16), hour(16)
			w.store(history{Node: "a", Since: noon, Until: hour(15), Pods: leaky})
		}, 1, "shop/old left"},
		"pruned":       {stored(history{Node: nodehistory.PrunedName, Dropped: hours(2, 11)}), 1, "deleted for room"},
		"expired":      {stored(history{Node: nodehistory.PrunedName, Since: hour(11)}), 1, "have expired"},
		"long expired": {stored(history{Node: nodehistory.PrunedName, Since: hour(5)}), 0, "!expired"},
		"forbidden":    {func(w world, _ *history) { w.Forbid(nodehistory.Resource) }, 0, "nodehistories is forbidden"},
		"undefined":    {func(w world, _ *history) { w.Undefine(nodehistory.Resource) }, 0, "has no resource nodehistories"},
		"unreadable": {func(w world, _ *history) {
			w.Add(nodehistory.Resource, `{metadata: {name: z}, format: 9, until: "2026-01-03T03:00:00Z"}`)
		}, 1, "has format 9"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			counts := []agentapi.Count{{Namespace: "shop", Span: hours(11, 12), Captured: 3, Outside: 2}}
			h := history{Node: "a", Since: noon, Until: time.Now(), Counts: counts}
			c.change(w, &h)
			w.addNode("a", remembering(h))
			w.expect(tenHours, c.status, c.says)
			for _, format := range []string{"json", "csv", "html"} {
				w.expect(tenHours+" -o "+format, c.status, "!ZgotmplZ")
			}
		})
	}
}

func TestAStoredHistoryStandsInForASilentAgent(t *testing.T) {
	w := newWorld(t)
	w.addNode("a", nil)
	w.addPod("cart", "a", "10.0.0.1")
	pods := []agentapi.PodHistory{podWith("cart", hours(2, 3), agentapi.Condition{Cause: "missing"})}
	w.store(agentapi.History{Node: "a", Since: noon, Until: hour(24), Pods: pods})
	w.expect(tenHours, 0, "as stored at 2026-01-03T12:00:00Z", "No gap was seen in 1 mesh pod", "!unknown")
	w.expect("report", 1, "shop/cart missing", "shop/cart a ambient unknown", "WHY a 2026-01-03T12:00:00Z")
}

func TestARunningPodOfASilentNodeShowsOnceAndHasNotEnded(t *testing.T) {
	w := newWorld(t)
	w.addNode("a", nil)
	w.addPod("cart", "a", "10.0.0.1")
	w.addPod("counted", "a", "10.0.0.2")
	pods := []agentapi.PodHistory{podWith("cart", hours(12, 13), agentapi.Condition{Cause: "missing"})}
	counts := []agentapi.Count{
		{Namespace: "shop", Span: hours(1, 2), Captured: 3}, {Namespace: "shop", Span: hours(12, 24), Captured: 2},
	}
	w.store(agentapi.History{Node: "a", Since: noon, Until: hour(24), Pods: pods, Counts: counts})
	w.expect("report", 1, "shop/cart a ambient unknown - 1", "shop/counted a ambient unknown - 0", "2 of 6 mesh pods",
		"!ended -", "!last seen")
	w.expect(tenHours, 1, "1 of 3 mesh pods", "!last seen", "!unknown")
}

func TestAPodThatJoinedLateIsNamed(t *testing.T) {
	w := newWorld(t)
	late := podWith("late", hours(0, 13), agentapi.Condition{Outside: true})
	late.Intervals = late.Intervals[1:]
	pods := []agentapi.PodHistory{late}
	w.addNode("a", remembering(agentapi.History{Node: "a", Since: noon, Until: time.Now(), Pods: pods}))
	w.expect(tenHours, 0, "ran outside the mesh until 2026-01-03T01:00:00Z", "before they joined it: 1 pod",
		"Result: clean, from 2026-01-02T22:00:00Z until 2026-01-03T08:00:00Z.")
	w.expect("report --since 2026-01-03T02:00:00Z", 0, "!outside the mesh")
}

func TestANodeThatHasJustJoinedIsNoAlarm(t *testing.T) {
	w, _, _ := healthyWorld(t)
	w.Add("nodes", fmt.Sprintf(`{metadata: {name: c, creationTimestamp: %q}}`, time.Now().Format(time.RFC3339)))
	w.expect("report --since 1w", 0, "it has just joined")
	w.Add("pods", `{metadata: {name: next, namespace: shop, uid: next}, spec: {nodeName: c}, status: {phase: Pending}}`)
	w.expect("report --since 1w", 0, "it has just joined", "shop/next c ambient waiting")
	w.store(agentapi.History{Node: "c", NodeCreated: noon, Since: noon, Until: time.Now().Add(-time.Hour)})
	w.expect("report --since 1w", 0, "it has just joined", "its last write and its removal")
	w.addPod("early", "c", "10.0.0.3")
	w.expect("report --since 1w", 1, "shop/early c ambient unknown")
}

func TestANodeOrNamespaceThatHasGoneCanBeAskedAbout(t *testing.T) {
	w, _, _ := healthyWorld(t)
	counts := []agentapi.Count{{Namespace: "closed", Span: hours(1, 2), Captured: 3}}
	w.store(agentapi.History{Node: "z", Since: noon, Until: hour(15), Counts: counts})
	w.expect("report --node z", 0, "z 2026-01-02T12:00:00Z gone", "3 mesh pods", "!shop")
	w.expect("report -n closed", 0, "3 mesh pods", "!shop")
	w.expect("report --node y", 2, `no node "y"`)
	w.expect("report -n shp", 2, `no namespace "shp"`)
}

func TestNamesStayTextInCSVAndHTML(t *testing.T) {
	w := newWorld(t)
	const formula, markup = " =1+1,\"x\";@SUM(1)\r\n+2", `"><script>alert(1)</script>` + "\u202e"
	pod := podWith(formula, hours(12, 13), agentapi.Condition{Exemptions: []string{formula, markup}})
	other := podWith(markup, hours(12, 13), agentapi.Condition{Cause: markup})
	other.Namespace = markup
	pods := []agentapi.PodHistory{pod, other}
	w.addNode("a", remembering(agentapi.History{Node: "a", Since: noon, Until: time.Now(), Pods: pods}))

	rows, err := csv.NewReader(strings.NewReader(w.expect("report -o csv", 1))).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	const text = `' =1+1,"x";'@SUM(1)\r\n+2`
	if row := rows[len(rows)-2]; row[0] != "exemption" || row[4] != text || row[12] != text {
		t.Errorf("the row is %q", row)
	}
	w.expect("report -o html", 1, "!<script", "!\u202e", `&lt;script&gt;alert(1)&lt;/script&gt;\u202e`,
		`<rect class="gap" x=`, "!src=", "!href=")
}

func TestARecentGapShowsOnANodeWhoseClockIsBehind(t *testing.T) {
	w := newWorld(t)
	nodeNow := time.Now().Add(-20 * time.Minute)
	span := agentapi.Span{From: nodeNow.Add(-3 * time.Minute), Until: nodeNow.Add(-2 * time.Minute)}
	pods := []agentapi.PodHistory{podWith("cart", span, agentapi.Condition{Cause: agentapi.GapLeft})}
	w.addNode("a", remembering(agentapi.History{Node: "a", Since: noon, Until: nodeNow, Pods: pods}))
	w.expect("report --since 5m", 1, "shop/cart left")
	w.expect("report --since 1m", 0)
}

func TestAPodFromAfterThePeriodFailsNothing(t *testing.T) {
	w := newWorld(t)
	w.Add("pods", fmt.Sprintf(`{metadata: {name: new, namespace: shop, uid: new, creationTimestamp: %q},
		spec: {nodeName: a}, status: {phase: Running}}`, hour(30).Format(time.RFC3339)))
	pod := agentapi.PodHistory{PodStatus: captured("new").PodStatus}
	pod.UID, pod.State = "new", agentapi.Unknown
	pods := []agentapi.PodHistory{pod}
	w.addNode("a", remembering(agentapi.History{Node: "a", Since: noon, Until: time.Now(), Pods: pods}))
	w.expect(tenHours, 0, "!shop/new")
	w.expect("report", 1, "shop/new")
}
