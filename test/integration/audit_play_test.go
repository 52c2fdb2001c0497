package integration

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

// A play is a history that is being played against a real agent, while packets flow.
type play struct {
	*rand.Rand
	t       *testing.T
	sender  *sender
	node    *Node
	agent   *Agent
	ztunnel *ztunnel.Ztunnel
	pods    []*playedPod

	deletedNodes []string
	played       []string
	explained    map[explanation]int
}

// A playedPod has a namespace to itself.
type playedPod struct {
	*Pod
	sidecar, optedOut, namespaceLeft, exempt bool
}

func (p *playedPod) inMesh() bool { return p.sidecar || !p.optedOut && !p.namespaceLeft }

type playEvent struct {
	name   string
	happen func(*play)
}

// podFaults need neither the agent nor its API server, so they can also happen during a node's fault.
var podFaults = []playEvent{
	{"label a pod", (*play).labelPod},
	{"label a namespace", (*play).labelNamespace},
	{"change an exemption", (*play).changeExemption},
	{"flush a pod", (*play).flushPod},
}

var nodeFaults = []playEvent{
	{"lose ztunnel", (*play).loseZtunnel},
	{"lose the API server", (*play).loseAPIServer},
	{"stop the agent", func(p *play) { p.restartAgent(p.agent.Stop) }},
	{"kill the agent", func(p *play) { p.restartAgent(p.agent.Kill) }},
	{"reboot", func(p *play) { p.reboot(p.agent.Stop) }},
	{"lose power", func(p *play) { p.reboot(p.agent.Kill) }},
	{"delete the node", func(p *play) { p.replaceNode([]func(){p.agent.Stop, p.agent.Kill}[p.IntN(2)]) }},
	{"replace a pod", (*play).replacePod},
}

func newPlay(t *testing.T) *play {
	t.Parallel()
	p := &play{Rand: rand.New(rand.NewPCG(*seed, 0)), t: t, sender: startSender(t), explained: map[explanation]int{}}
	p.joinNode()
	p.settle()
	return p
}

func (p *play) joinNode() {
	p.node = cluster.NewNode(p.t)
	p.node.ServePortForwards()
	p.agent, p.ztunnel = p.node.StartAgent(), p.node.StartZtunnel()
	// A node that ends before its first write leaves no history at all.
	Eventually(p.t, soon, func() error {
		_, err := cluster.StoredHistory(p.node.Name)
		return err
	})
	for _, sidecar := range []bool{false, false, false, true} {
		p.createPod(sidecar)
	}
}

func (p *play) createPod(sidecar bool) {
	pod := &playedPod{Pod: p.node.NewPod(p.node.Namespace(!sidecar), Spec{Sidecar: sidecar}), sidecar: sidecar}
	p.pods = append(p.pods, pod)
	p.startPod(pod)
}

func (p *play) startPod(pod *playedPod) {
	pod.Add().Run()
	proxy := Ztunnel
	if pod.sidecar {
		proxy = Envoy
	}
	p.sender.add(sandboxTraffic{pod: pod.Pod, proxy: proxy, wasInMesh: pod.inMesh()})
}

func (p *play) removePod(pod *playedPod) {
	p.sender.remove(pod.Pod)
	pod.Must(Call{Verb: "DEL"})
	pod.DestroySandbox()
	pod.Delete()
	p.pods = slices.DeleteFunc(p.pods, func(other *playedPod) bool { return other == pod })
}

func (p *play) step(event playEvent) {
	p.begin(event)
	p.settle()
}

func (p *play) begin(event playEvent) {
	p.played = append(p.played, time.Now().Format("15:04:05.000 ")+event.name)
	event.happen(p)
}

// awaitPackets waits until each pod has sent packets that the check accepts.
func (p *play) awaitPackets(accept func(*playedPod, sandboxTraffic) bool) {
	since := time.Now()
	Eventually(p.t, settleLimit, func() (err error) {
		for _, pod := range p.pods {
			got := p.sender.latest(pod.Pod)
			err = errors.Join(err, Expect(got.sampled.After(since) && accept(pod, got),
				"%+v: packets out and in pass the proxy by: %v, after %q", *pod, got.direct, p.played))
		}
		return err
	})
}

