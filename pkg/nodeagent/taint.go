package nodeagent

import (
	"context"
	"time"
)

const notReadyTaint = "cni.istio.io/not-ready"

// untaint lets pods onto the node once the plugin would hold them. It does not wait for ztunnel, which
// may need istiod, which may need the taint gone. It keeps looking, since the taint may come back.
func (a *agent) untaint(ctx context.Context) {
	for pause := time.Duration(0); sleep(ctx, pause); {
		if a.health.unready() != nil {
			pause = 200 * time.Millisecond
			continue
		}
		removed, err := a.api.Untaint(ctx, notReadyTaint)
		pause = 30 * time.Second
		if err != nil {
			a.log.Warn("cannot remove the node's taint", "taint", notReadyTaint, "error", err)
			pause = 2 * time.Second
		}
		if removed {
			a.log.Info("removed the node's taint", "taint", notReadyTaint)
		}
	}
}
