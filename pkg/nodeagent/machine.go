package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

// A machine is what the agent learns of its node when it starts. Nothing in it changes.
type machine struct {
	inspect.Machine
	set *settings.Settings
	// own is the agent's network namespace.
	own     *netns.NS
	watcher *netfilter.Watcher
}

func openMachine(ctx context.Context, set *settings.Settings) (m *machine, err error) {
	m = &machine{set: set}
	if m.own, err = netns.Current(); err != nil {
		return nil, err
	}
	m.Host, err = netns.Open(settings.HostProc + "/1/ns/net")
	if err != nil && set.Mesh.Ambient {
		m.close()
		return nil, fmt.Errorf("ambient mode needs the node's /proc mounted at %s: %w", settings.HostProc, err)
	}
	if m.watcher, err = netfilter.NewWatcher(); err != nil {
		m.close()
		return nil, err
	}
	m.CanEnter = m.own.Do(func() error { return nil }) == nil
	m.Backend, m.BackendWhy = redirect.Choose(ctx, set.Backend, cmp.Or(m.Host, m.own))
	if set.ProtectRules != settings.Off {
		m.Unprotectable = redirect.TryProtection(ctx, m.Backend)
	}
	return m, nil
}

func (m *machine) close() {
	m.own.Close()
	m.Host.Close()
}

// configEntry returns what the plugin needs in order to work without an agent.
func (m *machine) configEntry() agentapi.ConfigEntry {
	// An agent that may not enter namespaces has tried no back end, so the plugin must choose.
	preference := m.set.Backend
	if m.CanEnter {
		preference = m.Backend.Preference()
	}
	return agentapi.ConfigEntry{
		Name:              agentapi.PluginType,
		Type:              agentapi.PluginType,
		RunDir:            m.set.RunDir,
		PodNamespace:      m.set.Namespace,
		Ambient:           m.set.Mesh.Ambient,
		Selectors:         m.set.Mesh.Selectors,
		ExcludeNamespaces: m.set.Mesh.ExcludeNamespaces,
		IPv6Primary:       m.set.Mesh.IPv6Primary,
		Preference:        preference,
	}
}

func (m *machine) hostRule(onChange func()) *hostprobe.Host {
	users := slices.Clone(m.set.ProbeUIDs)
	if m.set.Mesh.Ambient {
		if kubelet, found := sandbox.KubeletUID(settings.HostProc); found {
			users = append(users, kubelet)
		}
	}
	return &hostprobe.Host{
		NS:        m.Host,
		Backend:   m.Backend,
		Probe:     m.set.Mesh.Probe,
		IPv6:      m.set.Mesh.IPv6,
		Users:     users,
		LockFile:  settings.HostXtablesLock,
		BranchENI: m.set.BranchENI,
		Watcher:   m.watcher,
		OnChange:  onChange,
	}
}

func (m *machine) forPod(ns *netns.NS, onChange func()) sandbox.Kernel {
	return &redirect.Pod{
		NS:       ns,
		Host:     m.Host,
		Backend:  m.Backend,
		Protect:  m.set.ProtectRules != settings.Off && m.Unprotectable == nil,
		Watcher:  m.watcher,
		OnChange: onChange,
	}
}

func (m *machine) watch(ctx context.Context) { m.watcher.Run(ctx) }

func (m *machine) tryBackend(ctx context.Context) error {
	capture := rules.Capture{Sidecar: &rules.Sidecar{AllInbound: true}}
	if mesh := m.set.Mesh; mesh.Ambient {
		capture = rules.Capture{Ambient: &rules.Ambient{DNS: mesh.DNSCapture, IPv6: mesh.IPv6, Probe: mesh.Probe}}
	}
	err := redirect.Try(ctx, m.Backend, capture)
	// An agent that may not make a namespace has learnt nothing of the kernel.
	if err == nil || !m.CanEnter || errors.Is(err, os.ErrPermission) {
		return nil
	}
	return fmt.Errorf("the node cannot capture pods with %s: %w", m.Backend, err)
}

func (m *machine) istioFlavours(ctx context.Context) rules.Flavours {
	return redirect.IstioFlavours(ctx, m.set.Backend, cmp.Or(m.Host, m.own))
}
