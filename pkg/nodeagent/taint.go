package nodeagent

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"istio-cni/pkg/settings"
)

const (
	readinessPoll = 200 * time.Millisecond
	untaintRetry  = 2 * time.Second
	// untaintPatience gives istiod time to remove Istio's taint, and a new role time to take effect.
	untaintPatience = 20 * time.Second
)

// untaint lets pods onto the node once the plugin would hold them. It does not wait for ztunnel, which
// may need istiod, which may need the taint gone.
func (l *lifecycle) untaint(ctx context.Context) {
	for l.untaintWhenReady(ctx) {
		// A taint comes back when the kubelet registers the node again.
		select {
		case <-l.daemonSet.tainted:
		case <-ctx.Done():
			return
		}
	}
}

// untaintWhenReady tries until the node has no start-up taint, and reports whether that was before ctx was done.
func (l *lifecycle) untaintWhenReady(ctx context.Context) bool {
	keys := settings.StartupTaints(l.set.UntaintKey)
	var failingSince time.Time
	var warned bool
	for pause := time.Duration(0); sleep(ctx, pause); {
		if l.health.WhyUnready() != nil {
			pause = readinessPoll
			continue
		}
		found, err := l.api.Untaint(ctx, keys)
		if err == nil {
			if len(found) > 0 {
				l.log.Info("removed the node's start-up taint", "taints", found)
			}
			return true
		}

		if failingSince.IsZero() {
			failingSince = time.Now()
		}
		overdue := time.Since(failingSince) >= untaintPatience
		pause = untaintRetry
		if overdue && apierrors.IsForbidden(err) {
			pause = daemonSetPoll
		}
		if overdue && len(found) > 0 && !warned {
			l.log.Warn("cannot remove the node's start-up taint, so new pods stay off it", "taints", found, "error", err)
			warned = true
		}
	}
	return false
}

// untaintOnLeaving removes the taints that no later agent would. Istio's is left to istiod.
func (l *lifecycle) untaintOnLeaving(ctx context.Context) {
	if l.set.Untaint == settings.Off {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, lastUntaintTimeout)
	defer cancel()
	found, err := l.api.Untaint(ctx, settings.OwnTaints(l.set.UntaintKey))
	switch {
	case len(found) == 0:
	case err != nil:
		l.log.Warn("the node keeps its start-up taint; remove it with kubectl taint", "taints", found, "error", err)
	default:
		l.log.Info("removed the node's start-up taint", "taints", found)
	}
}
