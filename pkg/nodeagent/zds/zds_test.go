package zds

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/zds/zdspb"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A peer is ztunnel's end of a connection, which the test drives by hand.
type peer struct {
	t    *testing.T
	conn *net.UnixConn
}

func newServer() *Server { return New(slog.New(slog.DiscardHandler), func(string) {}) }

func dial(t *testing.T, s *Server) peer {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET, 0)
	must(t, err)
	var ends [2]*net.UnixConn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "zds")
		conn, err := net.FileConn(file)
		must(t, errors.Join(err, file.Close()))
		ends[i] = conn.(*net.UnixConn)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.Handle(t.Context(), ends[0])
	}()
	t.Cleanup(func() {
		_ = ends[1].Close()
		<-done
	})
	p := peer{t, ends[1]}
	must(t, p.conn.SetDeadline(time.Now().Add(10*time.Second)))
	p.send(&zdspb.Hello{Version: zdspb.Hello_V1})
	return p
}

func (p peer) send(message proto.Message) {
	packet, err := proto.Marshal(message)
	must(p.t, err)
	_, err = p.conn.Write(packet)
	must(p.t, err)
}

// hear reads a request, which must be as described: "add UID", "keep UID", "del UID" or "snapshot".
func (p peer) hear(want string) peer {
	p.t.Helper()
	packet, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	size, controlSize, _, _, err := p.conn.ReadMsgUnix(packet, control)
	var request zdspb.Request
	must(p.t, errors.Join(err, proto.Unmarshal(packet[:size], &request)))
	got := "snapshot"
	switch {
	case request.GetAdd() != nil:
		got = "add " + request.GetAdd().GetUid()
	case request.GetKeep() != nil:
		got = "keep " + request.GetKeep().GetUid()
	case request.GetDel() != nil:
		got = "del " + request.GetDel().GetUid()
	}
	if got != want || (controlSize > 0) != strings.HasPrefix(want, "add") {
		p.t.Fatalf("heard %q with %d bytes of control data, want %q", got, controlSize, want)
	}
	return p
}

func (p peer) answer(refusal string) {
	p.send(&zdspb.Response{Ack: &zdspb.Ack{Error: refusal}})
}

// sandbox returns a new handle, which the server takes for a new sandbox.
func sandbox(t *testing.T) *netns.NS {
	ns, err := netns.Current()
	must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

func wait(t *testing.T, s *Server, uid string) error {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	return s.Wait(ctx, uid)
}

func TestNothingIsServedBeforeTheSnapshotIsAcknowledged(t *testing.T) {
	s := newServer()
	s.Set(Workload{UID: "a", NS: sandbox(t)})
	z := dial(t, s)
	z.hear("add a").answer("")
	z.hear("snapshot")
	if err := s.Served("a"); !errors.Is(err, ErrNoZtunnel) || s.Ready() || s.Connections() != 1 {
		t.Errorf("during the snapshot the pod has %v", err)
	}
	z.answer("")
	must(t, wait(t, s, "a"))
}

func TestPodsAreToldThatZtunnelHasGone(t *testing.T) {
	told := make(chan string, 2)
	s := New(slog.New(slog.DiscardHandler), func(uid string) { told <- uid })
	s.Set(Workload{UID: "a", NS: sandbox(t)})
	z := dial(t, s)
	z.hear("add a").answer("")
	z.hear("snapshot").answer("")
	<-told
	must(t, z.conn.Close())
	select {
	case <-told:
	case <-time.After(10 * time.Second):
		t.Error("the pod would go on counting as served")
	}
}

func TestAPodWhoseSandboxIsUnknownKeepsItsProxy(t *testing.T) {
	s := newServer()
	s.Set(Workload{UID: "a"})
	z := dial(t, s)
	z.hear("keep a").answer("")
	z.hear("snapshot").answer("")
	s.Remove("a")
	z.hear("del a").answer("")
}

func TestAnAckCountsOnlyForTheSandboxThatWasSent(t *testing.T) {
	s := newServer()
	z := dial(t, s)
	z.hear("snapshot").answer("")
	s.Set(Workload{UID: "a", NS: sandbox(t)})
	z.hear("add a")
	s.Set(Workload{UID: "a", NS: sandbox(t)})
	z.answer("")
	z.hear("add a")
	if err := s.Served("a"); !errors.Is(err, ErrPending) {
		t.Errorf("the new sandbox has %v", err)
	}
	z.answer("address in use")
	if err := wait(t, s, "a"); err == nil || !strings.Contains(err.Error(), "address in use") {
		t.Errorf("the refusal is reported as %v", err)
	}
}

func TestNewPodsGoToTheNewestZtunnelAndRemovalsToAll(t *testing.T) {
	s := newServer()
	s.Set(Workload{UID: "old", NS: sandbox(t)})
	older := dial(t, s)
	older.hear("add old").answer("")
	older.hear("snapshot").answer("")
	newer := dial(t, s)
	newer.hear("add old").answer("")
	newer.hear("snapshot").answer("")
	s.AwaitSnapshots(t.Context())

	s.Set(Workload{UID: "new", NS: sandbox(t)})
	newer.hear("add new").answer("")
	s.Remove("old")
	older.hear("del old").answer("")
	newer.hear("del old").answer("")
	s.Drain(t.Context())

	must(t, newer.conn.Close())
	older.hear("add new").answer("")
	must(t, wait(t, s, "new"))
}
