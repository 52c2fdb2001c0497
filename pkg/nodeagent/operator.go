package nodeagent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/install"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/zds"
	"istio-cni/pkg/rules"
)

const (
	operatorTimeout = 30 * time.Second
	// inspectWait is how long an answer waits for one pod that the agent is busy with.
	inspectWait = 2 * time.Second
)

// An operator answers people's questions. It reads the kernel as it is now, writes nothing, and wakes
// the pods that it finds wrong.
type operator struct {
	node       *node
	pods       *podTable
	reconciler *reconciler
	installer  *install.Installer
	ztunnel    *zds.Server
	health     *health
	history    *history.Log
	recentLog  *recentLog
	examiner   *examiner
	// turn lets one question at a time through, which bounds what they can cost.
	turn chan struct{}
}

func (op *operator) answer(ctx context.Context, request agentapi.Request) agentapi.Reply {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	select {
	case op.turn <- struct{}{}:
		defer func() { <-op.turn }()
	case <-ctx.Done():
		return agentapi.Reply{Error: "the agent is busy with other questions"}
	}

	switch request.Op {
	case agentapi.Status:
		return agentapi.Reply{Node: op.status(op.survey(ctx, nil))}
	case agentapi.Explain:
		return op.explain(ctx, request.Sandbox.Namespace, request.Sandbox.Name)
	case agentapi.Doctor:
		return agentapi.Reply{Findings: op.examiner.findings(ctx, op.survey(ctx, nil))}
	case agentapi.Report:
		pods := op.survey(ctx, nil)
		return agentapi.Reply{Node: op.status(pods), History: op.report(pods)}
	case agentapi.Bundle:
		return op.bundle(ctx)
	default:
		// It comes from a newer plugin, which can manage alone.
		return decline("the agent does not know the request %q", request.Op)
	}
}

// An inspection is one pod as it is now.
type inspection struct {
	agentapi.PodStatus
	obj     *kube.Pod
	outcome outcome
	// target is nil if the pod has no sandbox.
	target    *probeTarget
	contested bool
}

// survey inspects every pod that has not finished, in order of name. It calls also, if that is not
// nil, under each pod's lock.
func (op *operator) survey(ctx context.Context, also func(*pod)) (pods []inspection) {
	cache := op.reconciler.cache
	var uids []string
	for _, obj := range cache.Pods() {
		uids = append(uids, string(obj.UID))
	}
	if !op.reconciler.listed.Load() {
		uids = nil
		for _, p := range op.pods.all() {
			uids = append(uids, p.uid)
		}
	}

	var mu sync.Mutex
	busy := op.pods.each(ctx, uids, workers, inspectWait, func(p *pod) {
		if !op.isKnown(p) || p.obj.Finished() {
			return
		}
		found := op.inspect(ctx, p)
		mu.Lock()
		defer mu.Unlock()
		pods = append(pods, found)
		if also != nil {
			also(p)
		}
	})
	for _, uid := range busy {
		if obj, namespace := cachedByUID(cache, uid); namespace != nil {
			pods = append(pods, busyPod(obj, op.reconciler.forNewSandbox(obj, namespace)))
		}
	}
	slices.SortFunc(pods, func(a, b inspection) int { return byName(a.PodStatus, b.PodStatus) })
	return pods
}

func cachedByUID(cache *kube.Cache, uid string) (*kube.Pod, *kube.Namespace) {
	obj := cache.Pod(uid)
	if obj == nil {
		return nil, nil
	}
	return obj, cache.Namespace(obj.Namespace)
}

func byName(a, b agentapi.PodStatus) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func (op *operator) isKnown(p *pod) bool {
	if op.reconciler.listed.Load() {
		return op.reconciler.refresh(p)
	}
	return p.unlisted && p.slot.Current != nil
}

// busyPod is a pod that could not be looked at. Its last outcome is no evidence of the present.
func busyPod(obj *kube.Pod, plan plan) inspection {
	return inspection{obj: obj, PodStatus: agentapi.PodStatus{
		Namespace: obj.Namespace,
		Name:      obj.Name,
		UID:       string(obj.UID),
		Mode:      plan.Mode,
		State:     agentapi.Unknown,
		Reason:    plan.Reason,
		Problem:   "the agent is busy with it",
	}}
}

