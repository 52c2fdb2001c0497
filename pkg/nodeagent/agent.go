package nodeagent

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"

	"k8s.io/klog/v2"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox"
	"istio-cni/pkg/settings"
)

// Run runs the agent until ctx is done. Then it stays, hands the node back or uninstalls, as decide.Exit says.
func Run(ctx context.Context, set *settings.Settings) error {
	recent := &inspect.RecentLog{}
	log := set.Log.LoggerTo(io.MultiWriter(recent, os.Stderr))
	klog.SetSlogLogger(log)
	set.Mesh.OwnNamespace = set.Namespace
	// The API server's Service always has the cluster's primary family.
	apiService, _ := netip.ParseAddr(os.Getenv("KUBERNETES_SERVICE_HOST"))
	set.Mesh.IPv6Primary = apiService.Is6()

	machine, err := openMachine(ctx, set)
	if err != nil {
		return err
	}
	defer machine.close()
	api, err := kube.InCluster(set.Node)
	if err != nil {
		return fmt.Errorf("connecting to the API server: %w", err)
	}
	log.Info("starting", "version", agentapi.Version, "node", set.Node, "ambient", set.Mesh.Ambient,
		"backend", machine.Backend, "why", machine.BackendWhy)
	if set.ProtectRules == settings.On && machine.Unprotectable != nil {
		log.Warn("PROTECT_RULES has no effect here, so rules are healed as usual", "error", machine.Unprotectable)
	}

	queue := newQueue()
	env := environment{
		log:       log,
		recentLog: recent,
		set:       set,
		api:       api,
		machine:   machine.Machine,
		kernel:    machine,
		finder:    sandbox.NewFinder(machine.own, machine.Host),
		ztunnel:   zds.New(log, queue.wake),
		installer: install.New(set.Install, machine.configEntry(), log),
	}
	if machine.Host != nil {
		env.hostRule = machine.hostRule(queue.wakeProbeRule)
	}
	return newAgent(env, queue).run(ctx)
}

// An environment is all that the agent's parts use outside this package. Unit tests replace the interfaces.
type environment struct {
	log       *slog.Logger
	recentLog *inspect.RecentLog
	set       *settings.Settings
	api       *kube.Client
	machine   inspect.Machine
	kernel    kernel
	finder    *sandbox.Finder
	ztunnel   ztunnel
	installer installer
	// hostRule is nil if the agent has no way to the node's network namespace.
	hostRule hostRule
}

// kernel is what the agent needs of the machine that it runs on.
type kernel interface {
	// forPod returns the rules of one namespace. onChange is called when somebody else changes them.
	forPod(ns *netns.NS, onChange func()) sandbox.Kernel
	// watch delivers those calls until ctx is done.
	watch(ctx context.Context)
	// tryBackend returns why the kernel cannot hold the rules that this node's pods need most.
	tryBackend(ctx context.Context) error
	// istioFlavours returns the flavours of iptables in which to hand the node back.
	istioFlavours(ctx context.Context) rules.Flavours
}

// ztunnel is what the agent needs of zds.Server.
type ztunnel interface {
	inspect.Ztunnel
	Handle(context.Context, *net.UnixConn)
	Set(zds.Workload)
	Remove(uid string)
	Served(uid string) error
	Wait(ctx context.Context, uid string) error
	AwaitSnapshots(context.Context)
	Drain(context.Context)
}

// installer is what the agent needs of install.Installer.
type installer interface {
	inspect.Installer
	Sync(install.Host) []install.Result
	Wait(context.Context)
	Close()
	HandBack() error
	Uninstall() error
}

// newAgent makes the five parts. It returns the lifecycle, which runs the others.
func newAgent(env environment, queue *queue) *lifecycle {
	phase, metrics := newPhaseState(), newMetrics()
	cache := env.api.NewCache(env.log, env.set.Mesh.NamespaceLabelKeys(), func(uid string, change kube.Change) {
		metrics.reconciles.WithLabelValues(string(change)).Inc()
		queue.wake(uid)
	})
	var probes *probeRule
	if env.set.Mesh.Ambient {
		probes = &probeRule{hostRule: env.hostRule, log: env.log, metrics: metrics}
	}
	calls := &pluginCalls{set: env.set, installer: env.installer}

	reporter := newReporter(env, metrics)
	reconciler := newReconciler(env, cache, queue, reporter, probes, calls)
	health := &health{phase: phase, queue: queue, pods: reconciler, installer: env.installer, probes: probes, calls: calls}
	gate := newGate(env, phase, reconciler)
	inspector := &inspect.Inspector{
		Settings:  env.set,
		Machine:   env.machine,
		Pods:      reconciler,
		Health:    health,
		API:       env.api,
		Cache:     cache,
		Installer: env.installer,
		Ztunnel:   env.ztunnel,
		Gate:      gate,
		History:   reporter.history,
		Log:       env.recentLog,
	}
	if probes != nil {
		inspector.ProbeRule = probes
	}
	server := &server{
		log:        env.log,
		set:        env.set,
		phase:      phase,
		reconciler: reconciler,
		inspector:  inspector,
		health:     health,
		calls:      calls,
		metrics:    metrics,
	}
	l := &lifecycle{
		environment: env,
		phase:       phase,
		cache:       cache,
		queue:       queue,
		reconciler:  reconciler,
		reporter:    reporter,
		server:      server,
		gate:        gate,
		health:      health,
		probes:      probes,
		metrics:     metrics,
		daemonSet: &daemonSetPoller{
			api: env.api, cache: cache, set: env.set, history: reporter.history, tainted: make(chan struct{}, 1),
		},
	}
	metrics.addGauges(l)
	return l
}
