package cluster

import (
	"cmp"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
)

// longestRestart allows for an upgrade that pulls an image. A longer absence fails a report.
const longestRestart = 5 * time.Minute

// An Archive is what the API server keeps of the nodes' histories.
type Archive struct {
	// Objects are by name. Only those for which Needs is true have to be here.
	Objects map[string]*nodehistory.Object
	// Unavailable says why the cluster offers none, and Err why those that it does offer could not be listed.
	Unavailable string
	Err         error
}

// Needs reports whether a node's object can add anything to its agent's answer.
func (a Answer) Needs(object *nodehistory.Object) bool {
	_, err := a.history()
	return err != nil || a.precededBy(object, time.Time{})
}

// precededBy reports whether an object, which may be nil, ended before the agent's history began, or without that
// before the node was created. It is then that of an earlier node of the same name, which no agent has taken over.
func (a Answer) precededBy(object *nodehistory.Object, created time.Time) bool {
	began := created
	if history, err := a.history(); err == nil {
		began = history.Since
	}
	// The API server may keep only whole seconds.
	return object != nil && object.Until.Add(time.Second).Before(began)
}

// Coverage says which time a node's history covers.
type Coverage struct {
	Name string `json:"name"`
	// Gone says that the node has left the cluster.
	Gone bool `json:"gone,omitempty"`
	// Since is zero if the node is unknown. StoredUntil is set if the history is from the API server, and ends then.
	Since       time.Time       `json:"since,omitzero"`
	StoredUntil time.Time       `json:"storedUntil,omitzero"`
	Absences    []agentapi.Span `json:"absences,omitempty"`
	// Outages are the times when ztunnel did not serve some pod of the node, in whichever namespace.
	Outages []Outage `json:"outages,omitempty"`
	// NotCovered names all that the history leaves out of the period, the absences too.
	NotCovered []Omission `json:"notCovered,omitempty"`
	// Problem is the first of those that fails the report.
	Problem string `json:"problem,omitempty"`
	// Caveats are those of the node's status.
	Caveats []string `json:"caveats,omitempty"`
}

// An Outage is a time without ztunnel. One that still lasts is measured to the end of the history.
type Outage struct {
	agentapi.Span
	Seconds float64 `json:"seconds"`
}

// An Omission is something that a report does not cover.
type Omission struct {
	// From and Until are each zero if that bound is not known.
	From  time.Time `json:"from,omitzero"`
	Until time.Time `json:"until,omitzero"`
	Why   string    `json:"why"`
	// Fails is false for what happens in ordinary operation, such as an agent's restart.
	Fails bool `json:"fails"`
}

// omissions collects those that reach into a period.
type omissions struct {
	period Period
	list   []Omission
}

func (o *omissions) add(omission Omission) {
	if o.period.overlaps(omission.From, omission.Until) {
		o.list = append(o.list, omission)
	}
}

// coverage judges one node's history. hasFaults says that a pod of that node fails the report.
func coverage(src source, hasFaults bool) Coverage {
	node := Coverage{Name: src.Node, Gone: src.gone, Since: src.Since, Caveats: src.caveats}
	if src.stored {
		node.StoredUntil = src.Until
	}
	period, end := src.period, src.end()
	for _, absence := range src.Absences {
		if period.overlaps(absence.From, absence.Until) {
			node.Absences = append(node.Absences, absence)
		}
	}
	for _, outage := range src.Outages {
		if period.overlaps(outage.From, outage.Until) {
			node.Outages = append(node.Outages, Outage{outage, max(cmp.Or(outage.Until, end).Sub(outage.From), 0).Seconds()})
		}
	}

	o := omissions{period: period}
	o.addEnd(src, hasFaults)
	if !src.Since.IsZero() {
		o.addStart(src)
		o.addMiddle(src, end)
	}
	node.NotCovered = o.list
	for _, omission := range o.list {
		if omission.Fails {
			node.Problem = cmp.Or(node.Problem, omission.Why)
		}
	}
	return node
}

