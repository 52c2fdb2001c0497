package nodeagent

import (
	"cmp"

	"istio-cni/internal/pure/message"
	"istio-cni/internal/pure/settings"
)

// guards says which guards the node has, and what it would take to get the others.
func (op *operator) guards() []message.Guard {
	gate := message.Guard{Name: message.GuardNRI, On: op.examiner.gate.Connected()}
	if !gate.On {
		gate.Detail = cmp.Or(op.node.whyNoGate(),
			"it needs NRI in the runtime, which is on by default from containerd 2.0 and CRI-O 1.30")
	}
	protect := message.Guard{Name: message.GuardProtect}
	switch {
	case op.node.set.ProtectRules == settings.Off:
		protect.Detail = "it is switched off by PROTECT_RULES=false"
	case op.node.unprotectable != nil:
		protect.Detail = oneLine(op.node.unprotectable)
	default:
		protect.On = true
	}
	return []message.Guard{op.installer.DropIn(), gate, protect}
}