// inspect needs the pod's lock.
func (op *operator) inspect(ctx context.Context, p *pod) inspection {
	o := op.reconciler.converge(ctx, p, decide.Inspect)
	last := p.published.Load()
	found := inspection{PodStatus: statusOf(p, o), obj: p.obj, outcome: o}
	found.contested = p.capture.pace.Contested(time.Now())
	if found.State != last.status.State || o.facts.Drift != "" {
		op.pods.wake(p.uid)
	}
	if found.State == agentapi.Uncaptured && last.status.State == agentapi.Uncaptured {
		// That one says why the rules could not be put in place.
		found.Problem = last.status.Problem
	}
	if o.plan.err != nil && found.Problem == "" {
		found.State, found.Problem = agentapi.Uncaptured, oneLine(o.plan.err)
	}

	box := p.slot.Current
	if box == nil || o.plan.Mode == mesh.None {
		found.Exemptions = o.plan.Capture.Exemptions(p.obj.IPs())
		return found
	}
	found.Exemptions = o.plan.Capture.Exemptions(box.Addrs)
	found.Caveats = op.caveats(p)
	found.target = &probeTarget{ns: box.Handle, addrs: box.VouchedFor(p.obj.IPs())}
	return found
}

// caveats names what is known to weaken the capture of a pod that has a sandbox.
func (op *operator) caveats(p *pod) (caveats []string) {
	box := p.slot.Current
	kernel := box.Kernel.State()
	const ownFirst = "rules of its own come first and can exempt traffic"
	switch {
	case kernel.Backend != "" && kernel.Backend != op.node.backend:
		caveats = append(caveats, fmt.Sprintf("it stays on %s, where %s", kernel.Backend, ownFirst))
	case kernel.OwnFirst:
		caveats = append(caveats, ownFirst)
	}
	switch {
	case kernel.OwnNAT && kernel.Backend == rules.Nftables:
		caveats = append(caveats, "it has NAT rules of its own; capture comes first, and their RETURN exempts nothing")
	case kernel.OwnNAT:
		caveats = append(caveats, "it has NAT rules of its own, which can exempt traffic if they come first")
	}
	if kernel.Unprotected != "" {
		caveats = append(caveats, "its rules are not protected: "+kernel.Unprotected)
	}
	if p.capture.pace.Contested(time.Now()) {
		caveats = append(caveats, "something keeps undoing its rules")
	}
	if class := p.obj.Spec.RuntimeClassName; op.reconciler.runtimes.isUnread(class) {
		caveats = append(caveats, fmt.Sprintf(
			"its runtime class %s could not be read; under gVisor or Kata, no rule would reach it", class))
	}
	if box.Guessed {
		caveats = append(caveats, "its sandbox was found by its address alone")
	}
	return caveats
}

func (op *operator) status(pods []inspection) *agentapi.NodeStatus {
	set := op.node.set
	status := &agentapi.NodeStatus{
		Name:       set.Node,
		Version:    agentapi.Version,
		Backend:    op.node.backend,
		BackendWhy: op.node.backendWhy,
		Ambient:    set.Mesh.Ambient,
		Ztunnels:   op.ztunnel.Connections(),
		Protection: op.node.protection(),
		Guards:     op.guards(),
		Pods:       make([]agentapi.PodStatus, 0, len(pods)),
	}
	status.Config, _ = op.installer.State()
	if err := op.health.unready(); err != nil {
		status.Problem = oneLine(err)
	}
	if !op.reconciler.cache.Connected() {
		status.Caveats = append(status.Caveats,
			"the API server is not connected, so new pods and changed labels may be missing here")
	}
	for _, found := range pods {
		status.Pods = append(status.Pods, found.PodStatus)
	}
	return status
}

func (op *operator) explain(ctx context.Context, namespace, name string) agentapi.Reply {
	noPod := agentapi.Reply{Error: fmt.Sprintf(
		"the node %s has no pod %s/%s; ask the agent on the pod's node", op.node.set.Node, namespace, name)}
	obj := op.reconciler.cache.PodNamed(namespace, name)
	if !op.reconciler.listed.Load() {
		return agentapi.Reply{Error: errUnlisted.Error()}
	}
	if obj == nil {
		return noPod
	}
	p, err := op.pods.lock(ctx, string(obj.UID))
	if err != nil {
		return agentapi.Reply{Error: "the agent is still busy with " + obj.Ref().String()}
	}
	defer op.pods.unlock(p)
	if !op.isKnown(p) {
		return noPod
	}

	found := op.inspect(ctx, p)
	if p.obj.Finished() {
		found.State, found.Problem = agentapi.Waiting, ""
	}
	explanation := &agentapi.Explanation{
		PodStatus:   found.PodStatus,
		Capture:     found.outcome.plan.Capture,
		Edited:      found.outcome.plan.edited,
		Addresses:   p.obj.IPs(),
		Annotations: p.obj.Annotations,
	}
	if box := p.slot.Current; box != nil {
		explanation.Addresses = box.Addrs
	}
	return agentapi.Reply{Pod: explanation, Node: op.status(nil)}
}
