// Package integration tests the two binaries with a real API server and real packets. Run it with make test.
package integration

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

const (
	traffic = "traffic.sidecar.istio.io/"
	// soon bounds what an event sets off, and afterSweep what the periodic check has to find. Both
	// leave room for a busy machine.
	soon       = 7 * time.Second
	afterSweep = 15 * time.Second
)

var (
	cluster     *Cluster
	dualStack   = []int{4, 6}
	sidecarOnly = Env{"AMBIENT_ENABLED": "false"}
)

func TestMain(m *testing.M) {
	Main(func(t T) int {
		LoadLegacyIptables(t)
		cluster = StartCluster(t, WithoutControllers)
		return m.Run()
	})
}

// newNode makes the test a parallel one.
func newNode(t *testing.T) *Node {
	t.Parallel()
	return cluster.NewNode(t)
}

// subtests runs a test side by side for each case, each on a node of its own.
func subtests[C any](t *testing.T, cases map[string]C, test func(*testing.T, *Node, C)) {
	t.Parallel()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { test(t, newNode(t), c) })
	}
}

func sidecarPod(n *Node, annotations Object) *Pod {
	return n.NewPod(n.Namespace(false), Spec{Sidecar: true, Annotations: annotations})
}

func ambientPod(n *Node) *Pod { return n.NewPod(n.Namespace(true), Spec{}) }
func plainPod(n *Node) *Pod   { return n.NewPod(n.Namespace(false), Spec{}) }

// meshNode starts an agent and a ztunnel, and one enrolled pod.
func meshNode(n *Node, envs ...Env) (*Agent, *ztunnel.Ztunnel, *Pod) {
	agent, z := n.StartAgent(envs...), n.StartZtunnel()
	pod := ambientPod(n).Add().Run()
	Eventually(n.T, soon, enrolled(pod, z))
	return agent, z, pod
}

func enrolled(p *Pod, z *ztunnel.Ztunnel) func() error {
	return func() error { return errors.Join(p.ServedBy(z), p.Annotated(true), p.Is(Ambient)) }
}

func released(p *Pod, z *ztunnel.Ztunnel) func() error {
	return func() error {
		_, served := z.Workloads()[p.UID]
		return errors.Join(Expect(!served, "ztunnel still serves %s", p), p.Annotated(false), p.Is(Free))
	}
}

func is(p *Pod, mode Mode) func() error { return func() error { return p.Is(mode) } }

func hasEvent(p *Pod, words ...string) func() error {
	return func() error {
		events := p.Events()
		hasWords := func(event string) bool { return contains(event, words...) == nil }
		return Expect(slices.ContainsFunc(events, hasWords), "no event has %q: %q", words, events)
	}
}

func contains(text string, words ...string) (err error) {
	for _, word := range words {
		err = errors.Join(err, Expect(strings.Contains(text, word), "%q is not in: %s", word, text))
	}
	return err
}

// unready waits until the agent gives a reason with these words.
func unready(t *testing.T, a *Agent, words ...string) {
	t.Helper()
	Eventually(t, afterSweep, func() error {
		if err := a.Ready(); err != nil {
			return contains(err.Error(), words...)
		}
		return errors.New("the agent is ready")
	})
}

func refused(t *testing.T, a Answer, code int, words ...string) {
	t.Helper()
	Must(t, Expect(a.Status != 0 && a.Code == code, "want code %d, got status %d and %s", code, a.Status, a.Stdout))
	Must(t, contains(a.Msg, words...))
}

// netState returns all that we could have changed in a namespace, as the usual programs show it.
func netState(t T, ns *netns.NS) string {
	var b strings.Builder
	for _, command := range []string{
		"nft -s list ruleset", "iptables-legacy-save", "ip6tables-legacy-save", "ipset save",
		"ip -4 rule", "ip -6 rule", "ip -4 route show table all dev lo", "ip -6 route show table all dev lo",
	} {
		for line := range strings.Lines(Run(t, ns, "", strings.Fields(command)...)) {
			// Legacy iptables cannot drop a table, so an empty one must count as none.
			builtInChain := strings.HasPrefix(line, ":") && strings.Contains(line, " ACCEPT ")
			emptyTable := strings.HasPrefix(line, "*") || builtInChain || line == "COMMIT\n"
			if !emptyTable && !strings.HasPrefix(line, "#") {
				b.WriteString(line)
			}
		}
	}
	return b.String()
}

// flush empties a namespace's rules, as a firewall's reload does.
func flush(t T, ns *netns.NS) {
	Run(t, ns, "", "nft", "flush", "ruleset")
	for _, program := range []string{"iptables-legacy", "ip6tables-legacy"} {
		var script string
		for line := range strings.Lines(Run(t, ns, "", program+"-save")) {
			if strings.HasPrefix(line, "*") {
				script += line + "COMMIT\n"
			}
		}
		Run(t, ns, script, program+"-restore", "--wait")
	}
}

func ip(t T, ns *netns.NS, commands ...string) {
	Run(t, ns, strings.Join(commands, "\n"), "ip", "-batch", "-")
}
