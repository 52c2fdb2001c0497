package inspect

import (
	"context"
	"encoding/json"

	"istio-cni/pkg/agentapi"
)

// maxBundle limits the rules in a bundle, in bytes.
const maxBundle = 16 << 20

// bundle gathers what a bug report needs.
func (in *Inspector) bundle(ctx context.Context, pods []Pod) agentapi.Reply {
	files := map[string]string{agentapi.LogFile: in.Log.String()}
	room := maxBundle
	for _, pod := range pods {
		if !pod.MayHaveRules {
			continue
		}
		text := "left out, since the bundle is full\n"
		if room > 0 {
			text = "# the plan\n" + pod.Capture.Words(pod.Addrs) + withFailure(in.Pods.DumpRules(ctx, pod.UID))
			room -= len(text)
		}
		files[agentapi.RulesFiles+pod.Object.Ref().String()] = text
	}
	if in.ProbeRule != nil {
		// No namespace can have this name. The node's other rules and routes are not ours to hand out.
		files[agentapi.RulesFiles+"_node"] = withFailure(in.ProbeRule.Dump(ctx))
	}
	for name, text := range in.Installer.Configs() {
		files[agentapi.ConfigFiles+name] = text
	}
	set, err := json.MarshalIndent(in.Settings, "", "  ")
	files[agentapi.ConfigFiles+"agent-settings.json"] = withFailure(string(set), err)
	node := in.probedStatus(ctx, pods)
	return agentapi.Reply{Node: node, Findings: in.findings(ctx, pods), History: in.report(pods), Files: files}
}

func withFailure(text string, err error) string {
	if err != nil {
		return text + "# " + oneLine(err) + "\n"
	}
	return text
}
