package integration

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	. "istio-cni/test/internal/fixture"
	"istio-cni/test/internal/ztunnel"
)

func connected(t *testing.T, n *Node, hook ztunnel.Hook) *ztunnel.Ztunnel {
	z := n.ConnectZtunnel(hook)
	Eventually(t, soon, func() error { return Expect(z.Snapshots() > 0, "ztunnel got no snapshot") })
	return z
}

func TestTwoZtunnelsDuringARollout(t *testing.T) {
	n := newNode(t)
	agent, older, first := meshNode(n)
	newer := n.StartZtunnel()
	Eventually(t, soon, func() error { return contains(n.Operator("status").Stdout, "2 connected") })
	Must(t, errors.Join(first.ServedBy(newer), Expect(agent.Metric("ztunnel_connected") == 2, "the gauge does not say 2")))
	var second *Pod
	Eventually(t, soon, func() error {
		second = ambientPod(n).Add() // the agent may not have read the snapshot's ack yet
		return second.ServedBy(newer)
	})
	first.Delete()
	Eventually(t, soon, func() error {
		return Expect(len(older.Dropped()) == 1 && len(newer.Dropped()) == 1, "a ztunnel keeps the deleted pod")
	})
	// The rollout is rolled back.
	Must(t, newer.Stop())
	Eventually(t, soon, enrolled(second, older))
}

func TestZtunnelThatNeverSaysHello(t *testing.T) {
	n := newNode(t)
	_, z, _ := meshNode(n)
	mute, err := net.Dial("unixpacket", n.ZtunnelSocket())
	Must(t, err)
	defer func() { _ = mute.Close() }()
	Must(t, errors.Join(ambientPod(n).Add().ServedBy(z), mute.SetDeadline(time.Now().Add(afterSweep))))
	sent, err := io.ReadAll(mute)
	Must(t, errors.Join(err, Expect(len(sent) == 0, "it was sent %q", sent)))
}

func TestZtunnelThatDiesDuringItsSnapshot(t *testing.T) {
	n := newNode(t)
	_, first, pod := meshNode(n)
	pods := []*Pod{pod, ambientPod(n).Add(), ambientPod(n).Add(), ambientPod(n).Add()}
	Must(t, first.Stop())
	var requests atomic.Int32
	z := connected(t, n, func(ztunnel.Request) error {
		if count := requests.Add(1); count == 2 || count == 5 {
			return ztunnel.Hangup
		}
		return nil
	})
	for _, pod := range pods {
		Must(t, pod.ServedBy(z))
	}
	Must(t, Expect(z.Snapshots() == 1 && z.Dropped() == nil, "%d snapshots dropped %v", z.Snapshots(), z.Dropped()))
}

func TestZtunnelThatIsAbsentOrRefuses(t *testing.T) {
	n := newNode(t)
	agent := n.StartAgent()
	pod := ambientPod(n)
	refused(t, pod.Call(Call{}), 11, "no ztunnel is connected")
	var willing atomic.Bool
	z := connected(t, n, func(r ztunnel.Request) error {
		return Expect(r.Kind != ztunnel.Add || willing.Load(), "address in use")
	})
	refused(t, pod.NewSandbox().Call(Call{}), 11, "ztunnel refused", "address in use")
	Must(t, Expect(len(agent.Holds()) == 0, "the agent holds a refused sandbox"))

	// A running pod cannot be held back, so it is cut off, reported, and offered again.
	running := plainPod(n).Add().Run()
	n.Label(running.Namespace, true)
	Eventually(t, soon, hasEvent(running, "NotCaptured", "address in use"))
	Must(t, errors.Join(running.Is(Ambient), running.Annotated(false)))
	willing.Store(true)
	Eventually(t, 2*afterSweep, enrolled(running, z))
}

func TestALateAckIsNotCreditedToTheNextPod(t *testing.T) {
	n := newNode(t)
	n.StartAgent()
	slow, unwanted, good := ambientPod(n), ambientPod(n), ambientPod(n)
	wake := make(chan struct{})
	z := connected(t, n, func(r ztunnel.Request) error {
		if r.Kind == ztunnel.Add && r.UID == slow.UID {
			select {
			case <-wake:
			case <-t.Context().Done():
			}
		}
		return Expect(r.Kind != ztunnel.Add || r.UID != unwanted.UID, "not this one")
	})
	refused(t, slow.Call(Call{}), 11, "has not answered")
	time.AfterFunc(500*time.Millisecond, func() { close(wake) })
	refused(t, unwanted.Call(Call{}), 11, "not this one")
	good.Add()
	Must(t, errors.Join(good.ServedBy(z), Expect(len(z.Workloads()) == 1, "ztunnel has %v", z.Workloads())))
}
