package integration

import (
	"errors"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

func TestTheAgentAsksUntilTheAnswerHolds(t *testing.T) {
	readsPods := Rule("", "pods nodes namespaces", "get list watch")
	grantAll := func(n *Node) { n.Grant(readsPods, Rule("apps", "daemonsets", "get")) }
	sidecarRole := func(n *Node) {
		n.Revoke()
		n.Grant(readsPods)
	}
	deleteAndCut := func(n *Node) {
		n.API(n.T, "DELETE", n.DaemonSet(), nil)
		n.CutAPI()
	}
	type exit struct {
		// These happen before the agent starts, before the signal, and for some time after it.
		atStart, before, after func(*Node)
		lag                    time.Duration
		uninstalls             bool
	}
	subtests(t, map[string]exit{
		"an uninstall in an outage": {
			before: deleteAndCut, after: (*Node).RestoreAPI, lag: 6 * time.Second, uninstalls: true,
		},
		"a passing 403":                  {before: (*Node).Revoke, after: grantAll, lag: time.Second},
		"a lasting 403":                  {before: (*Node).Revoke, uninstalls: true},
		"the loss of one permission":     {before: sidecarRole, uninstalls: true},
		"a permission that it never had": {atStart: sidecarRole},
		"istioctl uninstall":             {atStart: sidecarRole, after: (*Node).Revoke, lag: time.Second, uninstalls: true},
	}, func(t *testing.T, n *Node, e exit) {
		happen := func(event func(*Node)) {
			if event != nil {
				event(n)
			}
		}
		happen(e.atStart)
		ownPod, inPod := n.AgentPod(ourImage)
		agent := n.StartAgent(inPod, sidecarOnly)
		n.API(t, "DELETE", ownPod+"?gracePeriodSeconds=30", nil)
		// The agent has heard of the deletion once it knows a later pod.
		cached(t, plainPod(n))
		happen(e.before)
		Must(t, unix.Kill(agent.PID(), unix.SIGTERM))
		time.Sleep(e.lag)
		happen(e.after)
		Must(t, Expect(agent.Wait() == 0, "the agent fails"))
		Must(t, Expect((n.Installed() != nil) == e.uninstalls, "the conflist is %s", Read(n.Conflist)))
	})
}

// Istio takes legacy iptables for each family that has any legacy table on the node, even an empty one.
func TestAHandBackUsesTheFlavoursThatIstioWillChoose(t *testing.T) {
	subtests(t, map[string][2]string{
		"no legacy table": {"iptables-nft", "ip6tables-nft"},
		"one for IPv4":    {"iptables-legacy", "ip6tables-nft"},
		"one for IPv6":    {"iptables-nft", "ip6tables-legacy"},
		"one for each":    {"iptables-legacy", "ip6tables-legacy"},
	}, func(t *testing.T, n *Node, programs [2]string) {
		for _, program := range programs {
			Run(t, n.NS, "", program, "--wait", "-t", "filter", "-S")
		}
		_, inPod := n.AgentPod(ourImage)
		agent, z := n.StartAgent(inPod), n.StartZtunnel()
		pod := n.NewPod(n.Namespace(true), Spec{Families: dualStack}).Add().Run()
		Eventually(t, soon, enrolled(pod, z))
		n.SetImage("hub.example:5000/istio/install-cni:1.0")
		agent.Stop()

		Must(t, pod.Is(Ambient))
		for _, program := range []string{"iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"} {
			want := program == programs[0] || program == programs[1]
			inPod, onNode := Run(t, pod.NS, "", program+"-save"), Run(t, n.NS, "", program+"-save")
			Must(t, errors.Join(
				Expect(strings.Contains(inPod, "ISTIO_PRERT") == want, "in the pod, %s has\n%s", program, inPod),
				Expect(strings.Contains(onNode, "ISTIO_POSTRT") == want, "on the node, %s has\n%s", program, onNode)))
		}

		agent = n.StartAgent(inPod)
		Eventually(t, soon, shows(agent, pod, agentapi.Captured))
		Must(t, Expect(pod.Events() == nil, "coming back raises %q", pod.Events()))
	})
}
