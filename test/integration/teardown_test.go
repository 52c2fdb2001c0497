package integration

import (
	"errors"
	"os"
	"testing"

	. "istio-cni/test/internal/fixture"
)

func TestASandboxTornDownWhileTheAgentWasAwayIsNotOffered(t *testing.T) {
	subtests(t, map[string]bool{"recorded": true, "found": false}, func(t *testing.T, n *Node, recorded bool) {
		agent, z, ended := meshNode(n)
		draining, renewing := ambientPod(n).Add().Run(), ambientPod(n).Add().Run()
		Eventually(t, soon, enrolled(renewing, z))
		agent.Stop()
		for _, pod := range []*Pod{ended, draining, renewing} {
			n.API(t, "DELETE", pod.Path()+"?gracePeriodSeconds=600", nil)
		}
		ip(t, ended.NS, "link del eth0", "link add own0 type bridge")
		ip(t, renewing.NS, "addr flush dev eth0")
		if !recorded {
			Must(t, os.Remove(n.RunDir+"/sandboxes/"+ended.UID+".json"))
		}
		Must(t, z.Stop())

		agent = n.StartAgent()
		z = connected(t, n, nil)
		_, offered := z.Workloads()[ended.UID]
		Must(t, Expect(!offered, "ztunnel was given the dead sandbox"))
		Must(t, errors.Join(draining.ServedBy(z), renewing.ServedBy(z)))
		statuses, err := agent.Statuses()
		Must(t, errors.Join(err, Expect(len(statuses) > 0, "there is no status")))
		for _, status := range statuses {
			Must(t, Expect(status.UID != ended.UID || status.Problem == "", "its status is %+v", status))
		}
		Must(t, Expect(ended.Events() == nil, "it has the events %q", ended.Events()))
	})
}
