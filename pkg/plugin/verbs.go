package plugin

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"istio-cni/internal/kernel/netns"
	"istio-cni/pkg/agentapi"
)

const (
	// The agent gives up on an ADD after 6 s, so only a hung one uses all of this.
	agentTimeout = 7 * time.Second
	// verbTimeout ends the search for somebody who can decide.
	verbTimeout  = 9500 * time.Millisecond
	briefTimeout = 2 * time.Second
)

func (c *call) add() error {
	if err := c.ask(agentapi.Add); err != nil {
		return err
	}
	_, err := os.Stdout.Write(c.result)
	return err
}

func (c *call) check() error { return c.ask(agentapi.Check) }

func (c *call) ask(op agentapi.Op) error {
	if c.ignored() {
		return nil
	}
	ns, err := openPodNamespace(c.sandbox.Path)
	if err != nil {
		return fail(types.ErrInvalidNetNS, "CNI_NETNS: %v", err)
	}
	defer ns.Close()
	reply, err := agentapi.Call(c.RunDir, c.started.Add(agentTimeout), agentapi.Request{Op: op, Sandbox: c.sandbox}, ns)
	if err == nil && reply.Declined {
		err = errors.New(reply.Error)
	}
	if err != nil {
		return c.alone(op, ns, err)
	}
	if c.agentKnows = true; reply.Error != "" {
		return fail(reply.Code, "%s", reply.Error)
	}
	return nil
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
	_, _ = agentapi.Call(c.RunDir, c.started.Add(briefTimeout), agentapi.Request{Op: agentapi.Del, Sandbox: c.sandbox}, ns)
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
	if _, err := agentapi.Call(c.RunDir, time.Now().Add(200*time.Millisecond), req, nil); err != nil && c.LogLevel != "none" {
		fmt.Fprintf(os.Stderr, "istio-cni: pod=%q msg=%q\n", c.sandbox.Namespace+"/"+c.sandbox.Name, message)
	}
}
