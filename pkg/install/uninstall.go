package install

// This file cleans a node that has no agent. It needs no API server: the node's files and its
// kernel say all that there is to clean.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/sandbox/record"
	"istio-cni/pkg/settings"
)

// istioSocket is where Istio's agent listens in every mode.
const istioSocket = "log.sock"

// CleanNode takes the plugin out of the chain, and removes what an agent has left. It can be run again.
func CleanNode(ctx context.Context, set *settings.Settings, log *slog.Logger) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	sockets := []string{agentapi.SocketPath(set.RunDir), filepath.Join(set.RunDir, istioSocket)}
	if at := slices.IndexFunc(sockets, netns.IsListening); at >= 0 {
		return fmt.Errorf("an agent is running on this node, at %s; delete its DaemonSet first", sockets[at])
	}
	entry := agentapi.ConfigEntry{Name: agentapi.PluginType, Type: agentapi.PluginType, RunDir: set.RunDir}
	err := New(set.Install, entry, log).Uninstall()
	return errors.Join(err, cleanKernel(ctx, set, log), RemoveRunFiles(set))
}

// RemoveRunFiles removes the sockets and the history of an agent that has stopped. Of the records it
// keeps those of ambient pods, by which the plugin later takes their addresses out of the probe rule.
func RemoveRunFiles(set *settings.Settings) (failures error) {
	records := record.In(set.RunDir)
	records.Sweep()
	for _, uid := range records.UIDs() {
		records.RemoveUnless(uid, func(r *record.Record) bool { return r.Ambient })
	}
	for _, path := range []string{agentapi.SocketPath(set.RunDir), set.ZtunnelSocket, agentapi.HistoryPath(set.RunDir)} {
		// Another agent, ours or Istio's, may have started meanwhile.
		if netns.IsListening(path) {
			continue
		}
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

// cleanKernel leaves the probe rule with the addresses of the pods that are still enrolled, and no others.
func cleanKernel(ctx context.Context, set *settings.Settings, log *slog.Logger) error {
	host, err := netns.Open(settings.HostProc + "/1/ns/net")
	if errors.Is(err, fs.ErrNotExist) {
		// An agent without this mount cannot have had ambient mode on.
		return nil
	}
	if err != nil {
		return err
	}
	defer host.Close()
	own, err := netns.Current()
	if err != nil {
		return err
	}
	defer own.Close()

	backend, _ := redirect.Choose(ctx, set.Backend, host)
	pods := podSearch{backend: backend, release: set.ReleaseOnUninstall}
	sandbox.NewFinder(own, host).Each(func(ns *netns.NS) { pods.visit(ctx, ns) })
	if pods.err != nil {
		return pods.err
	}
	pods.forgetOthers(record.In(set.RunDir))
	if pods.released > 0 {
		log.Warn("released ambient pods; mesh peers cannot reach them until their annotation is removed",
			"pods", pods.released, "annotation", annotation.Redirection)
	}
	if len(pods.enrolled) > 0 {
		log.Info("ambient pods stay in the mesh until they end, and so does the probe rule", "pods", len(pods.enrolled))
		return pruneProbeRule(ctx, host, pods.addrs)
	}
	rule := hostprobe.Host{NS: host, Backend: backend, LockFile: settings.HostXtablesLock, BranchENI: set.BranchENI}
	defer rule.Close()
	return rule.Remove(ctx)
}

// A podSearch finds the sandboxes that have ambient rules.
type podSearch struct {
	backend rules.Backend
	release bool

	enrolled []netns.ID
	addrs    []netip.Addr
	released int
	err      error
}

func (s *podSearch) visit(ctx context.Context, ns *netns.NS) {
	pod := redirect.Pod{NS: ns, Backend: s.backend}
	defer pod.Close()
	isEnrolled, err := pod.HasAmbientRouting()
	switch {
	case !isEnrolled:
	case s.release:
		err = pod.Remove(ctx)
		s.released++
	default:
		var addrs []netip.Addr
		addrs, err = pod.Addresses()
		s.enrolled, s.addrs = append(s.enrolled, ns.ID), append(s.addrs, addrs...)
	}
	s.err = errors.Join(s.err, err)
}

func (s *podSearch) forgetOthers(records record.Store) {
	for _, uid := range records.UIDs() {
		records.RemoveUnless(uid, func(r *record.Record) bool { return slices.Contains(s.enrolled, r.NS) })
	}
}

func pruneProbeRule(ctx context.Context, host *netns.NS, keep []netip.Addr) error {
	members, err := hostprobe.Members(ctx, host)
	if err != nil {
		return err
	}
	stale := slices.DeleteFunc(members, func(addr netip.Addr) bool { return slices.Contains(keep, addr) })
	return hostprobe.Forget(ctx, host, stale)
}
