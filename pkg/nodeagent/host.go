package nodeagent

import (
	"context"
	"errors"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
)

const (
	// hostLife is how long the installer goes by one answer. The runtime can be replaced under a running agent.
	hostLife = time.Minute
	// hostRetry replaces hostLife while the answer may soon be better.
	hostRetry = 2 * time.Second
)

// A hostReader tells the installer about the node's runtime and the agent's role. Only the installer calls it.
type hostReader struct {
	api       *kube.Client
	namespace string
	// insists says that the agent is unready until the runtime loads drop-in files.
	insists bool

	host    install.Host
	isKnown bool
	expires time.Time
	err     error
}

// read keeps the last answer while the API server is away.
func (r *hostReader) read(ctx context.Context) (install.Host, error) {
	if time.Now().After(r.expires) {
		r.refresh(ctx)
	}
	if r.isKnown {
		return r.host, nil
	}
	return install.Host{}, r.err
}

func (r *hostReader) refresh(ctx context.Context) {
	// The installer must put a dropped entry back at once, so it waits only briefly.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	node, err := r.api.Node(ctx)
	daemonSet, dsErr := r.api.DaemonSet(ctx, r.namespace, agentapi.DaemonSetName)
	r.expires = time.Now().Add(hostLife)
	if r.err = errors.Join(err, dsErr); r.err == nil {
		r.isKnown = true
		r.host = install.Host{
			Runtime:        node.Status.NodeInfo.ContainerRuntimeVersion,
			ReadsDaemonSet: daemonSet.State != decide.Forbidden,
		}
	}
	if !r.isKnown || r.insists && !r.host.LoadsDropIns() {
		r.expires = time.Now().Add(hostRetry)
	}
}
