package nodeagent

import (
	"cmp"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
)

// guards says which guards the node has, and what it would take to get the others.
func (op *operator) guards() []agentapi.Guard {
	gate := agentapi.Guard{Name: agentapi.GuardNRI, On: op.examiner.gate.Connected()}
	if !gate.On {
		gate.Detail = cmp.Or(op.node.whyNoGate(),
			"it needs NRI in the runtime, which is on by default from containerd 2.0 and CRI-O 1.30")
	}
	protect := agentapi.Guard{Name: agentapi.GuardProtect}
	switch {
	case op.node.set.ProtectRules == settings.Off:
		protect.Detail = "it is switched off by PROTECT_RULES=false"
	case op.node.unprotectable != nil:
		protect.Detail = oneLine(op.node.unprotectable)
	default:
		protect.On = true
	}
	return []agentapi.Guard{op.installer.DropIn(), gate, protect}
}
