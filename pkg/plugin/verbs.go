package plugin

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
)

const (
	// The agent gives up on an ADD after 6 s, so only a hung one uses all of this.
	agentTimeout = 7 * time.Second
	// verbTimeout bounds the wait for the agent and then for the API server, together.
	verbTimeout  = 9500 * time.Millisecond
	briefTimeout = 2 * time.Second
	logTimeout   = 200 * time.Millisecond
)

func (c *call) add() error {
	if err := c.ask(agentapi.Add, c.addAlone); err != nil {
		return err
	}
	_, err := os.Stdout.Write(c.result)
	return err
}

func (c *call) check() error { return c.ask(agentapi.Check, c.checkAlone) }

// ask hands the sandbox to the agent. If the agent is absent or declines, ask calls alone with the reason, and the
// plugin decides by itself.
func (c *call) ask(op agentapi.Op, alone func(ns *netns.NS, noAgent error) error) error {
	if c.ignored() {
		return nil
	}
	ns, err := openPodNamespace(c.sandbox.Path)
	if err != nil {
		return fail(types.ErrInvalidNetNS, "CNI_NETNS: %v", err)
	}
	defer ns.Close()
	request := agentapi.Request{Op: op, Sandbox: c.sandbox}
	reply, noAgent := agentapi.Call(c.RunDir, c.started.Add(agentTimeout), request, ns)
	switch {
	case noAgent == nil && !reply.Declined:
		c.agentKnows = true
		return failureOf(reply)
	case c.settings().IsOwn(c.sandbox.Namespace, c.sandbox.Name):
		return nil
	case noAgent == nil:
		noAgent = errors.New(reply.Error)
	case isUninstalled():
		return nil
	}
	return alone(ns, noAgent)
}

func failureOf(reply agentapi.Reply) error {
	switch {
	case reply.Error == "":
		return nil
	case reply.Code == types.ErrUnknownContainer:
		// An older agent may say so, and the runtime would then skip DEL and leak the pod's address.
		return fail(types.ErrTryAgainLater, "%s", reply.Error)
	}
	return fail(reply.Code, "%s", reply.Error)
}

func openPodNamespace(path string) (*netns.NS, error) {
	ns, err := netns.Open(path)
	if err != nil {
		return nil, err
	}
	for _, host := range []string{"/proc/thread-self/ns/net", "/proc/1/ns/net"} {
		if id, err := netns.IDOf(host); err == nil && id == ns.ID {
			ns.Close()
			return nil, fmt.Errorf("%s is the host's network namespace", path)
		}
	}
	return ns, nil
}

// del never fails: an error would keep the primary plugin from freeing the pod's address. An agent
// that misses it notices by itself that the sandbox is gone.
func del(args *skel.CmdArgs) error {
	c, _ := parse(args)
	if slices.Contains(c.ExcludeNamespaces, c.sandbox.Namespace) {
		return nil
	}
	ns, _ := openPodNamespace(c.sandbox.Path)
	defer ns.Close()
	request := agentapi.Request{Op: agentapi.Del, Sandbox: c.sandbox}
	_, noAgent := agentapi.Call(c.RunDir, c.started.Add(briefTimeout), request, ns)
	if noAgent == nil || !isUninstalled() {
		return nil
	}
	if err := c.forget(); err != nil {
		c.log(fmt.Sprintf("cannot take the pod's address out of the node's probe rule: %v", err))
	}
	return nil
}

func (c *call) gc() error {
	req := agentapi.Request{Op: agentapi.GC, Sandbox: c.sandbox}
	for _, attachment := range slices.Concat(c.ValidAttachments, c.Attachments) {
		req.Keep = append(req.Keep, attachment.ContainerID)
	}
	// Only a running agent holds anything, and one that starts drops the records of dead sandboxes.
	_, _ = agentapi.Call(c.RunDir, c.started.Add(agentTimeout), req, nil)
	return nil
}

// log puts a line into the agent's log, or else on stderr.
func (c *call) log(message string) {
	req := agentapi.Request{Op: agentapi.Log, Sandbox: c.sandbox, Message: message}
	_, noAgent := agentapi.Call(c.RunDir, time.Now().Add(logTimeout), req, nil)
	if noAgent != nil && c.LogLevel != "none" {
		fmt.Fprintf(os.Stderr, "istio-cni: pod=%q msg=%q\n", c.podName(), message)
	}
}
