package integration

import (
	"errors"
	"flag"
	"maps"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

var (
	steps = flag.Int("steps", 200, "steps of the chaos test")
	seed  = flag.Uint64("seed", 1, "seed of the chaos and property tests")
)

const (
	settleEvery = 50
	// settleLimit covers the minute for which the agent keeps the record of a pod that no sync has seen, and a sweep.
	settleLimit = time.Minute + afterSweep
	// watchLag is the longest that a connected watch may take to tell the agent of a label.
	watchLag = 2 * time.Second
)

// A world is a node, and what should be true of it.
type world struct {
	dice
	t       *testing.T
	node    *Node
	agent   *Agent
	backend string
	ztunnel *ztunnel.Ztunnel
	// ztunnelDelay comes before each of its answers.
	ztunnelDelay atomic.Int64
	outage       bool
	// allowPatches is nil unless an admission policy refuses the agent's writes.
	allowPatches func()
	// These fill the disk of the run directory, and make room again.
	fillDisk, freeDisk func()

	namespaces []*district
	pods       []*resident
	history    []string
}

// A district is a namespace.
type district struct {
	name     string
	ambient  bool
	labelled time.Time
}

type resident struct {
	*Pod
	home     *district
	sidecar  bool
	label    string
	labelled time.Time
	// ownNAT says that its sandbox has a NAT rule that would take the application's connections.
	ownNAT bool
}

func (p *resident) mode() Mode {
	switch {
	case p.sidecar:
		return Sidecar
	case p.label == "ambient" || p.home.ambient && p.label != "none":
		return Ambient
	}
	return Free
}

// TestChaos does what happens to a busy node, in an order from the seed, under the race detector. It
// checks each pod at the moment that its ADD returns, and the whole node at each settling.
func TestChaos(t *testing.T) {
	t.Parallel()
	n := cluster.StartAnother(t).NewNode(t)
	n.AgentBinary = Repo("bin/race/install-cni")
	w := &world{dice: dice{rand.New(rand.NewPCG(*seed, 0))}, t: t, node: n, backend: "nftables"}
	w.fillDisk, w.freeDisk = n.LimitRunDir()
	for i := range 3 {
		w.namespaces = append(w.namespaces, &district{name: n.Namespace(i > 0), ambient: i > 0})
	}
	w.agent = n.StartAgent()
	w.connectZtunnel()
	defer func() {
		if t.Failed() {
			t.Logf("seed %d, on %s, since the last settling: %s", *seed, w.backend, strings.Join(w.history, ", "))
		}
	}()

	for step := 1; step <= *steps; step++ {
		w.step(step)
		if step%settleEvery == 0 || step == *steps {
			w.settle()
		}
		if step%1000 == 0 {
			t.Logf("seed %d: %d steps, %d pods", *seed, step, len(w.pods))
		}
	}
}

func (w *world) step(number int) {
	event := w.choose(number)
	var pod *resident
	if len(w.pods) > 0 {
		pod = w.pods[w.IntN(len(w.pods))]
	}
	w.history = append(w.history, event.name)
	if pod != nil {
		w.history[len(w.history)-1] += " (" + pod.String() + ")"
	}
	event.happen(w, pod)
}

// add does as the kubelet: a sandbox whose ADD fails is thrown away, and the pod waits.
func (w *world) add(pod *resident) { w.finishAdd(pod, pod.Call(Call{})) }

func (w *world) finishAdd(pod *resident, answer Answer) {
	if answer.Status != 0 {
		Must(w.t, Expect(answer.Code == 11, "ADD of %s failed with code %d: %s", pod, answer.Code, answer.Msg))
		pod.Must(Call{Verb: "DEL"})
		pod.DestroySandbox()
		return
	}
	// A label that the agent cannot have heard of yet excuses it.
	heard := !w.outage && time.Since(pod.labelled) > watchLag && time.Since(pod.home.labelled) > watchLag
	if mode := pod.mode(); mode == Sidecar || mode == Ambient && heard {
		Must(w.t, Expect(pod.isCaptured(), "the ADD of %s has returned, and it is not captured", pod))
		if mode == Ambient {
			Must(w.t, pod.ServedBy(w.ztunnel))
		}
	}
	pod.Run()
}

// isCaptured goes by real connections, out and in.
func (p *resident) isCaptured() bool {
	probe := p.Probe(4, Envoy)
	defer probe.Close()
	probe.Patience = 3 * time.Second
	return probe.Where("app tcp service:80") == "15001" && probe.Where("remote tcp pod:80") == "15006"
}

// settle ends the faults, and waits until all is as it should be.
func (w *world) settle() {
	// Asking for the status wakes the pods that are wrong, so now and then the agent must manage without.
	if w.IntN(8) > 0 {
		w.expectNoLie()
	}
	w.setOutage(false)
	w.ztunnelDelay.Store(0)
	w.freeDisk()
	Eventually(w.t, settleLimit, w.agent.Ready)
	for _, pod := range w.pods {
		Eventually(w.t, settleLimit, func() error {
			if pod.NS == nil {
				pod.renew()
				w.add(pod)
			}
			return Expect(pod.NS != nil, "%s does not start", pod)
		})
	}
	if w.allowPatches != nil {
		Eventually(w.t, settleLimit, w.verifyRefusalsShow)
		w.allowPatches()
		w.allowPatches = nil
	}
	Eventually(w.t, settleLimit, func() error { return errors.Join(w.verifyPods(), w.verifyNode()) })
	Eventually(w.t, settleLimit, w.verifyStatus)
	Eventually(w.t, settleLimit, w.verifyRecords)
	Must(w.t, w.agent.Live())
	w.history = nil
}

// expectNoLie holds the status against real packets while the faults last. A pod may be changing its
// mode just then, so only a claim that outlasts three looks counts.
func (w *world) expectNoLie() {
	suspects := slices.Clone(w.pods)
	for range 3 {
		statuses, err := w.agent.Statuses()
		if err != nil {
			// An agent that has yet to start claims nothing.
			return
		}
		suspects = slices.DeleteFunc(suspects, func(pod *resident) bool {
			return pod.NS == nil || statuses[pod.String()].State != agentapi.Captured || pod.isCaptured()
		})
		if len(suspects) == 0 {
			return
		}
	}
	w.t.Fatalf("the status says captured of %v, and packets say otherwise", suspects)
}

// verifyRefusalsShow wants no pod called healthy whose annotation says the opposite of its mode.
func (w *world) verifyRefusalsShow() error {
	statuses, err := w.agent.Statuses()
	for _, pod := range w.pods {
		status := statuses[pod.String()]
		isAnnotatedRightly := pod.Annotated(pod.mode() == Ambient) == nil
		isHonest := isAnnotatedRightly || strings.Contains(status.Problem, "the policy forbids it")
		err = errors.Join(err, Expect(isHonest, "%s has the wrong annotation, and the status %+v", pod, status))
	}
	return err
}

func (w *world) verifyPods() (err error) {
	for _, pod := range w.pods {
		switch pod.mode() {
		case Sidecar:
			err = errors.Join(err, pod.Is(Sidecar), pod.Annotated(false))
		case Ambient:
			err = errors.Join(err, enrolled(pod.Pod, w.ztunnel)())
		default:
			err = errors.Join(err, released(pod.Pod, w.ztunnel)())
		}
	}
	return err
}

var podAddresses = regexp.MustCompile(`10\.12[89]\.\d+\.\d+`)

// verifyNode wants nothing held for a pod that has gone.
func (w *world) verifyNode() (err error) {
	var ambientIPs []string
	live, records := map[netns.ID]bool{}, map[string]bool{}
	for _, pod := range w.pods {
		live[pod.NS.ID], records[pod.UID+".json"] = true, true
		if pod.mode() == Ambient {
			ambientIPs = append(ambientIPs, pod.IPs[0].String())
		}
	}
	for id := range w.agent.Holds() {
		err = errors.Join(err, Expect(live[id], "the agent holds a dead namespace"))
	}
	files, _ := os.ReadDir(w.node.RunDir + "/sandboxes")
	for _, file := range files {
		err = errors.Join(err, Expect(records[file.Name()], "%s is left over", file.Name()))
	}

	probed := podAddresses.FindAllString(netState(w.t, w.node.NS), -1)
	slices.Sort(probed)
	slices.Sort(ambientIPs)
	served := slices.Collect(maps.Keys(w.ztunnel.Workloads()))
	return errors.Join(err, w.agent.Ready(),
		Expect(slices.Equal(probed, ambientIPs), "the probe rule has %v, want %v", probed, ambientIPs),
		Expect(len(served) == len(ambientIPs), "ztunnel has %d pods, want %d", len(served), len(ambientIPs)))
}

// verifyRecords wants each mesh pod's record to be on the disk, however full that has been.
func (w *world) verifyRecords() (err error) {
	for _, pod := range w.pods {
		text := Read(w.node.RunDir + "/sandboxes/" + pod.UID + ".json")
		says := map[Mode]string{Sidecar: `"sidecar"`, Ambient: `"ambient"`}[pod.mode()]
		err = errors.Join(err, Expect(strings.Contains(text, says), "the record of %s is %q", pod, text))
	}
	return err
}

// verifyStatus wants the status to say of every pod what the packets have just shown, and to name no other.
func (w *world) verifyStatus() error {
	statuses, err := w.agent.Statuses()
	words := map[Mode]string{Free: "none outside", Sidecar: "sidecar captured", Ambient: "ambient captured"}
	for _, pod := range w.pods {
		status := statuses[pod.String()]
		namesOwnNAT := strings.Contains(strings.Join(status.Caveats, " "), "NAT rules of its own")
		isTrue := string(status.Mode)+" "+string(status.State) == words[pod.mode()] &&
			(namesOwnNAT || !pod.ownNAT || pod.mode() == Free)
		err = errors.Join(err, Expect(isTrue, "%s is %s, and its status is %+v", pod, words[pod.mode()], status))
	}
	countErr := Expect(len(statuses) == len(w.pods), "the status has %d pods, want %d", len(statuses), len(w.pods))
	return errors.Join(err, countErr)
}
