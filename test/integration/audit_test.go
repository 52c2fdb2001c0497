package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

// auditReport is what an auditor reads of `kubectl istio-cni report -o json`.
type auditReport struct {
	Clean    bool
	MeshPods int
	Nodes    []struct{ NotCovered []agentapi.Span }
	Pods     []struct {
		UID       string
		Intervals []agentapi.Interval
	}
	Namespaces []struct {
		Name       string
		Exemptions []string
	}
}

// An explanation is what a report says of the time of a leak.
type explanation string

const (
	unexplained explanation = ""
	byLeaving   explanation = "left"
	byOtherGap  explanation = "another gap"
	byExemption explanation = "exempt"
	notCovered  explanation = "not covered"
)

// within reports whether the packet can have passed between two times. A zero time leaves that side open.
func (l leak) within(from, until time.Time) bool {
	return !l.arrived.Before(from) && (until.IsZero() || !l.sent.After(until))
}

func (r auditReport) explain(l leak) explanation {
	var intervals []agentapi.Interval
	for _, pod := range r.Pods {
		if pod.UID == l.pod.UID {
			intervals = append(intervals, pod.Intervals...)
		}
	}
	intervals = slices.DeleteFunc(intervals, func(i agentapi.Interval) bool { return !l.within(i.Earliest, i.Until) })
	for _, i := range intervals {
		switch {
		case i.Cause == agentapi.GapLeft:
			return byLeaving
		case i.Cause != "":
			return byOtherGap
		case l.inbound && len(i.Exemptions) > 0:
			return byExemption
		}
	}
	// A pod that has ended with the exemptions that it began with is only counted, under those exemptions.
	for _, namespace := range r.Namespaces {
		if len(intervals) == 0 && l.inbound && namespace.Name == l.pod.Namespace && len(namespace.Exemptions) > 0 {
			return byExemption
		}
	}
	for _, node := range r.Nodes {
		for _, span := range node.NotCovered {
			// A remark with no time would excuse everything.
			if !span.From.IsZero() && l.within(span.From, span.Until) {
				return notCovered
			}
		}
	}
	return unexplained
}

// report asks about one node, which may have gone.
func (p *play) report(node string) (report auditReport, out Output) {
	out = Command(nil, Env{"KUBECONFIG": Kubeconfig}, "", Repo("bin/kubectl-istio_cni"), "report", "-o", "json",
		"--since", "1h", "--node", node, "--istio-namespace", p.node.System)
	err := json.Unmarshal([]byte(out.Stdout), &report)
	Must(p.t, Expect(err == nil, "report gives no JSON: %v\n%+v", err, out))
	return report, out
}

// audit holds the report on a node against each packet that has passed a proxy by there.
func (p *play) audit(node string) {
	leaks := p.sender.leaksOn(node)
	// The agent records a change just after it has made it.
	Eventually(p.t, 2*time.Second, func() error {
		report, out := p.report(node)
		missing := slices.DeleteFunc(slices.Clone(leaks), func(l leak) bool {
			why := report.explain(l)
			p.explained[why]++
			return why != unexplained
		})
		if len(missing) == 0 {
			return nil
		}
		return fmt.Errorf("the report on %s leaves out %d of %d packets that passed the proxy by, first %s\n"+
			"seed %d played:\n%s\n%s", node, len(missing), len(leaks), missing[0], *seed,
			strings.Join(p.played, "\n"), strings.Join(strings.Fields(out.Stdout), " "))
	})
}

// TestTheReportShowsEachPacketThatPassedTheProxyBy plays a random history. -seed chooses another.
func TestTheReportShowsEachPacketThatPassedTheProxyBy(t *testing.T) {
	p := newPlay(t)
	// Each fault first happens alone, so that no absence of the agent can excuse it.
	for _, at := range p.Perm(len(podFaults)) {
		p.step(podFaults[at])
	}
	p.audit(p.node.Name)
	for _, why := range []explanation{byLeaving, byOtherGap, byExemption} {
		Must(t, Expect(p.explained[why] > 0, "no packet was of the kind %q: %v", why, p.explained))
	}

	for _, at := range p.Perm(len(nodeFaults)) {
		for range 2 {
			p.step(podFaults[p.IntN(len(podFaults))])
		}
		p.step(nodeFaults[at])
		p.audit(p.node.Name)
	}
	for _, node := range p.deletedNodes {
		p.audit(node)
	}
	t.Logf("the audits explained packets as: %v", p.explained)
}

func TestAHistoryWithoutFaultsIsClean(t *testing.T) {
	p := newPlay(t)
	isClean := func(node string, meshPods int) error {
		report, out := p.report(node)
		return errors.Join(
			Expect(report.Clean && out.Status == 0 && report.MeshPods == meshPods, "want %d clean pods: %+v", meshPods, out),
			Expect(len(p.sender.leaksOn(node)) == 0, "packets passed the proxy by: %v", p.sender.leaksOn(node)))
	}
	const replaced = 3
	first, meshPods := p.node.Name, len(p.pods)
	for range replaced {
		p.step(playEvent{"replace a pod", (*play).replacePod})
	}
	p.step(playEvent{"upgrade the agent", func(p *play) {
		p.agent.Stop()
		p.agent = p.node.StartAgent()
	}})
	Must(t, isClean(first, meshPods+replaced))

	p.step(playEvent{"scale the node away", func(p *play) { p.replaceNode(p.agent.Stop) }})
	Must(t, errors.Join(isClean(first, meshPods+replaced), isClean(p.node.Name, meshPods)))
}

func TestANodeThatIsLostSoonAfterItJoinedIsNoAlarm(t *testing.T) {
	p := &play{t: t, node: newNode(t)}
	agent := p.node.StartAgent()
	Eventually(t, afterSweep, func() error {
		object, err := cluster.StoredHistory(p.node.Name)
		if err != nil {
			return err
		}
		stored, err := object.History()
		return errors.Join(err, Expect(!stored.NodeCreated.IsZero(), "the stored history is %+v", stored))
	})
	agent.Kill()
	p.node.API(t, "DELETE", "/api/v1/nodes/"+p.node.Name, nil)
	_, out := p.report(p.node.Name)
	Must(t, says(out, 0, "its last write and its removal"))
}
