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
	"testing"
	"time"

	"istio-cni/internal/kernel/netns"
	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

var (
	steps = flag.Int("steps", 150, "steps of the chaos test")
	seed  = flag.Uint64("seed", 1, "seed of the chaos and property tests")
)

// A world is a node, and what should be true of it.
type world struct {
	dice
	t       *testing.T
	node    *Node
	agent   *Agent
	ztunnel *ztunnel.Ztunnel
	outage  bool
	// namespaces says which are in the ambient mesh.
	namespaces map[string]bool
	pods       []*resident
	history    []string
}

type resident struct {
	*Pod
	sidecar bool
	label   string
}

func TestChaos(t *testing.T) {
	n := newNode(t)
	n.AgentBinary = Repo("bin/race/install-cni")
	w := &world{dice: dice{rand.New(rand.NewPCG(*seed, 0))}, t: t, node: n, namespaces: map[string]bool{}}
	for i := range 3 {
		w.namespaces[n.Namespace(i > 0)] = i > 0
	}
	w.agent, w.ztunnel = n.StartAgent(), n.StartZtunnel()
	defer func() {
		if t.Failed() {
			t.Logf("seed %d, since the last settling: %s", *seed, strings.Join(w.history, ", "))
		}
	}()
	for step := 1; step <= *steps; step++ {
		if w.step(); step%25 == 0 || step == *steps {
			w.settle()
		}
		if step%250 == 0 {
			t.Logf("seed %d: %d steps, %d pods", *seed, step, len(w.pods))
		}
	}
}

func (w *world) step() {
	action := w.one("create", "create", "create", "create", "missed", "sandbox", "sandbox", "pod label", "pod label", "namespace label", "namespace label",
		"delete", "delete", "delete without DEL", "kill agent", "switch back end", "ztunnel", "API", "flush pod", "flush node")
	if len(w.pods) < 3 {
		action = "create"
	} else if len(w.pods) > 20 {
		action = "delete"
	}
	var pod *resident
	if len(w.pods) > 0 {
		pod = w.pods[w.IntN(len(w.pods))]
	}
	n, namespace := w.node, w.one(slices.Sorted(maps.Keys(w.namespaces))...)
	switch action {
	case "create", "missed":
		pod = &resident{sidecar: w.IntN(3) == 0}
		pod.Pod = n.NewPod(namespace, Spec{Sidecar: pod.sidecar})
		if w.pods = append(w.pods, pod); action == "missed" {
			pod.Run()
		} else {
			w.add(pod)
		}
	case "sandbox":
		pod.Must(Call{Verb: "DEL"})
		pod.NewSandbox()
		w.add(pod)
	case "pod label":
		pod.label = w.one("ambient", "none", "other")
		pod.Patch("labels", Object{AmbientLabel: pod.label})
	case "namespace label":
		w.namespaces[namespace] = !w.namespaces[namespace]
		n.Label(namespace, w.namespaces[namespace])
	case "delete", "delete without DEL":
		if action == "delete" {
			pod.Must(Call{Verb: "DEL"})
		}
		pod.DestroySandbox()
		pod.Delete()
		w.pods = slices.DeleteFunc(w.pods, func(p *resident) bool { return p == pod })
	case "kill agent", "switch back end":
		w.restartAgent(action == "switch back end")
	case "ztunnel":
		Must(w.t, w.ztunnel.Stop())
		w.ztunnel = n.ConnectZtunnel(nil)
	case "API":
		w.setOutage(!w.outage)
	case "flush pod":
		flush(w.t, pod.NS)
	case "flush node":
		flush(w.t, n.NS)
	}
	w.history = append(w.history, action+" "+pod.String()+" "+namespace)
}

func (w *world) restartAgent(otherBackend bool) {
	Must(w.t, Expect(!w.agent.Exited(), "the agent died:\n%s", Tail(w.node.Log(), 80)))
	w.agent.Kill()
	var backend Env
	if otherBackend {
		backend = Backends[w.one(slices.Sorted(maps.Keys(Backends))...)]
	}
	w.agent = w.node.LaunchAgent(backend)
}

func (w *world) setOutage(on bool) {
	if on && !w.outage {
		w.node.CutAPI()
	} else if !on && w.outage {
		w.node.RestoreAPI()
	}
	w.outage = on
}

// add does as the kubelet: a sandbox whose ADD fails is thrown away, and the pod waits.
func (w *world) add(pod *resident) {
	answer := pod.Call(Call{})
	if answer.Status == 0 {
		pod.Run()
		return
	}
	Must(w.t, Expect(answer.Code == 11, "ADD of %s failed with code %d: %s", pod, answer.Code, answer.Msg))
	pod.Must(Call{Verb: "DEL"})
	pod.DestroySandbox()
}

func (w *world) settle() {
	w.setOutage(false)
	// client-go backs off for up to a minute after an outage.
	const limit = 90 * time.Second
	Eventually(w.t, limit, w.agent.Ready)
	for _, pod := range w.pods {
		Eventually(w.t, limit, func() error {
			if pod.NS == nil {
				pod.NewSandbox()
				w.add(pod)
			}
			return Expect(pod.NS != nil, "%s does not start", pod)
		})
	}
	Eventually(w.t, limit, w.verify)
	w.history = nil
}

func (w *world) verify() error {
	var errs []error
	var ambientIPs []string
	live := map[netns.ID]bool{}
	for _, pod := range w.pods {
		live[pod.NS.ID] = true
		switch {
		case pod.sidecar:
			errs = append(errs, pod.Is(Sidecar), pod.Annotated(false))
		case pod.label == "ambient" || w.namespaces[pod.Namespace] && pod.label != "none":
			errs, ambientIPs = append(errs, enrolled(pod.Pod, w.ztunnel)()), append(ambientIPs, pod.IPs[0].String())
		default:
			errs = append(errs, released(pod.Pod, w.ztunnel)())
		}
	}
	for id := range w.agent.Holds() {
		errs = append(errs, Expect(live[id], "the agent holds a dead namespace"))
	}
	records, _ := os.ReadDir(w.node.RunDir + "/sandboxes")
	for _, record := range records {
		errs = append(errs, Expect(slices.ContainsFunc(w.pods, func(p *resident) bool { return p.UID+".json" == record.Name() }), "%s is left over", record.Name()))
	}
	probed := regexp.MustCompile(`10\.12[89]\.\d+\.\d+`).FindAllString(netState(w.t, w.node.NS), -1)
	slices.Sort(probed)
	slices.Sort(ambientIPs)
	return errors.Join(errors.Join(errs...), w.agent.Ready(), Expect(slices.Equal(probed, ambientIPs), "the probe rule has %v, want %v", probed, ambientIPs),
		Expect(len(w.ztunnel.Workloads()) == len(ambientIPs), "ztunnel has %d pods, want %d", len(w.ztunnel.Workloads()), len(ambientIPs)))
}
