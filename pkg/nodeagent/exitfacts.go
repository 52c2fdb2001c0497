package nodeagent

// This file gathers the facts from which decide.Exit chooses to stay, hand the node back or uninstall. The poll in
// daemonset.go reads them while the agent runs, in case the API server is away at SIGTERM.

import (
	"cmp"
	"context"
	"errors"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
)

const (
	// leastGrace is the shortest time that Istio's chart has given the agent to stop.
	leastGrace = 5 * time.Second
	// longestAsk is two thirds of our own chart's grace period, and askPause the pause between the exit's reads.
	longestAsk = 20 * time.Second
	askPause   = 100 * time.Millisecond
	// refusalHolds is how long a refusal must last. It leaves time to uninstall within leastGrace.
	refusalHolds = 3 * time.Second
	// deletionLag is how long an uninstall on a large cluster takes to delete all of the DaemonSet's pods.
	deletionLag = 10 * time.Minute
)

// awaitLastingAnswer reads the DaemonSet until the answer holds, for at most two thirds of the grace period. If time
// runs out, a refusal counts only if refusals have filled half of that time. The error says why no answer counts.
func (d *daemonSetWatch) awaitLastingAnswer(ctx context.Context) (err error) {
	patience := min(d.gracePeriod()*2/3, longestAsk)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// refusal is the last of an unbroken run of refusals, and refusedSince is when the present reason for them began.
	var refusal decide.DaemonSet
	var runBegan, refusedSince time.Time
	var runLasted time.Duration
	for ; ctx.Err() == nil; sleep(ctx, askPause) {
		askedAt := time.Now()
		err = d.readDaemonSet(ctx)
		now := d.exit.Now
		switch {
		case err != nil && ctx.Err() != nil && now.State != decide.RunsHere:
			// A read that the deadline cut short says nothing.
			continue
		case !now.State.IsRefusal() && err == nil:
			return nil
		case !now.State.IsRefusal():
			refusal, runLasted = decide.DaemonSet{}, 0
			continue
		case !refusal.State.IsRefusal():
			runBegan, refusedSince = askedAt, askedAt
		case refusal.State == decide.Unreadable && now.State != decide.Unreadable:
			refusedSince = askedAt
		}
		refusal, runLasted = now, time.Since(runBegan)
		if err == nil && time.Since(refusedSince) >= refusalHolds {
			return nil
		}
	}
	switch {
	case runLasted >= patience/2:
		d.exit.Now, err = refusal, nil
	case d.exit.Now.State.IsRefusal():
		d.exit.Now, err = decide.DaemonSet{State: decide.Unreachable}, errors.New("a refusal has not lasted")
	}
	return err
}

func (d *daemonSetWatch) ownPod() *kube.Pod { return d.cache.PodNamed(d.set.Namespace, d.set.PodName) }

// gracePeriod is known only if somebody has deleted the agent's pod.
func (d *daemonSetWatch) gracePeriod() time.Duration {
	if pod := d.ownPod(); pod != nil && pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds > 0 {
		return time.Duration(*pod.DeletionGracePeriodSeconds) * time.Second
	}
	return leastGrace
}

// readDaemonSet brings the exit's facts up to date. The error says why they are incomplete.
func (d *daemonSetWatch) readDaemonSet(ctx context.Context) error {
	return d.readDaemonSetFor(ctx, nil)
}

// readDaemonSetFor takes the node as it has just been read, or nil.
func (d *daemonSetWatch) readDaemonSetFor(ctx context.Context, node *kube.Node) (err error) {
	f, ownPod := &d.exit, d.ownPod()
	f.Now, err = d.api.DaemonSet(ctx, d.set.Namespace, agentapi.DaemonSetName, node)
	if f.Now.State == decide.Forbidden && !d.couldRead {
		// A permission that the agent never had is no evidence, but the loss of the one behind its cache is.
		var hasRole bool
		if hasRole, err = d.api.HasRole(ctx, d.set.Namespace); hasRole || !d.cache.HasListed() {
			f.Now.State = decide.Unreadable
		}
	}
	switch state := f.Now.State; {
	case state == decide.TokenRefused:
		d.tokenDied = cmp.Or(d.tokenDied, time.Now())
	case state.IsRefusal():
		d.tokenDied = time.Time{}
	case state != decide.Unreachable:
		f.Earlier, d.couldRead, d.tokenDied = f.Now, true, time.Time{}
	}
	if ownPod != nil {
		d.learnOwnImage(ctx, ownPod)
		f.OwnPod = decide.NotTerminating
	}

	// The pod is checked last, so that its deletion has had the longest to arrive. A deletion long after the token's
	// death is no part of an uninstall: somebody restarts an agent whose service account was made anew.
	isLate := !d.tokenDied.IsZero() && time.Since(d.tokenDied) >= deletionLag
	switch pod := d.ownPod(); {
	case pod != nil && pod.DeletionTimestamp != nil && d.cache.WatchesPods() && !isLate:
		f.OwnPod = decide.Terminating
	case f.OwnPod == decide.Terminating:
		f.OwnPod = decide.NotTerminating
	}
	return err
}

func (d *daemonSetWatch) learnOwnImage(ctx context.Context, ownPod *kube.Pod) {
	f := &d.exit
	switch {
	case f.Now.Generation != "" && f.Now.Generation == ownPod.Labels["pod-template-generation"]:
		// The pod's own image may not compare with a template's, since a webhook can point it at a mirror.
		f.OwnImage = f.Now.Image
	case f.OwnImage == "":
		f.OwnImage, _ = d.api.AgentImage(ctx, d.set.Namespace, d.set.PodName)
	}
}