// settle waits until the packets go where the labels and annotations say.
func (p *play) settle() {
	p.awaitPackets(func(pod *playedPod, got sandboxTraffic) bool {
		return got.direct == [2]bool{!pod.inMesh(), !pod.inMesh() || pod.exempt}
	})
}

// linger lets packets flow, wherever they go.
func (p *play) linger() {
	time.Sleep(time.Duration(p.IntN(100)) * time.Millisecond)
	p.awaitPackets(func(*playedPod, sandboxTraffic) bool { return true })
}

// meanwhile adds a pod's fault to the node's.
func (p *play) meanwhile() {
	p.begin(podFaults[p.IntN(len(podFaults))])
	p.linger()
}

// choosePod prefers a pod that matches, and otherwise takes any ambient one.
func (p *play) choosePod(matches func(*playedPod) bool) *playedPod {
	pods := slices.DeleteFunc(slices.Clone(p.pods), func(pod *playedPod) bool { return !matches(pod) })
	if len(pods) == 0 {
		return p.choosePod(isAmbient)
	}
	return pods[p.IntN(len(pods))]
}

func isAmbient(pod *playedPod) bool { return !pod.sidecar }

func (p *play) labelPod() {
	pod := p.choosePod(isAmbient)
	pod.optedOut = !pod.optedOut
	pod.Patch("labels", Object{AmbientLabel: map[bool]any{true: "none"}[pod.optedOut]})
}

func (p *play) labelNamespace() {
	pod := p.choosePod(isAmbient)
	pod.namespaceLeft = !pod.namespaceLeft
	p.node.Label(pod.Namespace, !pod.namespaceLeft)
}

func (p *play) changeExemption() {
	pod := p.choosePod(func(pod *playedPod) bool { return isAmbient(pod) && pod.inMesh() })
	pod.exempt = !pod.exempt
	value := map[bool]any{true: "true"}[pod.exempt]
	pod.Patch("annotations", Object{"ambient.istio.io/bypass-inbound-capture": value})
}

// flushPod holds the agent up for a moment, which would otherwise heal the pod between two packets.
func (p *play) flushPod() {
	if !p.agent.Exited() {
		defer p.agent.Freeze()()
	}
	Run(p.t, p.choosePod((*playedPod).inMesh).NS, "", "nft", "flush", "ruleset")
	p.linger()
}

func (p *play) replacePod() {
	pod := p.pods[p.IntN(len(p.pods))]
	p.removePod(pod)
	p.createPod(pod.sidecar)
}

func (p *play) loseZtunnel() {
	Must(p.t, p.ztunnel.Stop())
	p.meanwhile()
	p.ztunnel = p.node.StartZtunnel()
}

func (p *play) loseAPIServer() {
	p.node.CutAPI()
	p.meanwhile()
	p.begin(playEvent{"flush a pod", (*play).flushPod})
	p.node.RestoreAPI()
}

func (p *play) restartAgent(end func()) {
	end()
	p.meanwhile()
	p.agent = p.node.StartAgent()
}

// reboot loses the sandboxes, the node's rules and the run directory.
func (p *play) reboot(endAgent func()) {
	endAgent()
	Must(p.t, p.ztunnel.Stop())
	for _, pod := range p.pods {
		p.sender.remove(pod.Pod)
		pod.DestroySandbox()
	}
	Run(p.t, p.node.NS, "", "nft", "flush", "ruleset")
	files, _ := filepath.Glob(p.node.RunDir + "/*")
	for _, file := range files {
		Must(p.t, os.RemoveAll(file))
	}
	p.agent, p.ztunnel = p.node.StartAgent(), p.node.StartZtunnel()
	for _, pod := range p.pods {
		pod.NewSandbox()
		p.startPod(pod)
	}
}

// replaceNode drains the node, deletes it, and goes on with a new one.
func (p *play) replaceNode(endAgent func()) {
	for len(p.pods) > 0 {
		p.removePod(p.pods[0])
	}
	endAgent()
	p.node.API(p.t, "DELETE", "/api/v1/nodes/"+p.node.Name, nil)
	p.deletedNodes = append(p.deletedNodes, p.node.Name)
	p.joinNode()
}
