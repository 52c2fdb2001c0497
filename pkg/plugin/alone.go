package plugin

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

// isUninstalled reports that only a stale copy of our entry has led the runtime here.
func isUninstalled() bool {
	_, err := os.Stat(filepath.Join(filepath.Dir(os.Args[0]), agentapi.UninstallMark))
	return err == nil
}

func (c *call) settings() mesh.Settings {
	return mesh.Settings{Ambient: c.Ambient, Selectors: c.Selectors, OwnNamespace: c.PodNamespace}
}

// planAlone asks the API server what the pod should get. It never guesses that a pod is outside the mesh.
func (c *call) planAlone(noAgent error) (uid string, plan mesh.Plan, err error) {
	ctx, cancel := context.WithDeadline(context.Background(), c.started.Add(verbTimeout))
	defer cancel()
	pod, labels, err := c.fetch(ctx)
	switch {
	case errors.Is(err, errNoSuchPod), err == nil && !pod.Is(c.sandbox.UID):
		return "", plan, fail(types.ErrTryAgainLater,
			"the API server has no pod %s with the UID %q", c.podName(), c.sandbox.UID)
	case err != nil:
		return "", plan, fail(types.ErrTryAgainLater,
			"cannot tell whether %s is in the mesh. Check the %s pod on this node (%v) and the API server (%v)",
			c.podName(), agentapi.DaemonSetName, noAgent, err)
	}
	plan, err = c.settings().Decide(pod, labels)
	if err != nil {
		return "", plan, fail(types.ErrInvalidNetworkConfig, "%v", err)
	}
	return pod.UID, plan, nil
}

// addAlone captures a sidecar pod itself, and holds an ambient pod back.
func (c *call) addAlone(ns *netns.NS, noAgent error) error {
	uid, plan, err := c.planAlone(noAgent)
	if err != nil {
		return err
	}
	if plan.Mode == mesh.Ambient {
		return fail(types.ErrTryAgainLater,
			"%s is an ambient pod, which needs the agent. Check the %s pod on this node (%v)",
			c.podName(), agentapi.DaemonSetName, noAgent)
	}
	if plan.Mode == mesh.Sidecar {
		plan.Capture = redirect.ForNewSandbox(ns, plan.Capture, c.sandbox.IPs, c.IPv6Primary)
		if err := c.program(ns, plan.Capture); err != nil {
			return err
		}
	}

	entry := record.Record{Sandbox: c.sandbox, NS: ns.ID, Sidecar: plan.Capture.Sidecar, Writer: agentapi.Version}
	if err := record.In(c.RunDir).Save(uid, entry); err != nil {
		// The agent then has to search for the sandbox, which is no reason to stop the pod.
		c.log(fmt.Sprintf("cannot record the sandbox: %v", err))
	}
	c.log(fmt.Sprintf("added in mode %s without the agent (%v)", plan.Mode, noAgent))
	return nil
}

func (c *call) program(ns *netns.NS, capture rules.Capture) error {
	host, err := netns.Current()
	if err != nil {
		return err
	}
	defer host.Close()
	// Each step in the kernel has a deadline of its own.
	ctx := context.Background()
	backend, _ := redirect.Choose(ctx, c.Preference, host)
	if backend != rules.Nftables {
		hideNameServices()
	}
	pod := redirect.Pod{NS: ns, Backend: backend}
	defer pod.Close()
	_, err = pod.Apply(ctx, capture)
	return err
}

// checkAlone writes nothing. A runtime may destroy the pod for a failure, so it fails only on evidence.
func (c *call) checkAlone(ns *netns.NS, noAgent error) error {
	capture, err := c.expectedCapture(ns, noAgent)
	captures := true
	if err == nil && capture != (rules.Capture{}) {
		hideNameServices()
		captures, err = (&redirect.Pod{NS: ns}).Captures(context.Background(), capture)
	}
	switch {
	case err != nil:
		c.log(fmt.Sprintf("CHECK cannot tell, and passes: %v", err))
	case !captures:
		return fail(agentapi.CodeDrift, "the pod's capture rules are not in place")
	}
	return nil
}

// expectedCapture goes by the sandbox's record where it can, since a sidecar's capture is fixed at ADD.
func (c *call) expectedCapture(ns *netns.NS, noAgent error) (rules.Capture, error) {
	recorded := c.recordOf(c.sandbox.UID, ns)
	if recorded != nil && recorded.Capture() != (rules.Capture{}) {
		return recorded.Capture(), nil
	}
	uid, plan, err := c.planAlone(noAgent)
	if err != nil {
		return rules.Capture{}, err
	}
	// The runtime may know a pod by another UID, or by none.
	recorded = c.recordOf(uid, ns)
	if recorded != nil && (recorded.Sidecar != nil || plan.Mode == mesh.Sidecar) {
		return recorded.Capture(), nil
	}
	return plan.Capture, nil
}

// recordOf returns nil unless the pod has a record of this very sandbox.
func (c *call) recordOf(uid string, ns *netns.NS) *record.Record {
	r, _ := record.In(c.RunDir).Load(uid)
	if r == nil || r.NS != ns.ID {
		return nil
	}
	return r
}

// forget does for an ambient pod what no agent is left to do. Otherwise the node's connections to the
// next pod with its address would come from the probe address.
func (c *call) forget() error {
	addrs := c.sandbox.IPs
	records := record.In(c.RunDir)
	r, _ := records.Load(c.sandbox.UID)
	if r != nil && (r.ContainerID == "" || r.ContainerID == c.sandbox.ContainerID) {
		addrs = slices.Concat(addrs, r.IPs)
		records.Remove(c.sandbox.UID)
	}
	return forgetProbed(addrs)
}

func forgetProbed(addrs []netip.Addr) error {
	if len(addrs) == 0 {
		return nil
	}
	host, err := netns.Current()
	if err != nil {
		return err
	}
	defer host.Close()
	return hostprobe.Forget(context.Background(), host, addrs)
}

// hideNameServices keeps iptables from looking the proxy's uid up in LDAP or the like, which hangs
// in a namespace that has no network yet. It changes the mounts of this thread alone, and the
// thread stays ours until the process ends. If it fails, iptables still has its deadline.
func hideNameServices() {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return
	}
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return
	}
	_ = unix.Mount(os.DevNull, "/etc/nsswitch.conf", "", unix.MS_BIND, "")
}
