package integration

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/agentapi"
	. "istio-cni/test/internal/fixture"
)

func TestABundleHasNoneOfTheNodesOwnRulesOrRoutes(t *testing.T) {
	subtests(t, Backends, func(t *testing.T, n *Node, backend Env) {
		agent, _, pod := meshNode(n, backend)
		const secret = "203.0.113.77"
		for _, program := range []string{"iptables-nft", "iptables-legacy"} {
			Run(t, n.NS, "", program, "--wait", "-t", "nat", "-A", "OUTPUT", "-d", secret, "-j", "RETURN")
		}
		Run(t, n.NS, "table inet firewall-of-the-node {}", "nft", "-f", "-")
		ip(t, n.NS, "route add "+secret+" dev lo")

		reply, err := agent.Ask(agentapi.Bundle)
		Must(t, errors.Join(err, contains(reply.Files[agentapi.RulesFiles+"_node"], "is as wanted", pod.IPs[0].String())))
		for name, text := range reply.Files {
			leaks := strings.Contains(text, secret) || strings.Contains(text, "firewall-of-the-node")
			Must(t, Expect(!leaks, "%s has the node's own rules or routes:\n%s", name, text))
		}
	})
}
