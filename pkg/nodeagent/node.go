package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"os"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

// A node is what the agent learns of its machine when it starts. Nothing in it changes.
type node struct {
	set *settings.Settings
	// own and host are the namespaces that no pod's rules may go into. host is nil without /host/proc.
	own, host  *netns.NS
	backend    rules.Backend
	backendWhy string
	// canEnter says that the agent may enter namespaces. Without SYS_ADMIN it leaves that to the plugin.
	canEnter bool
	// unprotectable is why rules cannot be protected here. It is nil with PROTECT_RULES=false.
	unprotectable error
	watcher       *netfilter.Watcher
}

func openNode(ctx context.Context, set *settings.Settings) (n *node, err error) {
	n = &node{set: set}
	if n.own, err = netns.Current(); err != nil {
		return nil, err
	}
	n.host, err = netns.Open(settings.HostProc + "/1/ns/net")
	if err != nil && set.Mesh.Ambient {
		n.close()
		return nil, fmt.Errorf("ambient mode needs the node's /proc mounted at %s: %w", settings.HostProc, err)
	}
	if n.watcher, err = netfilter.NewWatcher(); err != nil {
		n.close()
		return nil, err
	}
	n.canEnter = n.own.Do(func() error { return nil }) == nil
	n.backend, n.backendWhy = redirect.Choose(ctx, set.Backend, n.hostOrOwn())
	if set.ProtectRules != settings.Off {
		n.unprotectable = redirect.TryProtection(ctx, n.backend)
	}
	return n, nil
}

func (n *node) close() {
	n.own.Close()
	n.host.Close()
}

func (n *node) hostOrOwn() *netns.NS {
	if n.host != nil {
		return n.host
	}
	return n.own
}

// pluginPreference is the back end that the plugin uses when it works alone.
func (n *node) pluginPreference() rules.Preference {
	if !n.canEnter {
		// No back end has been tried, so the plugin must choose.
		return n.set.Backend
	}
	return n.backend.Preference()
}

func (n *node) podKernel(ns *netns.NS, onChange func()) sandbox.Kernel {
	return &redirect.Pod{
		NS:       ns,
		Backend:  n.backend,
		Protect:  n.set.ProtectRules != settings.Off && n.unprotectable == nil,
		Watcher:  n.watcher,
		OnChange: onChange,
	}
}

// protectionFault is why rules are not protected although the operator insists on it.
func (n *node) protectionFault() error {
	if n.set.ProtectRules != settings.On {
		return nil
	}
	return n.unprotectable
}

// protection is for the node's status.
func (n *node) protection() string {
	switch {
	case n.set.ProtectRules != settings.On:
		return ""
	case n.unprotectable != nil:
		return "off: " + oneLine(n.unprotectable)
	}
	return "on"
}

// whyNoGate says what it would take for the agent to run the NRI gate. It is empty if the agent does.
func (n *node) whyNoGate() string {
	switch {
	case n.set.NRI == settings.Off:
		return "it is switched off by NRI_ENABLED=false"
	case n.set.NRI == settings.Auto && (n.host == nil || !n.canEnter):
		// The gate could neither capture a pod, nor tell one on the host's network.
		return "it needs an agent with SYS_ADMIN and the node's /proc, as in ambient mode or with repair in place"
	}
	return ""
}

// tryBackend returns why the kernel cannot hold the rules that this node's pods need most.
func (n *node) tryBackend(ctx context.Context) error {
	capture := rules.Capture{Sidecar: &rules.Sidecar{AllInbound: true}}
	if mesh := n.set.Mesh; mesh.Ambient {
		capture = rules.Capture{Ambient: &rules.Ambient{DNS: mesh.DNSCapture, IPv6: mesh.IPv6, Probe: mesh.Probe}}
	}
	err := redirect.Try(ctx, n.backend, capture)
	// An agent that may not make a namespace has learnt nothing of the kernel.
	if err == nil || !n.canEnter || errors.Is(err, os.ErrPermission) {
		return nil
	}
	return fmt.Errorf("the node cannot capture pods with %s: %w", n.backend, err)
}
