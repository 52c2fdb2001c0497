package integration

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

func hasGuard(agent *Agent, name agentapi.GuardName, on bool) func() error {
	return func() error {
		reply, err := agent.Ask(agentapi.Status)
		if err != nil {
			return err
		}
		isAsWanted := func(g agentapi.Guard) bool { return g.Name == name && g.On == on && on == (g.Detail == "") }
		return Expect(slices.ContainsFunc(reply.Node.Guards, isAsWanted), "the guards are %+v", reply.Node.Guards)
	}
}

// unset takes back the fixture's PROTECT_RULES=false.
var unset = Env{"PROTECT_RULES": ""}

func TestEachGuardIsOnUnlessItIsSwitchedOff(t *testing.T) {
	off := Env{"PROTECT_RULES": "false", "CNI_DROP_IN": "false", "NRI_ENABLED": "false"}
	subtests(t, map[string]bool{"unset": true, "off": false}, func(t *testing.T, n *Node, on bool) {
		runtimeVersion(n, "containerd://2.1.4")
		agent, _, pod := meshNode(n, map[bool]Env{true: unset, false: off}[on])
		if on {
			startRuntime(t, n)
		}
		for _, guard := range []agentapi.GuardName{agentapi.GuardDropIn, agentapi.GuardNRI, agentapi.GuardProtect} {
			Must(t, hasGuard(agent, guard, on)())
		}
		silent(t, n)

		agent.Freeze()
		flush(t, pod.NS)
		Write(t, n.Conflist, Primary)
		Must(t, errors.Join(
			Expect((pod.Is(Ambient) == nil) == on, "after a flush, the pod is captured: %v", !on),
			Expect((n.Installed() == nil) == on, "after a rewrite, the plugin is in the chain: %v", !on)))
	})
}

func TestAGuardThatTheNodeCannotCarryIsNoFault(t *testing.T) {
	n := newNode(t)
	runtimeVersion(n, "cri-o://1.34.0")
	agent, _, pod := meshNode(n, unset, Backends["iptables-nft"])
	for _, guard := range []agentapi.GuardName{agentapi.GuardDropIn, agentapi.GuardNRI, agentapi.GuardProtect} {
		Must(t, hasGuard(agent, guard, false)())
	}
	silent(t, n)
	Must(t, errors.Join(Expect(len(pod.Events()) == 0, "the pod has the Events %q", pod.Events()),
		Expect(!strings.Contains(n.Log(), "level=WARN"), "the log has a warning:\n%s", n.Log())))
}

// The sweep comes every 8 s, so it cannot heal three flushes in a row this soon.
func TestAPodThatCanChangeItsLegacyRulesIsPolled(t *testing.T) {
	subtests(t, map[string]Object{
		"capability": {"capabilities": Object{"add": []string{"net_admin"}}},
		"all":        {"capabilities": Object{"add": []string{"ALL"}}},
	}, func(t *testing.T, n *Node, securityContext Object) {
		n.StartAgent(Backends["iptables-legacy"])
		pod := n.NewPod(n.Namespace(false), Spec{Sidecar: true, Proxy: Object{"securityContext": securityContext}})
		pod.Add().Run()
		for range 3 {
			flush(t, pod.NS)
			Eventually(t, 4*time.Second, is(pod, Sidecar))
		}
	})
}
