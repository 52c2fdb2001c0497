package nodeagent

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

const (
	// daemonSetPoll is the pause between reads. Istio's chart allows only a get of the DaemonSet, and no watch.
	daemonSetPoll = time.Minute
	// daemonSetRetry is the pause while the installer waits for a better answer.
	daemonSetRetry = 2 * time.Second
)

// A daemonSetWatch holds what the API server says of the agent's own DaemonSet, pod and node. It tells the installer
// which form our entry may have, and the exit whether another agent will follow.
type daemonSetWatch struct {
	api     *kube.Client
	cache   *kube.Cache
	set     *settings.Settings
	history *history.Log

	// exit and sawOwnPod belong to the polling goroutine, and after that has stopped to the exit.
	exit      decide.ExitFacts
	sawOwnPod bool
	host      atomic.Pointer[install.Host]
}

// poll reads everything once, and returns when to do so again. At the signal the API server may be away.
func (d *daemonSetWatch) poll(ctx context.Context) (pause time.Duration) {
	daemonSetErr := d.readDaemonSet(ctx)
	node, nodeErr := d.api.Node(ctx)
	if nodeErr == nil {
		d.history.SetNodeCreated(node.Metadata.CreationTimestamp)
	}
	if err := errors.Join(daemonSetErr, nodeErr); err == nil {
		d.host.Store(&install.Host{
			Runtime:        node.Status.NodeInfo.ContainerRuntimeVersion,
			ReadsDaemonSet: d.exit.Now.State != decide.Forbidden,
		})
	} else if d.installHost().Err != nil {
		// An earlier answer is better than none, so only a first failure is passed on.
		d.host.Store(&install.Host{Err: err})
	}
	if host := d.installHost(); host.Err != nil || d.set.Install.DropIn == settings.On && !host.LoadsDropIns() {
		return daemonSetRetry
	}
	return daemonSetPoll
}

func (d *daemonSetWatch) installHost() install.Host {
	if host := d.host.Load(); host != nil {
		return *host
	}
	return install.Host{Err: errors.New("the node has not been read yet")}
}

// readDaemonSet brings the exit's facts up to date. The error is why the DaemonSet could not be read.
func (d *daemonSetWatch) readDaemonSet(ctx context.Context) (err error) {
	f := &d.exit
	ownPod := d.cache.PodNamed(d.set.Namespace, d.set.PodName)
	d.sawOwnPod = d.sawOwnPod || ownPod != nil
	f.Now, err = d.api.DaemonSet(ctx, d.set.Namespace, agentapi.DaemonSetName)
	if ownPod != nil {
		d.learnOwnImage(ctx, ownPod)
	}

	// The pod is checked last, so that its deletion has had the longest to arrive.
	switch {
	case d.cache.PodNamed(d.set.Namespace, d.set.PodName) != nil && d.cache.HeardAllPods():
		f.OwnPod = decide.Exists
	case d.sawOwnPod:
		f.OwnPod = decide.MayBeDeleted
	}
	if f.Now.State != decide.Unreachable && f.Now.State != decide.TokenRefused {
		f.Earlier = f.Now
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
