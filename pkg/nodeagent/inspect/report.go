package inspect

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// report joins the history to the pods as they are now.
func (in *Inspector) report(pods []Pod) *agentapi.History {
	report := in.History.Snapshot(time.Now())
	byUID := map[string]agentapi.PodHistory{}
	for _, past := range report.Pods {
		byUID[past.UID] = past
	}
	for _, pod := range pods {
		entry, hasPast := byUID[pod.UID]
		if pod.Mode == mesh.None && !hasPast {
			continue
		}
		entry.PodStatus = pod.PodStatus
		if pod.State != agentapi.Captured && pod.State != agentapi.Unserved {
			entry.CapturedSince = time.Time{}
		}
		byUID[pod.UID] = entry
	}

	report.Pods = slices.AppendSeq([]agentapi.PodHistory{}, maps.Values(byUID))
	slices.SortFunc(report.Pods, func(a, b agentapi.PodHistory) int {
		return cmp.Or(byName(a.PodStatus, b.PodStatus), cmp.Compare(a.UID, b.UID))
	})
	return &report
}
