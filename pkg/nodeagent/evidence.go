package nodeagent

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// maxBundle limits the rules in a bundle, in bytes.
const maxBundle = 16 << 20

// report joins the history to the pods as they are now.
func (op *operator) report(pods []inspection) *agentapi.History {
	report := op.history.Snapshot()
	report.Node = op.node.set.Node
	byUID := map[string]agentapi.PodHistory{}
	for _, past := range report.Pods {
		byUID[past.UID] = past
	}
	for _, found := range pods {
		entry, hasPast := byUID[found.UID]
		if found.Mode == mesh.None && !hasPast {
			continue
		}
		entry.PodStatus = found.PodStatus
		if found.State != agentapi.Captured && found.State != agentapi.Unserved {
			entry.CapturedSince = time.Time{}
		}
		byUID[found.UID] = entry
	}

	report.Pods = make([]agentapi.PodHistory, 0, len(byUID))
	for _, entry := range byUID {
		report.Pods = append(report.Pods, entry)
	}
	slices.SortFunc(report.Pods, func(a, b agentapi.PodHistory) int {
		return cmp.Or(byName(a.PodStatus, b.PodStatus), cmp.Compare(a.UID, b.UID))
	})
	return &report
}

// bundle gathers what a bug report needs.
func (op *operator) bundle(ctx context.Context) agentapi.Reply {
	files := map[string]string{agentapi.LogFile: op.recentLog.String()}
	room := maxBundle
	pods := op.survey(ctx, func(p *pod) {
		box, plan := p.slot.Current, op.reconciler.of(p)
		if box == nil || !box.HasRules && plan.Mode == mesh.None {
			return
		}
		text := "left out, since the bundle is full\n"
		if room > 0 {
			text = "# the plan\n" + plan.Capture.Words(box.Addrs) + withFailure(box.Kernel.Dump(ctx))
			room -= len(text)
		}
		files[agentapi.RulesFiles+p.name()] = text
	})
	if probes := op.examiner.probes; probes != nil {
		// No namespace can have this name. The node's other rules and routes are not ours to hand out.
		files[agentapi.RulesFiles+"_node"] = withFailure(probes.Dump(ctx))
	}
	for name, text := range op.installer.Configs() {
		files[agentapi.ConfigFiles+name] = text
	}
	settings, err := json.MarshalIndent(op.node.set, "", "  ")
	files[agentapi.ConfigFiles+"agent-settings.json"] = withFailure(string(settings), err)
	return agentapi.Reply{
		Node:     op.status(pods),
		Findings: op.examiner.findings(ctx, pods),
		History:  op.report(pods),
		Files:    files,
	}
}

func withFailure(text string, err error) string {
	if err != nil {
		return text + "# " + oneLine(err) + "\n"
	}
	return text
}
