package integration

import (
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

// A chaosEvent is something that happens to a node. It is given one of the pods, to use or not.
type chaosEvent struct {
	name string
	// weight is low for the events that take seconds.
	weight int
	happen func(*world, *resident)
}

var chaosEvents = []chaosEvent{
	{"create", 160, func(w *world, _ *resident) { w.add(w.create()) }},
	{"delete", 110, (*world).remove},
	{"delete without DEL", 50, (*world).forget},
	{"miss the plugin", 40, func(w *world, _ *resident) { w.create().Run() }},
	{"new sandbox", 70, (*world).restart},
	{"overlap ADDs and DELs", 60, (*world).overlap},
	{"label a pod", 80, (*world).labelPod},
	{"label a namespace", 40, func(w *world, pod *resident) { w.flip(pod.home) }},
	{"flush a pod", 50, (*world).flushPod},
	{"flush the node", 20, func(w *world, _ *resident) { flush(w.t, w.node.NS) }},
	{"write the pod's own NAT", 40, (*world).writeOwnNAT},
	{"freeze the agent", 30, (*world).startWhileFrozen},
	{"kill the agent", 15, func(w *world, _ *resident) { w.restartAgent(w.backend) }},
	{"switch the back end", 8, (*world).switchBackend},
	{"restart ztunnel", 20, (*world).restartZtunnel},
	{"slow ztunnel", 15, (*world).slowZtunnel},
	{"lose or regain the API server", 6, func(w *world, _ *resident) { w.setOutage(!w.outage) }},
	{"long outage", 1, (*world).startAfterLongOutage},
	{"refuse patches", 1, (*world).refusePatches},
	{"fill the disk", 5, func(w *world, _ *resident) { w.fillDisk() }},
	{"stop under a slow API server", 2, (*world).stopUnderSlowServer},
	{"restore etcd", 1, (*world).restoreEtcd},
}

// choose goes by weight, except that each event has one early turn, so that a short run has them all.
func (w *world) choose(step int) chaosEvent {
	const fewest, most, turnEvery = 4, 16, 9
	switch {
	case len(w.pods) < fewest:
		return chaosEvents[0]
	case step%turnEvery == 0 && step/turnEvery < len(chaosEvents):
		return chaosEvents[step/turnEvery]
	case len(w.pods) > most:
		return chaosEvents[1]
	}
	total := 0
	for _, event := range chaosEvents {
		total += event.weight
	}
	left := w.IntN(total)
	for _, event := range chaosEvents {
		left -= event.weight
		if left < 0 {
			return event
		}
	}
	panic("the weights do not add up")
}

func (w *world) create() *resident {
	return w.createIn(w.namespaces[w.IntN(len(w.namespaces))], w.IntN(3) == 0)
}

func (w *world) createIn(home *district, sidecar bool) *resident {
	pod := &resident{Pod: w.node.NewPod(home.name, Spec{Sidecar: sidecar}), home: home, sidecar: sidecar}
	w.pods = append(w.pods, pod)
	return pod
}

func (w *world) remove(pod *resident) {
	pod.Must(Call{Verb: "DEL"})
	w.forget(pod)
}

func (w *world) forget(pod *resident) {
	pod.DestroySandbox()
	pod.Delete()
	w.pods = slices.DeleteFunc(w.pods, func(other *resident) bool { return other == pod })
}

func (p *resident) renew() {
	p.NewSandbox()
	p.ownNAT = false
}

func (w *world) restart(pod *resident) {
	pod.Must(Call{Verb: "DEL"})
	pod.renew()
	w.add(pod)
}

// overlap gives three pods new sandboxes at once. Each DEL races the ADD of the next sandbox.
func (w *world) overlap(*resident) {
	var running sync.WaitGroup
	answers := make([]Answer, 3)
	chosen := w.Perm(len(w.pods))[:len(answers)]
	for i, at := range chosen {
		pod := w.pods[at]
		lateDel := Call{Verb: "DEL", Env: Env{"CNI_CONTAINERID": pod.ContainerID, "CNI_NETNS": ""}}
		pod.renew()
		running.Go(func() { pod.Call(lateDel) })
		running.Go(func() { answers[i] = pod.Call(Call{}) })
	}
	running.Wait()
	for i, at := range chosen {
		w.finishAdd(w.pods[at], answers[i])
	}
}

// startWhileFrozen lets a pod's first ADD time out on a frozen agent, which thaws during the next.
func (w *world) startWhileFrozen(pod *resident) {
	const patience = 60 * time.Millisecond
	pod.Must(Call{Verb: "DEL"})
	thaw := w.agent.Freeze()
	pod.renew()
	pod.Call(Call{Timeout: patience})
	if w.IntN(2) == 0 {
		pod.Call(Call{Verb: "DEL", Timeout: patience})
	}
	pod.renew()
	time.AfterFunc(patience, thaw)
	began := time.Now()
	answer := pod.Call(Call{})
	// An agent that was frozen before it listened holds nobody up.
	time.Sleep(time.Until(began.Add(2 * patience)))
	w.finishAdd(pod, answer)
}

func (w *world) labelPod(pod *resident) {
	pod.label = w.one("ambient", "none", "other")
	pod.Patch("labels", Object{AmbientLabel: pod.label})
	pod.labelled = time.Now()
}

func (w *world) flip(home *district) {
	home.ambient = !home.ambient
	w.node.Label(home.name, home.ambient)
	home.labelled = time.Now()
}

func (w *world) flushPod(pod *resident) {
	if pod.NS != nil {
		flush(w.t, pod.NS)
		pod.ownNAT = false
	}
}

// writeOwnNAT adds a rule as a program in the pod would, after ours. On iptables it could come first by right.
func (w *world) writeOwnNAT(pod *resident) {
	if pod.NS == nil || w.backend != "nftables" {
		return
	}
	Run(w.t, pod.NS, `table ip own { chain out { type nat hook output priority -100; tcp dport 80 dnat to 192.0.2.7; }; }`,
		"nft", "-f", "-")
	pod.ownNAT = true
}

func (w *world) switchBackend(*resident) {
	for _, pod := range w.pods {
		if pod.ownNAT && pod.NS != nil {
			Run(w.t, pod.NS, "", "nft", "delete", "table", "ip", "own")
			pod.ownNAT = false
		}
	}
	w.restartAgent(w.one(append(slices.Sorted(maps.Keys(Backends)), "nftables")...))
}

func (w *world) restartAgent(backend string) {
	Must(w.t, Expect(!w.agent.Exited(), "the agent died:\n%s", Tail(w.node.Log(), 80)))
	w.agent.Kill()
	w.backend = backend
	w.agent = w.node.LaunchAgent(Backends[backend])
}

func (w *world) connectZtunnel() {
	w.ztunnel = w.node.ConnectZtunnel(func(ztunnel.Request) error {
		time.Sleep(time.Duration(w.ztunnelDelay.Load()))
		return nil
	})
}

func (w *world) restartZtunnel(*resident) {
	Must(w.t, w.ztunnel.Stop())
	w.connectZtunnel()
}

func (w *world) slowZtunnel(*resident) {
	w.ztunnelDelay.Store(int64(time.Duration(w.IntN(80)) * time.Millisecond))
}

func (w *world) setOutage(on bool) {
	switch {
	case on && !w.outage:
		w.node.CutAPI()
	case !on && w.outage:
		w.node.RestoreAPI()
	}
	w.outage = on
}

// startAfterLongOutage starts a pod that the agent knows, while the agent's watch is still backing off
// and has not heard that the pod's namespace has joined the mesh.
func (w *world) startAfterLongOutage(*resident) {
	w.awaitReady()
	home := w.namespaces[0]
	if home.ambient {
		w.flip(home)
	}
	pod := w.createIn(home, false)
	Eventually(w.t, settleLimit, func() error {
		statuses, _ := w.agent.Statuses()
		return Expect(statuses[pod.String()].Mode == "none", "the agent has not heard of %s", pod)
	})
	w.setOutage(true)
	w.flip(home)
	time.Sleep(2 * watchLag)
	w.setOutage(false)
	w.add(pod)
}

func (w *world) refusePatches(pod *resident) {
	if w.allowPatches == nil {
		w.allowPatches = w.node.RefusePatches(pod.Pod)
	}
}

// awaitReady ends the faults that keep the agent from being ready.
func (w *world) awaitReady() {
	w.setOutage(false)
	w.freeDisk()
	Eventually(w.t, settleLimit, w.agent.Ready)
}

// stopUnderSlowServer wants an uninstall exactly if the DaemonSet has left the node, however late the agent hears.
func (w *world) stopUnderSlowServer(*resident) {
	w.awaitReady()
	selectNodes := func(selector Object) {
		template := Object{"spec": Object{"nodeSelector": selector}}
		w.node.API(w.t, "PATCH", w.node.DaemonSet(), Object{"spec": Object{"template": template}})
	}
	uninstalls := w.IntN(2) == 0
	if uninstalls {
		selectNodes(Object{"pool": "other"})
	}
	thawed := make(chan struct{})
	thaw := w.node.Freeze(w.t)
	time.AfterFunc(1700*time.Millisecond, func() {
		defer close(thawed)
		thaw()
	})
	w.agent.Stop()
	<-thawed
	Must(w.t, Expect((w.node.Installed() != nil) == uninstalls, "the config is now %s", Read(w.node.Conflist)))
	selectNodes(nil)
	w.agent = w.node.StartAgent(Backends[w.backend])
}

// restoreEtcd takes the cluster back by writes that the agent has seen, and that change nothing else.
func (w *world) restoreEtcd(pod *resident) {
	w.awaitReady()
	restore := w.node.BackUp(w.t)
	for i := range 100 {
		edit := Object{"metadata": Object{"labels": Object{"edit": strconv.Itoa(i)}}}
		w.node.API(w.t, "PATCH", "/api/v1/namespaces/"+pod.home.name, edit)
	}
	pod.Patch("labels", Object{"edit": "last"})
	time.Sleep(watchLag / 4)
	restore()
}
