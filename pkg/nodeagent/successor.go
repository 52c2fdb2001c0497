package nodeagent

import (
	"context"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

// A successorWatch gathers the evidence of whether another agent will follow this one, and whose it will be.
type successorWatch struct {
	api   *kube.Client
	cache *kube.Cache
	set   *settings.Settings

	facts     decide.ExitFacts
	sawOwnPod bool
}

// run polls, because Istio's chart allows only a get. At the signal the API server may be away.
func (w *successorWatch) run(ctx context.Context) {
	for {
		_ = w.ask(ctx)
		if !sleep(ctx, time.Minute) {
			return
		}
	}
}

// ask brings the facts up to date. The error is why the DaemonSet could not be read.
func (w *successorWatch) ask(ctx context.Context) (err error) {
	f := &w.facts
	ownPod := w.cache.PodNamed(w.set.Namespace, w.set.PodName)
	w.sawOwnPod = w.sawOwnPod || ownPod != nil
	f.Now, err = w.api.DaemonSet(ctx, w.set.Namespace, agentapi.DaemonSetName)
	switch {
	case ownPod == nil:
	case f.Now.Generation != "" && f.Now.Generation == ownPod.Labels["pod-template-generation"]:
		// The pod's own image may not compare with a template's, since a webhook can point it at a mirror.
		f.OwnImage = f.Now.Image
	case f.OwnImage == "":
		f.OwnImage, _ = w.api.AgentImage(ctx, w.set.Namespace, w.set.PodName)
	}

	// The pod is looked at last, so that its deletion has had the longest to arrive.
	switch {
	case w.cache.PodNamed(w.set.Namespace, w.set.PodName) != nil && w.cache.HeardAllPods():
		f.OwnPod = decide.Exists
	case w.sawOwnPod:
		f.OwnPod = decide.MayBeDeleted
	}
	if f.Now.State != decide.Unreachable && f.Now.State != decide.TokenRefused {
		f.Earlier = f.Now
	}
	return err
}