// addEnd names the time after a history that no agent is continuing. Without a history, that is all time.
func (o *omissions) addEnd(src source, hasFaults bool) {
	age := o.period.Until.Sub(src.NodeCreated)
	neverAnswered := src.err != nil && src.Since.IsZero()
	switch {
	case neverAnswered && !hasFaults && src.agentless:
		o.add(Omission{Until: o.period.Until, Why: "it cannot run an agent, and has no mesh pod now"})
	case neverAnswered && !hasFaults && 0 <= age && age < joinTime:
		o.add(Omission{From: src.NodeCreated, Until: o.period.Until, Why: "it has just joined, and no agent answers yet"})
	case src.err != nil:
		o.add(Omission{From: src.Until, Until: o.period.Until, Why: "unknown: " + src.err.Error(), Fails: true})
	case !src.seen.IsZero():
		const why = "it was still in the cluster, and its agent stored nothing"
		o.add(Omission{From: src.Until, Until: src.seen, Why: why, Fails: true})
		o.add(Omission{From: src.seen, Why: "the time between when it was last seen and its removal"})
	case src.gone:
		o.add(Omission{From: src.Until, Why: "the time between its last write and its removal"})
	}
}

// addStart names the time before a history. Nothing ran on a node before it joined.
func (o *omissions) addStart(src source) {
	// A period with no start asks only about what is remembered, unless none of it is.
	asksAboutIt := !o.period.From.IsZero() || o.period.endsBefore(src.Since)
	// The node's clock gave neither the period's start nor the node's creation.
	since := src.Since.Add(-src.clockLead)
	switch {
	case !asksAboutIt || !since.After(later(o.period.From, src.NodeCreated)):
	case since.Sub(src.NodeCreated) <= joinTime:
		o.add(Omission{From: src.NodeCreated, Until: since, Why: "it had joined, and istio-cni had yet to start"})
	default:
		from := later(o.period.From, src.NodeCreated)
		o.add(Omission{From: from, Until: since, Why: "its history begins after the period does", Fails: true})
	}
}

func (o *omissions) addMiddle(src source, end time.Time) {
	if src.Dropped != (agentapi.Span{}) {
		o.add(Omission{
			From: src.Dropped.From, Until: cmp.Or(src.Dropped.Until, end), Fails: true,
			Why: "pods with gaps or exemptions were dropped from its history for room",
		})
	}
	for _, absence := range src.Absences {
		from, until := absence.From, cmp.Or(absence.Until, end)
		length := until.Sub(from)
		why, since := "no agent watched for "+Seconds(length.Seconds()), ""
		for _, restart := range src.Restarts {
			// For the first part of that time the node was off, or had yet to be made under the name of an earlier one.
			if restart.After(from) && !restart.After(until) {
				length = until.Sub(restart)
				since = ", of which " + Seconds(length.Seconds()) + " came after the node's start"
			}
		}
		o.add(Omission{From: from, Until: until, Why: why + since, Fails: length > longestRestart})
	}
	rulesOnlyUntil := src.RulesOnlyUntil
	if src.Until.IsZero() {
		rulesOnlyUntil = end
	}
	if !rulesOnlyUntil.IsZero() {
		o.add(Omission{From: src.Since, Until: rulesOnlyUntil, Why: "an older agent recorded only gaps in the rules, " +
			"and not pods that left the mesh or bypassed their proxy, exemptions or outages"})
	}
	if !src.CountsSince.IsZero() {
		o.add(Omission{From: src.Since, Until: src.CountsSince, Why: "pods that ended with no incident are not counted"})
	}
	if src.NotStored != "" {
		o.add(Omission{Why: "its history ends with its next reboot or its removal, as it is not stored: " + src.NotStored})
	}
}

// archiveOmissions names what is not known of the nodes that have gone.
func archiveOmissions(archive Archive, period Period) []Omission {
	const gone = "nodes that have left the cluster"
	o := omissions{period: period}
	if archive.Unavailable != "" {
		o.add(Omission{Why: gone + ": " + archive.Unavailable})
	}
	if archive.Err != nil {
		o.add(Omission{Why: gone + ": " + archive.Err.Error(), Fails: true})
	}
	object := archive.Objects[nodehistory.PrunedName]
	if object == nil {
		return o.list
	}
	pruned, err := object.History()
	if err != nil {
		o.add(Omission{Why: gone + ": " + err.Error(), Fails: true})
	}
	if pruned.Dropped != (agentapi.Span{}) {
		why := gone + ", whose histories were deleted for room"
		o.add(Omission{From: pruned.Dropped.From, Until: pruned.Dropped.Until, Why: why, Fails: true})
	}
	if !pruned.Since.IsZero() {
		// A period with no start asks only about what is remembered.
		why := gone + ", whose histories have expired"
		o.add(Omission{From: period.From, Until: pruned.Since, Why: why, Fails: !period.From.IsZero()})
	}
	return o.list
}
