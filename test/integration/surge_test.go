package integration

import (
	"errors"
	"strings"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
)

// The kernel tells nobody that the old agent has let go of a table.
func TestRulesAreProtectedAgainAfterASurge(t *testing.T) {
	n := newNode(t)
	old := n.StartAgent(sidecarOnly, unset)
	// One pod could have its periodic sync in time by chance.
	pods := []*Pod{sidecarPod(n, nil).Add().Run(), sidecarPod(n, nil).Add().Run()}
	isProtected := func(p *Pod) error {
		return contains(Run(t, p.NS, "", "nft", "list", "table", "inet", "istio-cni"), "flags owner")
	}
	Must(t, isProtected(pods[0]))

	// Frozen, the old agent keeps its tables until the new one has synced each pod.
	old.Freeze()
	next := n.LaunchAgent(sidecarOnly, unset, Env{"HEALTH_PORT": "8001", "MONITORING_PORT": "0", "INSPECT_PORT": "0"})
	Eventually(t, afterSweep, func() error {
		return Expect(strings.Count(n.Log(), "plugin installed") == 2, "the new agent does not serve")
	})
	time.Sleep(time.Second)
	old.Kill()

	for _, p := range pods {
		Eventually(t, afterSweep, func() error { return isProtected(p) })
		flush(t, p.NS)
		Must(t, errors.Join(p.Is(Sidecar), Expect(p.Events() == nil, "the pod has the Events %q", p.Events())))
	}
	Must(t, Expect(!next.Exited(), "the new agent has exited"))
}
