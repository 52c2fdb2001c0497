package plugin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/node/record"
	"istio-cni/internal/pure/netconf"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
)

// alone does ADD or CHECK without the agent. It never guesses that a pod is outside the mesh.
func (c *call) alone(op agentapi.Op, ns *netns.NS, noAgent error) error {
	name := c.sandbox.Namespace + "/" + c.sandbox.Name
	settings := mesh.Settings{Ambient: c.Ambient, Selectors: c.Selectors, OwnNamespace: c.PodNamespace}
	if settings.IsOwn(c.sandbox.Namespace, c.sandbox.Name) {
		return nil
	}
	ctx, cancel := context.WithDeadline(context.Background(), c.started.Add(verbTimeout))
	defer cancel()
	pod, labels, err := c.fetch(ctx)
	if errors.Is(err, errNoSuchPod) || err == nil && !pod.Is(c.sandbox.UID) {
		return fail(types.ErrUnknownContainer, "the API server has no pod %s with the UID %q", name, c.sandbox.UID)
	} else if err != nil {
		return fail(types.ErrTryAgainLater, "cannot tell whether %s is in the mesh. Check the %s pod on this node (%v) and the API server (%v)",
			name, netconf.DaemonSet, noAgent, err)
	}

	store := record.In(c.RunDir)
	plan, err := settings.Decide(pod, labels)
	if old, _ := store.Load(pod.UID); op == agentapi.Check && old != nil && old.NS == ns.ID && old.Sidecar != nil {
		plan, err = mesh.Plan{Mode: mesh.Sidecar, Capture: redirect.Capture{Sidecar: old.Sidecar}}, nil
	}
	switch {
	case err != nil:
		return fail(types.ErrInvalidNetworkConfig, "%v", err)
	case plan.Mode == mesh.Ambient:
		return fail(types.ErrTryAgainLater, "%s is an ambient pod, which needs the agent. Check the %s pod on this node (%v)", name, netconf.DaemonSet, noAgent)
	case plan.Mode == mesh.Sidecar:
		if err := c.program(op, ns, plan.Capture); err != nil {
			return err
		}
	}
	if op == agentapi.Add {
		// Without a record the agent has to search for the sandbox, which is no reason to stop the pod.
		if err := store.Save(pod.UID, record.Record{Sandbox: c.sandbox, NS: ns.ID, Sidecar: plan.Capture.Sidecar}); err != nil {
			c.log(fmt.Sprintf("cannot record the sandbox: %v", err))
		}
		c.log(fmt.Sprintf("added in mode %s without the agent (%v)", plan.Mode, noAgent))
	}
	return nil
}

func (c *call) program(op agentapi.Op, ns *netns.NS, capture redirect.Capture) error {
	host, err := netns.Current()
	if err != nil {
		return err
	}
	defer host.Close()
	// Each step in the kernel has a deadline of its own.
	ctx := context.Background()
	pod := redirect.Pod{NS: ns}
	defer pod.Close()
	if pod.Backend, _ = c.Choose(ctx, host); pod.Backend != redirect.Nftables {
		hideNameServices()
	}
	if op == agentapi.Add {
		_, err := pod.Apply(ctx, capture)
		return err
	}
	drift, err := pod.Check(ctx, capture)
	if err == nil && drift != redirect.InPlace {
		return fail(agentapi.CodeDrift, "the pod's capture rules are not in place: %s", drift)
	}
	return err
}

// hideNameServices keeps iptables from looking the proxy's uid up in LDAP or the like, which hangs
// in a namespace that has no network yet. It changes the mounts of this thread alone, and the
// thread stays ours until the process ends. If it fails, iptables still has its deadline.
func hideNameServices() {
	runtime.LockOSThread()
	if unix.Unshare(unix.CLONE_NEWNS) == nil && unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, "") == nil {
		_ = unix.Mount(os.DevNull, "/etc/nsswitch.conf", "", unix.MS_BIND, "")
	}
}
