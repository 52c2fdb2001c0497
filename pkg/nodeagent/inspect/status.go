package inspect

import (
	"context"
	"errors"
	"fmt"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

func (in *Inspector) status(pods []Pod) *agentapi.NodeStatus {
	status := &agentapi.NodeStatus{
		Name:       in.Settings.Node,
		Version:    agentapi.Version,
		Backend:    in.Machine.Backend,
		BackendWhy: in.Machine.BackendWhy,
		Ambient:    in.Settings.Mesh.Ambient,
		Ztunnels:   in.Ztunnel.Connections(),
		Protection: in.protection(),
		Guards:     []agentapi.Guard{in.Installer.DropIn(), in.gateGuard(), in.protectGuard()},
		Pods:       make([]agentapi.PodStatus, 0, len(pods)),
	}
	status.Config, _ = in.Installer.State()
	if err := in.Health.WhyUnready(); err != nil {
		status.Problem = oneLine(err)
	}
	if !in.Cache.Connected() {
		status.Caveats = append(status.Caveats,
			"the API server is not connected, so new pods and changed labels may be missing here")
	}
	for _, pod := range pods {
		status.Pods = append(status.Pods, pod.PodStatus)
	}
	return status
}

// protection is empty unless the operator insists on protected rules.
func (in *Inspector) protection() string {
	switch {
	case in.Settings.ProtectRules != settings.On:
		return ""
	case in.Machine.Unprotectable != nil:
		return "off: " + oneLine(in.Machine.Unprotectable)
	}
	return "on"
}

func (in *Inspector) gateGuard() agentapi.Guard {
	guard := agentapi.Guard{Name: agentapi.GuardNRI}
	switch {
	case in.Gate.Connected():
		guard.On = true
	case in.Settings.NRI == settings.Off:
		guard.Detail = "it is switched off by NRI_ENABLED=false"
	case !in.Machine.CanGate(in.Settings.NRI):
		guard.Detail = "it needs an agent with SYS_ADMIN and the node's /proc, as in ambient mode or with repair in place"
	default:
		guard.Detail = "it needs NRI in the runtime, which is on by default from containerd 2.0 and CRI-O 1.30"
	}
	return guard
}

func (in *Inspector) protectGuard() agentapi.Guard {
	guard := agentapi.Guard{Name: agentapi.GuardProtect}
	switch {
	case in.Settings.ProtectRules == settings.Off:
		guard.Detail = "it is switched off by PROTECT_RULES=false"
	case in.Machine.Unprotectable != nil:
		guard.Detail = oneLine(in.Machine.Unprotectable)
	default:
		guard.On = true
	}
	return guard
}

func (in *Inspector) explain(ctx context.Context, namespace, name string) agentapi.Reply {
	pod, err := in.Pods.Inspect(ctx, namespace, name)
	switch {
	case errors.Is(err, kube.ErrNoPod):
		return agentapi.Reply{Error: fmt.Sprintf(
			"the node %s has no pod %s/%s; ask the agent on the pod's node", in.Settings.Node, namespace, name)}
	case err != nil:
		return agentapi.Reply{Error: err.Error()}
	}
	return agentapi.Reply{Node: in.status(nil), Pod: &agentapi.Explanation{
		PodStatus:   pod.PodStatus,
		Capture:     pod.Capture,
		Edited:      pod.Edited,
		Addresses:   pod.Addrs,
		Annotations: pod.Object.Annotations,
		Application: mesh.Application(pod.Object.Mesh(), pod.Capture),
	}}
}
