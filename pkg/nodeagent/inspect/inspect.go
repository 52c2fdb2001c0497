// Package inspect answers the operator's questions about one node: status, explain, doctor, report and bundle.
//
// It reads the kernel as it is now, and writes nothing. doctor.go has the node's checks, each a pure function of
// facts, and docs/troubleshooting.md has a section for each.
package inspect

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/rules"
	"istio-cni/pkg/settings"
)

// answerTimeout bounds one answer, with the wait for those before it.
const answerTimeout = 30 * time.Second

// Questions are the requests that Answer takes.
var Questions = []agentapi.Op{agentapi.Status, agentapi.Explain, agentapi.Doctor, agentapi.Report, agentapi.Bundle}

// Pods is how the inspector sees the agent's pods.
type Pods interface {
	// InspectAll returns every pod that has not finished.
	InspectAll(context.Context) []Pod
	// Inspect returns one pod, or kube.ErrNoPod.
	Inspect(ctx context.Context, namespace, name string) (Pod, error)
	// DumpRules returns what the kernel holds for a pod.
	DumpRules(ctx context.Context, uid string) (string, error)
}

// A Pod is one pod as it is now.
type Pod struct {
	agentapi.PodStatus
	Object  *kube.Pod
	Capture rules.Capture
	// Edited says that Capture was fixed before the annotations last changed.
	Edited bool
	// Addrs are those of its sandbox or, with none, those that the kubelet reports.
	Addrs []netip.Addr
	// MayHaveRules says that it has a sandbox, which has rules or should have.
	MayHaveRules bool
	// NS is the sandbox of a mesh pod, which may be closed at any time. The kubelet would probe it at ProbeAddrs.
	NS         *netns.NS
	ProbeAddrs []netip.Addr
	// SandboxedRuntime is its runtime class, if that has a network stack of its own.
	SandboxedRuntime string
	AnnotationErr    error
	Contested        bool
	// BadAnnotation says that the pod is held back by an annotation of its own.
	BadAnnotation bool
}

// A Machine is what the agent has learnt of its node at its start.
type Machine struct {
	// Host is the node's network namespace. It is nil without the node's /proc.
	Host       *netns.NS
	Backend    rules.Backend
	BackendWhy string
	// CanEnter says that the agent may enter namespaces. Without SYS_ADMIN it leaves that to the plugin.
	CanEnter bool
	// Unprotectable is why rules cannot be protected here. It is nil with PROTECT_RULES=false.
	Unprotectable error
}

// CanGate reports whether the agent runs the NRI gate, given the setting. Without SYS_ADMIN and the node's /proc
// the gate could neither capture a pod nor tell one on the host's network, so it then runs only if it must.
func (m Machine) CanGate(choice settings.Choice) bool {
	return choice == settings.On || choice == settings.Auto && m.Host != nil && m.CanEnter
}

// Health is the agent's view of itself.
type Health interface {
	WhyUnready() error
	// UncalledPods counts the pods that have started without the plugin, if that has never been called.
	UncalledPods() int
}

// Installer is what the inspector needs of install.Installer.
type Installer interface {
	State() (config string, err error)
	DropIn() agentapi.Guard
	Inspect() []agentapi.Finding
	Configs() map[string]string
}

// Ztunnel is what the inspector needs of zds.Server.
type Ztunnel interface {
	Connections() int
	Ready() bool
}

// ProbeRule is the node's rule for health probes.
type ProbeRule interface {
	Problem() error
	Dump(context.Context) (string, error)
	BehindBranchENI([]netip.Addr) ([]netip.Addr, error)
}

// An Inspector answers one question at a time, which bounds what questions can cost.
type Inspector struct {
	Settings  *settings.Settings
	Machine   Machine
	Pods      Pods
	Health    Health
	API       *kube.Client
	Cache     *kube.Cache
	Installer Installer
	Ztunnel   Ztunnel
	Gate      *nri.Gate
	History   *history.Log
	Log       *RecentLog
	// ProbeRule is nil with ambient mode off.
	ProbeRule ProbeRule

	once sync.Once
	busy *semaphore.Weighted
}

// Answer answers one of the Questions.
func (in *Inspector) Answer(ctx context.Context, question agentapi.Request) agentapi.Reply {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	in.once.Do(func() { in.busy = semaphore.NewWeighted(1) })
	if err := in.busy.Acquire(ctx, 1); err != nil {
		return agentapi.Reply{Error: "the agent is busy with other questions"}
	}
	defer in.busy.Release(1)

	if question.Op == agentapi.Explain {
		return in.explain(ctx, question.Sandbox.Namespace, question.Sandbox.Name)
	}
	pods := in.Pods.InspectAll(ctx)
	slices.SortFunc(pods, func(a, b Pod) int { return byName(a.PodStatus, b.PodStatus) })
	switch question.Op {
	case agentapi.Doctor:
		return agentapi.Reply{Findings: in.findings(ctx, pods)}
	case agentapi.Report:
		return agentapi.Reply{Node: in.status(pods), History: in.report(pods)}
	case agentapi.Bundle:
		return in.bundle(ctx, pods)
	}
	return agentapi.Reply{Node: in.probedStatus(ctx, pods)}
}

func byName(a, b agentapi.PodStatus) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
