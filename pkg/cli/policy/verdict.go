package policy

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/mesh"
)

// Connection is a journey, with the objects that policies can select.
type Connection struct {
	Journey explain.Journey
	// Protocol is TCP or UDP.
	Protocol corev1.Protocol
	Client   *cluster.Pod
	// Service is nil unless the connection goes to one.
	Service *cluster.Service
	// Servers holds each pod that the journey's servers name.
	Servers []*cluster.Pod
}

func (conn Connection) viaProxy() bool { return landsOn(conn.Journey.Client, explain.OutboundPort) }

// Outcome says what part capture has in a connection's fate.
type Outcome string

// The outcomes.
const (
	// Clear says that capture does not stand in the way. Something else may.
	Clear Outcome = "clear"
	// Blocked says that the connection fails because of capture.
	Blocked Outcome = "blocked"
	// Broken says that a pod is not as planned, or that the Service leads nowhere.
	Broken Outcome = "broken"
	// Undecided says that nothing was found, but that something which could be a cause was not checked.
	Undecided Outcome = "undecided"
)

// Verdict sums up a connection.
type Verdict struct {
	Outcome Outcome `json:"outcome"`
	Summary string  `json:"summary"`
	Causes  []Cause `json:"causes,omitempty"`
	// Next is the command to run next.
	Next string `json:"next"`
}

// Judged is a journey with its policies and its verdict. A blocked one is not healthy.
type Judged struct {
	explain.Journey
	Waypoints []Waypoint  `json:"waypoints"`
	Policies  []Selecting `json:"policies"`
	// NotChecked names what also decides the connection's fate. Its key is that of the first release.
	NotChecked []string `json:"notSeen"`
	Verdict    Verdict  `json:"verdict"`
}

// Judge names the connection's policies, and says whether capture makes it fail.
func (c *Cluster) Judge(conn Connection) Judged {
	j := &judge{Cluster: c, conn: conn}
	j.checkAll()
	judged := Judged{Journey: conn.Journey, Waypoints: c.waypoints(conn), Policies: c.selecting(conn)}
	judged.Notes = slices.Concat(judged.Notes, j.denials)
	judged.NotChecked = slices.Concat(c.unread(), j.doubts, []string{
		"what AuthorizationPolicies allow, Istio's routes, the network plugin's own policies and the nodes' firewalls",
	})
	judged.Verdict = j.verdict(judged.Policies)
	judged.Healthy = judged.Healthy && len(j.causes) == 0
	return judged
}

// unread has a line for each kind and reason, and one for a root namespace that is a guess.
func (c *Cluster) unread() (lines []string) {
	for _, u := range c.Unread {
		var namespaces []string
		for _, other := range c.Unread {
			if other.Kind == u.Kind && other.Why == u.Why {
				namespaces = append(namespaces, other.Namespace)
			}
		}
		lines = appendNew(lines, fmt.Sprintf("%s in %s: %s", u.Kind, strings.Join(namespaces, ", "), u.Why))
	}
	if c.RootAssumed && (c.hasRead(Authentication, c.Root) || c.hasRead(Authorization, c.Root)) {
		lines = append(lines, "Istio's mesh config, so "+c.Root+" is taken for the root namespace")
	}
	return lines
}

func (j *judge) verdict(policies []Selecting) Verdict {
	journey := j.conn.Journey
	switch {
	case len(j.causes) > 0:
		return Verdict{Blocked, "the connection fails because of capture", j.causes, j.causes[0].next}
	case !journey.Client.Healthy():
		return unhealthyEnd("the client", journey.Client)
	}
	for _, server := range journey.Servers {
		if !server.Healthy() {
			return unhealthyEnd("a server", server.End)
		}
	}
	if service := j.conn.Service; service != nil && !journey.Healthy {
		return Verdict{Broken, "the Service has no ready endpoint", nil,
			"kubectl describe service -n " + service.Namespace + " " + service.Name}
	}

	verdict := Verdict{Outcome: Clear, Summary: "capture does not stand in the way", Next: j.logsCommand()}
	if len(j.doubts) > 0 {
		verdict.Outcome, verdict.Summary = Undecided, "no fault of capture was found, but not all could be checked"
	}
	// The proxy enforces an AuthorizationPolicy on what comes in, so one that selects only the client has no say.
	at := slices.IndexFunc(policies, func(p Selecting) bool {
		return p.Kind == Authorization && !slices.Equal(p.Selects, []string{"client"})
	})
	switch {
	case len(j.denials) > 0:
		verdict.Summary += "; a NetworkPolicy refuses the connection anyway"
		verdict.Next = j.denier.command("describe")
	case at >= 0:
		verdict.Summary += "; an AuthorizationPolicy may still refuse the connection"
		verdict.Next = policies[at].command("describe")
	}
	return verdict
}

// unhealthyEnd does not call a pod broken of which nothing is known.
func unhealthyEnd(role string, end explain.End) Verdict {
	switch {
	case slices.ContainsFunc(end.Mistakes, func(m cluster.Mistake) bool { return m.KeepsOut }):
		return Verdict{Broken, role + " is kept out of the mesh by a mistake", nil, explainCommand(end)}
	case end.State == agentapi.Unknown:
		return Verdict{Undecided, "no agent has confirmed how " + role + " is captured", nil, doctorCommand(end)}
	}
	return Verdict{Broken, role + " is not captured as planned", nil, doctorCommand(end)}
}

func explainCommand(end explain.End) string {
	return "kubectl istio-cni explain " + end.Namespace + "/" + end.Name
}

func doctorCommand(end explain.End) string { return "kubectl istio-cni doctor -n " + end.Namespace }

// logsCommand shows the log of the last proxy on the way, which says why it ended a connection.
func (j *judge) logsCommand() string {
	last := j.conn.Journey.Client
	proxied := last
	for _, server := range j.conn.Journey.Servers {
		last = server.End
		if server.HBONE || landsOn(last, explain.InboundPort) {
			proxied = last
		}
	}
	switch proxied.Mode {
	case mesh.Ambient:
		return "kubectl logs -n " + j.AgentNamespace + " -l app=ztunnel --prefix --tail 100"
	case mesh.Sidecar:
		return "kubectl logs -n " + proxied.Namespace + " " + proxied.Name + " -c istio-proxy"
	default:
		return "kubectl describe pod -n " + last.Namespace + " " + last.Name
	}
}
