package integration

import (
	"errors"
	"strings"
	"testing"

	. "istio-cni/test/internal/fixture"
)

// behindBranchENI routes a pod as AWS does in strict mode: whatever it sends is looked up in a
// table of its own, which leads to the VPC, and the node's main table does not know it.
func behindBranchENI(p *Pod) (remove func()) {
	n, addr := p.Node, p.IPs[0].String()
	ip(n.T, n.NS, "link add vlan.eth.1 up type veth peer name vpc", "link set vpc up",
		"rule add pref 20 lookup local", "rule del pref 0", "rule add pref 10 iif "+p.Link+" lookup 101",
		"route add default dev vlan.eth.1 table 101", "route add "+addr+" dev "+p.Link+" table 101",
		"route replace "+addr+" dev vlan.eth.1")
	return func() { ip(n.T, n.NS, "rule del pref 10", "route flush table 101") }
}

func TestProbesReachAPodWithASecurityGroup(t *testing.T) {
	n := newNode(t)
	Sysctl(t, n.NS, "ipv4/tcp_early_demux", "0")
	agent := n.StartAgent()
	n.StartZtunnel()
	pod := ambientPod(n)
	awsCleansUp := behindBranchENI(pod)
	// AWS has rules of its own at our priority.
	ip(t, n.NS, "rule add pref 512 to 10.1.2.3 lookup main")
	probe := func() error {
		r := pod.Probe(4, Ztunnel)
		defer r.Close()
		return contains(r.Where("kubelet tcp pod:80"), "direct from-probe-address")
	}
	rules := func() string { return Run(t, n.NS, "", "ip", "rule") }
	Must(t, Expect(probe() != nil, "the simulated layout does not lose probes"))

	pod.Add().Run()
	Must(t, errors.Join(probe(), contains(rules(), "512:\tfrom all to "+pod.IPs[0].String()+" lookup 101",
		"9:\tfrom all iif "+pod.Link+" lookup local")))
	finding(t, n, "eks-security-groups", "POD_SECURITY_GROUP_ENFORCING_MODE=standard", pod.String())

	before := rules()
	agent.Kill()
	agent = n.StartAgent()
	Must(t, errors.Join(probe(), Expect(rules() == before, "a restart changed the rules to\n%s", rules())))

	agent.Kill()
	awsCleansUp()
	pod.Delete()
	n.StartAgent()
	left := rules()
	Must(t, contains(left, "10.1.2.3"))
	Must(t, Expect(!strings.Contains(left, "101") && !strings.Contains(left, "iif"), "left over:\n%s", left))
}
