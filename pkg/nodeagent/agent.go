package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/sandbox/record"
	"istio-cni/pkg/settings"
)

var errUnlisted = errors.New("waiting for the API server's list of pods and namespaces")

// An agent holds the parts, and starts and stops them. They do not know of it.
type agent struct {
	log  *slog.Logger
	node *node
	api  *kube.Client

	pods       *podTable
	reconciler *reconciler
	dispatcher *dispatcher
	server     *server
	operator   *operator
	health     *health
	metrics    *metrics

	installer *install.Installer
	ztunnel   *zds.Server
	gate      *nri.Gate
	// probes is nil with ambient mode off.
	probes *probeRule

	// These stop in turn. duty is the agent's own work on the node, and ends at the signal. plugin serves
	// the plugin for as long as that may be in the chain. life goes on until the agent has left.
	duty, plugin, life *group
}

// Run runs the agent until ctx is done. Then it stays, hands the node back or uninstalls, as decide.Exit says.
func Run(ctx context.Context, set *settings.Settings) error {
	recent := &recentLog{}
	log := set.Log.LoggerTo(io.MultiWriter(recent, os.Stderr))
	klog.SetSlogLogger(log)
	set.Mesh.OwnNamespace = set.Namespace
	// The API server's Service always has the cluster's primary family.
	apiService, _ := netip.ParseAddr(os.Getenv("KUBERNETES_SERVICE_HOST"))
	set.Mesh.IPv6Primary = apiService.Is6()

	node, err := openNode(ctx, set)
	if err != nil {
		return err
	}
	defer node.close()
	api, err := kube.InCluster(set.Node)
	if err != nil {
		return fmt.Errorf("connecting to the API server: %w", err)
	}
	log.Info("starting", "version", agentapi.Version, "node", set.Node, "ambient", set.Mesh.Ambient,
		"backend", node.backend, "why", node.backendWhy)
	if err := node.protectionFault(); err != nil {
		log.Warn("PROTECT_RULES has no effect here, so rules are healed as usual", "error", err)
	}

	a := newAgent(log, node, api)
	a.operator.recentLog = recent
	a.duty, a.life = newGroup(ctx), newGroup(context.WithoutCancel(ctx))
	a.plugin = newGroup(a.life.ctx)
	defer a.stop()
	successor := &successorWatch{api: api, cache: a.reconciler.cache, set: set}
	if err := a.start(successor); err != nil {
		return err
	}
	<-ctx.Done()
	a.duty.stop()
	return a.exit(successor)
}

func newAgent(log *slog.Logger, node *node, api *kube.Client) *agent {
	a := &agent{log: log, node: node, api: api, metrics: newMetrics()}
	a.installer = newInstaller(log, node, api, a.metrics)
	a.dispatcher = &dispatcher{urgent: newScheduler(), routine: newScheduler()}
	a.ztunnel = zds.New(log, a.dispatcher.routine.wake)
	if node.set.Mesh.Ambient {
		a.probes = newProbeRule(node.hostRule(), log, a.metrics)
	}
	a.wirePods()
	a.wireAnswers()
	a.metrics.watch(a)
	return a
}

// wirePods makes the parts that bring pods to their plans.
func (a *agent) wirePods() {
	set, d := a.node.set, a.dispatcher
	planner := planner{set.Mesh}
	cache := a.api.NewCache(a.log, set.Mesh.NamespaceLabelKeys(), func(uid string, change kube.Change) {
		a.metrics.reconciles.WithLabelValues(string(change)).Inc()
		d.routine.wake(uid)
	})
	acts := &actions{
		ztunnel:     a.ztunnel,
		reporter:    a.newReporter(),
		uncontested: func(obj *kube.Pod) []netip.Addr { return uncontested(cache, obj) },
		longTurns:   make(chan struct{}, longCaptureTurns),
	}
	if a.probes != nil {
		acts.probes = a.probes
	}
	a.reconciler = &reconciler{
		planner:       planner,
		actions:       acts,
		cache:         cache,
		repair:        set.Repair,
		runtimes:      newRuntimeClasses(a.api, d.wakeAll),
		starts:        &startCounter{settings: set.Mesh, inChain: a.inChain},
		seesProcesses: a.node.host != nil,
		wakeIn:        d.routine.wakeIn,
	}
	d.sandboxes = &sandbox.Registry{
		Log:       a.log,
		Records:   record.In(set.RunDir),
		Finder:    sandbox.NewFinder(a.node.own, a.node.host),
		NewKernel: a.node.podKernel,
		PodExists: func(uid string) bool { return cache.Pod(uid) != nil },
		Wake:      d.routine.wakeIn,
	}
	a.pods = &podTable{byUID: map[string]*pod{}, wake: d.urgent.wake, setUp: func(p *pod) {
		p.slot = d.sandboxes.NewSlot(p.uid, sandbox.Hooks{
			Changed: func() { d.kernelChanged(p) },
			Ending:  func(ctx context.Context) { acts.sandboxEnding(ctx, p) },
		})
	}}
	d.pods, d.reconciler = a.pods, a.reconciler
}

