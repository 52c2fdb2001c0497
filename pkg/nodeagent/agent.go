// Package nodeagent is the program that runs on each node.
//
// Its heart is one level-triggered function, converge, which compares a pod's plan with what is
// really in its network namespace and in ztunnel. ADD, label changes, start-up, repair, drift and
// takeover all end there. Work is serial for a pod and parallel across pods.
package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/kernel/unixsock"
	"istio-cni/internal/node/kube"
	"istio-cni/internal/node/record"
	"istio-cni/internal/pure/netconf"
	"istio-cni/internal/pure/settings"
	"istio-cni/internal/pure/version"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/zds"
)

const (
	// sweepInterval leaves time to heal within 10 s.
	sweepInterval = 8 * time.Second
	workers       = 4
)

type agent struct {
	set        *settings.Settings
	log        *slog.Logger
	api        *kube.Client
	cache      *kube.Cache
	installer  *install.Installer
	ztunnel    *zds.Server
	records    record.Store
	finder     *finder
	metrics    *metrics
	queue      workqueue.TypedDelayingInterface[string]
	patches    *outbox
	events     *outbox
	backend    redirect.Backend
	backendWhy string
	// own and host are the namespaces that no pod's rules may go into. host is nil without /host/proc.
	own, host *netns.NS
	// probes is nil with ambient mode off.
	probes *redirect.Host
	began  time.Time

	// serving is set once every pod has been looked at.
	serving atomic.Bool
	// gated is set while the NRI gate is connected.
	gated atomic.Bool

	mu        sync.Mutex
	pods      map[string]*pod
	sandboxes map[netns.ID]owner
	hostErr   error
}

// Run runs the agent until ctx is done. Then it uninstalls, unless another agent will follow it.
func Run(ctx context.Context, set *settings.Settings) error {
	log := set.Log.Logger()
	klog.SetSlogLogger(log)
	a, err := newAgent(ctx, set, log)
	if err != nil {
		return err
	}
	log.Info("starting", "version", version.Version, "node", set.Node, "ambient", set.Mesh.Ambient, "backend", a.backend, "why", a.backendWhy)

	if a.probes != nil {
		defer a.probes.Close()
	}

	// The plugin and ztunnel are served past ctx, until the uninstall is over.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	var lasting, untilSignal sync.WaitGroup
	defer lasting.Wait()
	defer end()
	if err := a.serveHTTP(life, &lasting); err != nil {
		return err
	}
	ctx, fail := context.WithCancel(ctx)
	defer fail()
	// The informers can sleep through a long back-off, so they end with the process and nobody waits.
	go a.cache.Run(life)
	untilSignal.Go(func() { a.installer.Run(ctx) })
	var noSuccessor string
	untilSignal.Go(func() { noSuccessor = a.watchDaemonSet(ctx) })
	if a.cache.WaitForSync(ctx) {
		if err = a.start(life, &lasting); err != nil {
			fail()
		} else {
			a.sweepUntil(ctx, &untilSignal)
		}
	}
	untilSignal.Wait()
	if err != nil {
		return err
	}
	return a.exit(life, noSuccessor)
}

func newAgent(ctx context.Context, set *settings.Settings, log *slog.Logger) (a *agent, err error) {
	a = &agent{set: set, log: log, records: record.In(set.RunDir), began: time.Now(), patches: newOutbox(log, 0), events: newOutbox(log, 12),
		pods: map[string]*pod{}, sandboxes: map[netns.ID]owner{}, queue: workqueue.NewTypedDelayingQueue[string]()}
	set.Mesh.OwnNamespace = set.Namespace
	a.metrics, a.ztunnel = newMetrics(a), zds.New(log, a.queue.Add)
	if a.own, err = netns.Current(); err != nil {
		return nil, err
	}
	if a.host, err = netns.Open(settings.HostProc + "/1/ns/net"); err != nil && set.Mesh.Ambient {
		return nil, fmt.Errorf("ambient mode needs the node's /proc mounted at %s: %w", settings.HostProc, err)
	}
	a.finder = &finder{proc: settings.HostProc, mounts: settings.HostNetns, forbidden: a.isNodes}
	node := a.own
	if a.host != nil {
		node = a.host
	}
	a.backend, a.backendWhy = set.Backend.Choose(ctx, node)
	if set.Mesh.Ambient {
		a.probes = a.hostRules()
	}

	if a.api, err = kube.InCluster(set.Node); err != nil {
		return nil, fmt.Errorf("connecting to the API server: %w", err)
	}
	a.cache, err = a.api.NewCache(func(uid, kind string) {
		a.metrics.reconciles.WithLabelValues(kind).Inc()
		a.queue.Add(uid)
	})

	preference := a.backend.Preference()
	if a.own.Do(func() error { return nil }) != nil {
		// An agent that cannot enter namespaces has tried no back end, so the plugin must choose.
		preference = set.Backend
	}
	a.installer = install.New(set.Install, netconf.Entry{Name: netconf.Type, Type: netconf.Type, RunDir: set.RunDir, PodNamespace: set.Namespace,
		Ambient: set.Mesh.Ambient, Selectors: set.Mesh.Selectors, ExcludeNamespaces: set.Mesh.ExcludeNamespaces, Preference: preference}, log)
	a.installer.Count = func(result string) { a.metrics.installs.WithLabelValues(result).Inc() }
	a.installer.RuntimeVersion = func(ctx context.Context) (string, error) {
		node, err := a.api.Node(ctx)
		return node.Status.NodeInfo.ContainerRuntimeVersion, err
	}
	return a, err
}

