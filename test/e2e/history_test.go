package e2e

import (
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	. "istio-cni/test/internal/fixture"
)

// pruneHistory has the kubelet's own token pass the policy, and runs the pruner's real pod.
func (*story) pruneHistory(t *testing.T) {
	Eventually(t, patience, func() error {
		_, err := live.StoredHistory(nodeName)
		return err
	})
	// The nodes of earlier tests had gaps on purpose. Their histories outlive them, and would fail a later report.
	kubectl(t, "delete", "nodehistories", "--field-selector", "metadata.name!="+nodeName)
	expired, err := nodehistory.New(agentapi.History{Node: "expired", Until: time.Now().AddDate(0, 0, -31)})
	Must(t, err)
	live.API(t, "POST", nodehistory.Path, expired)

	const pruner = "istio-cni-node-history-pruner"
	kubectl(t, "create", "job", pruner+"-now", "-n", "istio-system", "--from=cronjob/"+pruner)
	// The CronJob deletes a Job as soon as it has succeeded, and keeps one that has failed.
	Eventually(t, patience, func() error {
		jobs := kubectl(t, "get", "jobs", "-n", "istio-system", "-o", "name")
		return Expect(jobs == "", "%s has not succeeded", jobs)
	})
	says(t, kubectl(t, "get", "nodehistories"), nodeName, nodehistory.PrunedName)
	_, err = live.StoredHistory("expired")
	Must(t, Expect(err != nil, "the expired history remains"))
}