func (a *agent) newReporter() *reporter {
	past, err := history.Open(a.node.set.RunDir, time.Now())
	if err != nil {
		a.log.Warn("the history of gaps starts afresh", "error", err)
	}
	// On a small node the API server's work would slow down the ADDs that are in flight.
	adding := func() bool { return a.server.adds.Load() > 0 }
	return &reporter{
		log:     a.log,
		api:     a.api,
		metrics: a.metrics,
		history: past,
		patches: kube.NewOutbox(a.log, adding),
		events:  kube.NewOutbox(a.log, adding),
		wakeIn:  a.dispatcher.routine.wakeIn,
	}
}

// wireAnswers makes the parts that answer the runtime, the kubelet and the operator.
func (a *agent) wireAnswers() {
	r, d := a.reconciler, a.dispatcher
	a.server = &server{
		log:        a.log,
		pods:       a.pods,
		reconciler: r,
		sandboxes:  d.sandboxes,
		metrics:    a.metrics,
		began:      time.Now(),
		ready:      make(chan struct{}),
	}
	a.gate = &nri.Gate{
		// Istio's chart does not mount the socket.
		Sockets:  []string{a.node.set.NRISocket, settings.ThroughHostRoot(a.node.set.NRISocket)},
		Required: a.node.set.NRI == settings.On,
		Agent:    gateAgent{a.server, d.displaced},
		Log:      a.log,
	}
	a.health = &health{
		pods:       a.pods,
		schedulers: []*scheduler{d.urgent, d.routine},
		starts:     r.starts,
		conditions: []func() error{a.whyNotInstalled, a.whyNotServing},
	}
	if a.probes != nil {
		a.health.conditions = append(a.health.conditions, a.probes.problem)
	}
	a.operator = &operator{
		node:       a.node,
		pods:       a.pods,
		reconciler: r,
		installer:  a.installer,
		ztunnel:    a.ztunnel,
		health:     a.health,
		history:    r.reporter.history,
		turn:       make(chan struct{}, 1),
		examiner: &examiner{
			node:      a.node,
			api:       a.api,
			cache:     r.cache,
			installer: a.installer,
			ztunnel:   a.ztunnel,
			starts:    r.starts,
			gate:      a.gate,
			probes:    a.probes,
		},
	}
	a.server.operator = a.operator.answer
}

func newInstaller(log *slog.Logger, node *node, api *kube.Client, m *metrics) *install.Installer {
	set := node.set
	installer := install.New(set.Install, agentapi.ConfigEntry{
		Name:              agentapi.PluginType,
		Type:              agentapi.PluginType,
		RunDir:            set.RunDir,
		PodNamespace:      set.Namespace,
		Ambient:           set.Mesh.Ambient,
		Selectors:         set.Mesh.Selectors,
		ExcludeNamespaces: set.Mesh.ExcludeNamespaces,
		IPv6Primary:       set.Mesh.IPv6Primary,
		Preference:        node.pluginPreference(),
	}, log)
	installer.Count = func(result string) { m.installs.WithLabelValues(result).Inc() }
	installer.ReadHost = (&hostReader{api: api, namespace: set.Namespace, insists: set.Install.DropIn == settings.On}).read
	return installer
}

func (a *agent) whyNotInstalled() error {
	_, err := a.installer.State()
	return err
}

func (a *agent) whyNotServing() error {
	if !a.server.isReady() {
		return errUnlisted
	}
	return nil
}

// inChain is false under Multus, which calls the plugin only for the pods that ask for it.
func (a *agent) inChain() bool { return a.node.set.Install.Chained && a.whyNotInstalled() == nil }

// A group is goroutines that stop together.
type group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newGroup(parent context.Context) *group {
	ctx, cancel := context.WithCancel(parent)
	return &group{ctx: ctx, cancel: cancel}
}

func (g *group) run(work func(context.Context)) { g.running.Go(func() { work(g.ctx) }) }

func (g *group) stop() {
	g.cancel()
	g.running.Wait()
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
