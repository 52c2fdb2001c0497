package nodeagent

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

const (
	// daemonSetPoll is the pause between reads. Istio's chart allows only a get of the DaemonSet, and no watch.
	daemonSetPoll = time.Minute
	// daemonSetRetry is the pause while the runtime's version is unknown, or too old for CNI_DROP_IN=true.
	daemonSetRetry = 2 * time.Second
	// pollTimeout bounds the reads of one poll.
	pollTimeout = 6 * time.Second
)

// A daemonSetPoller holds what the API server says of the agent's own DaemonSet, pod and node. It tells the installer
// whether the plugin's config entry may go into a drop-in file, and the exit whether another agent will follow.
type daemonSetPoller struct {
	api     *kube.Client
	cache   *kube.Cache
	set     *settings.Settings
	history *history.Log
	host    atomic.Pointer[install.Host]
	// tainted has room for one signal, that a poll has found a start-up taint.
	tainted chan struct{}

	// The rest belongs to the polling goroutine, and after that has stopped to the exit.
	exit decide.ExitFacts
	// couldRead says that the agent's role has once let it read the DaemonSet.
	couldRead bool
	// tokenRefusedAt is when the server began to refuse the agent's token. It is zero while the token works.
	tokenRefusedAt time.Time
}

// poll reads the node and the DaemonSet once, and returns the pause before the next poll.
func (d *daemonSetPoller) poll(ctx context.Context) (pause time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	node, nodeErr := d.api.Node(ctx)
	if nodeErr == nil {
		nodeErr = d.noteNode(node)
	}
	daemonSetErr := d.readExitFacts(ctx, node)
	if err := errors.Join(daemonSetErr, nodeErr); err == nil {
		d.host.Store(&install.Host{
			Runtime:        node.Status.NodeInfo.ContainerRuntimeVersion,
			ReadsDaemonSet: d.exit.Now.State != decide.Forbidden && d.exit.Now.State != decide.Unreadable,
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

// noteNode gives the history the node's creation time, and signals a start-up taint. The error says why the
// runtime's version is not known.
func (d *daemonSetPoller) noteNode(node *kube.Node) error {
	d.history.SetNodeCreated(node.Metadata.CreationTimestamp)
	if node.HasTaint(settings.StartupTaints(d.set.UntaintKey)) {
		signal(d.tainted)
	}
	if strings.HasSuffix(node.Status.NodeInfo.ContainerRuntimeVersion, "://Unknown") {
		return errors.New("the kubelet could not reach the runtime when it last reported")
	}
	return nil
}

func (d *daemonSetPoller) installHost() install.Host {
	if host := d.host.Load(); host != nil {
		return *host
	}
	return install.Host{Err: errors.New("the node has not been read yet")}
}
