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
	// minGracePeriod is the shortest time that Istio's chart has given the agent to stop.
	minGracePeriod = 5 * time.Second
	// maxExitWait limits the wait for the API server after SIGTERM. It is two thirds of our own chart's grace period.
	maxExitWait = 20 * time.Second
	// exitRetry is the pause between reads in that time.
	exitRetry = 100 * time.Millisecond
	// refusalHolds is how long a refusal must last. It leaves time to uninstall within minGracePeriod.
	refusalHolds = 3 * time.Second
	// deletionLag is how long an uninstall on a large cluster takes to delete all of the DaemonSet's pods.
	deletionLag = 10 * time.Minute
)

// awaitLastingAnswer brings d.exit up to date after SIGTERM. It reads the DaemonSet until it gets an answer that is no
// refusal (401 or 403), or a refusal that has lasted for refusalHolds. If its time runs out first, a refusal counts
// only if refusals have filled half of that time. The error says why no answer counts.
func (d *daemonSetPoller) awaitLastingAnswer(ctx context.Context) (err error) {
	timeout := min(d.gracePeriod()*2/3, maxExitWait)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var refusals refusalStreak
	for ; ctx.Err() == nil; sleep(ctx, exitRetry) {
		askedAt := time.Now()
		err = d.readExitFacts(ctx, nil)
		answer := d.exit.Now
		if err != nil && ctx.Err() != nil && answer.State != decide.RunsHere {
			// A read that the deadline cut short neither extends the streak nor ends it.
			break
		}
		if answer.State.IsRefusal() {
			refusals.add(answer, askedAt)
		} else {
			refusals = refusalStreak{}
		}
		if err == nil && (!answer.State.IsRefusal() || refusals.hasLasted()) {
			return nil
		}
	}

	switch {
	case refusals.length >= timeout/2:
		d.exit.Now = refusals.last
		return nil
	case d.exit.Now.State.IsRefusal():
		d.exit.Now = decide.DaemonSet{State: decide.Unreachable}
		return errors.New("a refusal has not lasted")
	}
	return err
}

// A refusalStreak is the refusals that have come in a row, with no other answer between them.
type refusalStreak struct {
	last decide.DaemonSet
	// began is when the first was asked for, and length is the time from then until the last one came.
	began  time.Time
	length time.Duration
	// reasonBegan is when the present reason for them began.
	reasonBegan time.Time
}

func (s *refusalStreak) add(refusal decide.DaemonSet, askedAt time.Time) {
	switch {
	case s.began.IsZero():
		s.began, s.reasonBegan = askedAt, askedAt
	case s.last.State == decide.Unreadable && refusal.State != decide.Unreadable:
		// Unreadable is no sign of an uninstall, so its time must not count towards a refusal that is one.
		s.reasonBegan = askedAt
	}
	s.last, s.length = refusal, time.Since(s.began)
}

func (s *refusalStreak) hasLasted() bool { return time.Since(s.reasonBegan) >= refusalHolds }

func (d *daemonSetPoller) ownPod() *kube.Pod { return d.cache.PodNamed(d.set.Namespace, d.set.PodName) }

// gracePeriod is that of the deletion of the agent's pod, or else of the pod's spec. With neither it is the least.
func (d *daemonSetPoller) gracePeriod() time.Duration {
	var seconds int64
	if pod := d.ownPod(); pod != nil {
		seconds = *cmp.Or(pod.DeletionGracePeriodSeconds, &pod.GraceSeconds)
	}
	return cmp.Or(time.Duration(seconds)*time.Second, minGracePeriod)
}

// readExitFacts reads the DaemonSet once, and brings d.exit up to date. It reads the node too, if that is nil. The
// error says why the facts are incomplete.
func (d *daemonSetPoller) readExitFacts(ctx context.Context, node *kube.Node) (err error) {
	f, ownPod := &d.exit, d.ownPod()
	f.Now, err = d.api.DaemonSet(ctx, d.set.Namespace, agentapi.DaemonSetName, node)
	if f.Now.State == decide.Forbidden && !d.couldRead {
		// Some roles never allow this read, so a 403 is no sign of an uninstall. It is one if the agent has also lost
		// the permissions with which it filled its cache.
		var hasRole bool
		if hasRole, err = d.api.HasRole(ctx, d.set.Namespace); hasRole || !d.cache.HasListed() {
			f.Now.State = decide.Unreadable
		}
	}
	switch state := f.Now.State; {
	case state == decide.TokenRefused:
		d.tokenRefusedAt = cmp.Or(d.tokenRefusedAt, time.Now())
	case state.IsRefusal():
		d.tokenRefusedAt = time.Time{}
	case state != decide.Unreachable:
		f.Earlier, d.couldRead, d.tokenRefusedAt = f.Now, true, time.Time{}
	}
	if ownPod != nil {
		d.learnOwnImage(ctx, ownPod)
		f.OwnPod = decide.NotTerminating
	} else if !d.cache.HasListed() && f.Now.Image != "" {
		// An agent that cannot list the pods is the likeliest to be rolled back.
		f.OwnImage, _ = d.api.AgentImage(ctx, d.set.Namespace, d.set.PodName)
	}
	// This comes after the requests, so that the pod's deletion has had the longest to arrive.
	if d.isOwnPodTerminating() {
		f.OwnPod = decide.Terminating
	} else if f.OwnPod == decide.Terminating {
		f.OwnPod = decide.NotTerminating
	}
	return err
}

// isOwnPodTerminating ignores a deletion that comes long after the server began to refuse the agent's token. That is
// no part of an uninstall: somebody is restarting an agent whose service account was made anew.
func (d *daemonSetPoller) isOwnPodTerminating() bool {
	isLate := !d.tokenRefusedAt.IsZero() && time.Since(d.tokenRefusedAt) >= deletionLag
	pod := d.ownPod()
	return pod != nil && pod.DeletionTimestamp != nil && d.cache.WatchesPods() && !isLate
}

func (d *daemonSetPoller) learnOwnImage(ctx context.Context, ownPod *kube.Pod) {
	f := &d.exit
	switch {
	case f.Now.Generation != "" && f.Now.Generation == ownPod.Labels["pod-template-generation"]:
		// The pod's own image may not compare with a template's, since a webhook can point it at a mirror.
		f.OwnImage = f.Now.Image
	case f.OwnImage == "":
		f.OwnImage, _ = d.api.AgentImage(ctx, d.set.Namespace, d.set.PodName)
	}
}