func (a *agent) hostRules() *redirect.Host {
	h := &redirect.Host{NS: a.host, Backend: a.backend, Probe: a.set.Mesh.Probe, IPv6: a.set.Mesh.IPv6, LockFile: settings.HostRoot + "/run/xtables.lock"}
	// Probes reach a pod with security groups only where early demux is off, so no other node needs the routes.
	h.BranchENI = a.set.BranchENI && a.host.Do(func() error {
		value, err := os.ReadFile("/proc/sys/net/ipv4/tcp_early_demux")
		if strings.TrimSpace(string(value)) != "0" {
			return errors.Join(err, errors.ErrUnsupported)
		}
		return nil
	}) == nil
	return h
}

// isNodes reports whether a namespace is the host's or the agent's own.
func (a *agent) isNodes(id netns.ID) bool { return id == a.own.ID || a.host != nil && id == a.host.ID }

// start first learns every pod's sandbox, and only then touches the host's rule and lets ztunnel
// in: each would drop the pods that it was not told of.
func (a *agent) start(life context.Context, running *sync.WaitGroup) error {
	for _, obj := range a.cache.Pods() {
		a.reconcile(life, string(obj.UID))
	}
	a.healHost(life, true)
	plugin, err := unixsock.Listen("unix", agentapi.SocketPath(a.set.RunDir))
	if err != nil {
		return fmt.Errorf("listening for the plugin: %w", err)
	}
	if a.set.Mesh.Ambient {
		ztunnel, err := unixsock.Listen("unixpacket", a.set.ZtunnelSocket)
		if err != nil {
			return fmt.Errorf("listening for ztunnel: %w", err)
		}
		running.Go(func() { ztunnel.Serve(life, a.ztunnel.Handle) })
	}
	a.serving.Store(true)
	running.Go(func() { plugin.Serve(life, a.handle) })
	running.Go(func() { a.patches.run(life, workers) })
	running.Go(func() { a.events.run(life, 1) })
	context.AfterFunc(life, a.queue.ShutDown)
	for range workers {
		running.Go(func() {
			for uid, stop := a.queue.Get(); !stop && life.Err() == nil; uid, stop = a.queue.Get() {
				a.ztunnel.Yield(life)
				a.reconcile(life, uid)
				a.queue.Done(uid)
			}
		})
	}
	return nil
}

func (a *agent) sweepUntil(ctx context.Context, running *sync.WaitGroup) {
	if a.set.NRI {
		running.Go(func() { a.runGate(ctx) })
	}
	if a.set.Untaint {
		running.Go(func() { a.untaint(ctx) })
	}
	for {
		for _, uid := range a.allUIDs() {
			a.queue.Add(uid)
		}
		if !sleep(ctx, sweepInterval) {
			return
		}
		a.healHost(ctx, false)
	}
}

// allUIDs lists every pod that exists or that anything is still held for.
func (a *agent) allUIDs() []string {
	uids := a.records.UIDs()
	for _, obj := range a.cache.Pods() {
		uids = append(uids, string(obj.UID))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(uids, maps.Keys(a.pods)))))
}

func (a *agent) healHost(ctx context.Context, first bool) {
	if a.probes == nil {
		// An earlier agent may have had ambient mode on.
		if first && a.host != nil {
			old := a.hostRules()
			defer old.Close()
			if err := old.Remove(ctx); err != nil {
				a.log.Warn("cannot remove the node's probe rule", "error", err)
			}
		}
		return
	}
	drift, err := a.probes.Apply(ctx)
	a.mu.Lock()
	a.hostErr = err
	a.mu.Unlock()
	if err != nil {
		a.log.Error("health probes of ambient pods may fail", "error", err)
	} else if drift != redirect.InPlace && !first {
		a.log.Warn("healed the node's probe rule", "drift", drift)
		a.metrics.repairs.WithLabelValues("host").Inc()
	}
}

// unready says why the node cannot capture pods. ztunnel plays no part: its own pod needs us ready.
func (a *agent) unready() error {
	_, err := a.installer.State()
	if !a.serving.Load() {
		err = errors.Join(err, errors.New("waiting for the API server's list of pods and namespaces"))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return errors.Join(err, a.hostErr)
}

// sleep reports whether the time passed before ctx was done.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
