package cli

import (
	"errors"
	"io"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/rules"
)

// expectWords looks for phrases, with each run of white space made one space.
func expectWords(t *testing.T, text string, phrases ...string) {
	t.Helper()
	words := strings.Join(strings.Fields(text), " ")
	for _, phrase := range phrases {
		if !strings.Contains(words, phrase) {
			t.Errorf("%q is not in:\n%s", phrase, text)
		}
	}
}

// onNode runs install-cni beside an agent that gives this reply to everything.
func onNode(reply agentapi.Reply, agentErr error, args ...string) (text string, status int) {
	var out strings.Builder
	root := &cobra.Command{Use: "install-cni"}
	root.AddCommand(NodeCommands(func(string, time.Time, agentapi.Request) (agentapi.Reply, error) {
		return reply, agentErr
	})...)
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(&out)
	status = Execute(root)
	return out.String(), status
}

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

func replyAbout(pod agentapi.PodStatus) agentapi.Reply {
	return agentapi.Reply{
		Node: &agentapi.NodeStatus{
			Name: "node", Ambient: true, Ztunnels: 1, Pods: []agentapi.PodStatus{pod},
			Protection: "rules are locked", Caveats: []string{"the API server is away"},
		},
		Pod: &agentapi.Explanation{PodStatus: pod, Capture: rules.Capture{Ambient: &rules.Ambient{
			Probe: rules.DefaultProbeSource(),
		}}},
		Findings: []agentapi.Finding{{Check: pod.Name, Problem: pod.Problem, Fix: pod.Reason}},
		History: &agentapi.History{
			Node: "node", Since: noon, Pods: []agentapi.PodHistory{{PodStatus: pod, CapturedSince: noon}},
		},
	}
}

var cart = agentapi.PodStatus{Namespace: "shop", Name: "cart", Mode: mesh.Ambient, State: agentapi.Captured}

func TestWhatWeakensCaptureShowsBesideIt(t *testing.T) {
	pod := cart
	pod.Exemptions = []string{"all inbound traffic"}
	pod.Caveats = []string{"it has NAT rules of its own"}
	for _, command := range []string{"status", "explain shop/cart", "explain shop/cart --to 10.0.0.1:80", "report"} {
		for _, format := range []string{"", " -o json"} {
			out, status := onNode(replyAbout(pod), nil, strings.Fields(command+format)...)
			if status != 0 {
				t.Errorf("%s exits with %d", command, status)
			}
			expectWords(t, out, "all inbound traffic", "NAT rules of its own", "the API server is away")
			if command != "report" {
				expectWords(t, out, "rules are locked")
			}
		}
	}
}

func TestExitStatus(t *testing.T) {
	for _, command := range []string{"status", "explain shop/cart", "doctor", "report"} {
		args := strings.Fields(command)
		for _, state := range []agentapi.State{
			agentapi.Uncaptured, agentapi.Unknown, agentapi.Unserved, agentapi.Bypassed, "from the future",
		} {
			pod := cart
			pod.State = state
			want := 1
			if command == "report" && state == agentapi.Unserved {
				// An outage is no leak.
				want = 0
			}
			if out, status := onNode(replyAbout(pod), nil, args...); status != want {
				t.Errorf("%s of a pod that is %s exits with %d:\n%s", command, state, status, out)
			}
		}
		out, status := onNode(agentapi.Reply{}, io.EOF, args...)
		if status != 2 || !strings.Contains(out, "no agent answers") {
			t.Errorf("%s with no agent exits with %d:\n%s", command, status, out)
		}
	}
}

func TestReportBoundsEachGap(t *testing.T) {
	reply := replyAbout(cart)
	reply.History.Pods[0].Gaps = []agentapi.Gap{{
		Cause: "missing", LastGood: noon, Noticed: noon.Add(9 * time.Second), Ended: noon.Add(9250 * time.Millisecond),
	}}
	out, status := onNode(reply, nil, "report")
	expectWords(t, out, "node 2026-01-02T12:00:00Z", "shop/cart missing 2026-01-02T12:00:09Z", "250ms 9.25s")
	if status != 1 {
		t.Errorf("a gap gives the status %d", status)
	}
	if out, status := onNode(reply, nil, "report", "--since", "1h"); status != 0 {
		t.Errorf("a gap before the period gives the status %d:\n%s", status, out)
	}
	reply.History.Since = time.Now().Add(-time.Hour)
	if out, status := onNode(reply, nil, "report", "--since", "7d"); status != 1 {
		t.Errorf("an hour covers a week, with the status %d:\n%s", status, out)
	}
}

func TestNoControlCharacterIsPrinted(t *testing.T) {
	const nasty = "a\x1b[2J\r\x9b\u009b\u202e\t\v\x7f\nFORGED"
	pod := agentapi.PodStatus{
		Namespace: nasty, Name: nasty, Mode: nasty, State: nasty, Reason: nasty, Problem: nasty,
		Warnings: []string{nasty}, Exemptions: []string{nasty}, Caveats: []string{nasty},
	}
	check := func(out string) {
		t.Helper()
		unsafe := func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }
		if strings.ContainsFunc(out, unsafe) || strings.Contains(out, "\nFORGED") || !strings.Contains(out, "FORGED") {
			t.Errorf("it prints %q", out)
		}
	}
	for _, command := range []string{"status", "explain p", "doctor", "report"} {
		for _, format := range []string{"", " -o json"} {
			out, _ := onNode(replyAbout(pod), nil, strings.Fields(command+format)...)
			check(out)
		}
	}
	out, _ := onNode(agentapi.Reply{}, errors.New(nasty), "status")
	check(out)
}
