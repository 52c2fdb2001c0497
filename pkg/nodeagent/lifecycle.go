package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"istio-cni/internal/pure/annotation"
	"istio-cni/internal/pure/netconf"
	"istio-cni/pkg/mesh"
)

const notReadyTaint = "cni.istio.io/not-ready"

// watchDaemonSet returns the last answer to why no agent will follow this one. It polls, because
// Istio's chart allows only a get.
func (a *agent) watchDaemonSet(ctx context.Context) (why string) {
	for {
		if now, err := a.api.WhyNoSuccessor(ctx, a.set.Namespace, netconf.DaemonSet); err == nil {
			why = now
		}
		if !sleep(ctx, time.Minute) {
			return why
		}
	}
}

// exit leaves everything in place for a successor, so that an upgrade opens no gap.
func (a *agent) exit(ctx context.Context, lastKnown string) error {
	// Istio's chart has given the agent as little as 5 s to stop.
	asking, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	why, err := a.api.WhyNoSuccessor(asking, a.set.Namespace, netconf.DaemonSet)
	if err != nil {
		a.log.Warn("cannot read the DaemonSet, so going by its last known state", "error", err)
		why = lastKnown
	}
	if a.set.AlwaysUninstall {
		why = "AMBIENT_DISABLE_SAFE_UPGRADE is true"
	}
	if why == "" {
		a.log.Info("stopping, and leaving the plugin in place for the next agent")
		return nil
	}
	a.log.Info("uninstalling", "why", why)
	err = a.installer.Uninstall()
	if a.probes != nil && a.serving.Load() {
		err = errors.Join(err, a.leaveAmbient(ctx))
	}
	if err != nil {
		return fmt.Errorf("uninstalling: %w", err)
	}
	return nil
}

// leaveAmbient releases the pods if that was asked for. The probe rule stays while any pod needs it.
func (a *agent) leaveAmbient(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	if a.set.ReleaseOnUninstall {
		a.eachPod(ctx, func(p *pod) {
			if plan, _ := a.decide(p); plan.Mode != mesh.Ambient {
				return
			}
			// With the annotation left on it, peers would go on sending to a ztunnel that had gone.
			if err := a.api.Annotate(ctx, p.obj, annotation.Redirection, nil); err != nil {
				a.log.Warn("pod stays in the mesh, since its annotation cannot be removed", "pod", nameOf(p.obj), "error", err)
				return
			}
			p.leaving = true
			a.converge(ctx, p, "")
		})
		brief, cancel := context.WithTimeout(ctx, 3*time.Second)
		defer cancel()
		a.ztunnel.Drain(brief)
		a.patches.drain(brief)
	}
	if !a.probes.Empty() {
		return nil
	}
	return a.probes.Remove(ctx)
}

// untaint lets pods onto the node once they would be captured. It keeps looking, since whatever
// tainted the node may do so again.
func (a *agent) untaint(ctx context.Context) {
	for pause := time.Duration(0); sleep(ctx, pause); {
		if pause = 200 * time.Millisecond; a.unready() != nil || a.set.Mesh.Ambient && !a.ztunnel.Ready() {
			continue
		}
		removed, err := a.api.Untaint(ctx, notReadyTaint)
		if pause = 30 * time.Second; err != nil {
			a.log.Warn("cannot remove the node's taint", "taint", notReadyTaint, "error", err)
			pause = 2 * time.Second
		} else if removed {
			a.log.Info("removed the node's taint", "taint", notReadyTaint)
		}
	}
}
