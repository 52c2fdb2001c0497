package zds

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/zds/zdspb"
)

const (
	helloTimeout = 5 * time.Second
	// An ADD gives up sooner. This only decides when a silent ztunnel is cut off and must start over.
	answerTimeout = 15 * time.Second
	// ztunnel redials at once after a close, so closing at once would make both sides spin.
	closeDelay = 200 * time.Millisecond
	// ztunnel's refusals have no limit on their length.
	maxPacket = 64 << 10
)

type conn struct {
	socket  *net.UnixConn
	packets chan []byte // closed when the socket fails
	wake    chan struct{}

	// These are guarded by the server's lock.
	synced, busy bool
	has          map[string]answer
	queue        []string
}

// An answer is what ztunnel said of one workload. A kept workload has no namespace.
type answer struct {
	ns      *netns.NS
	refusal error
	at      time.Time
}

func (o answer) due() bool { return o.refusal != nil && time.Since(o.at) >= retryAfter }

func (c *conn) mark(uid string) {
	c.queue = append(c.queue, uid)
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Handle serves one ztunnel until it goes or the socket is closed. Do not accept any before the
// workloads are complete: ztunnel stops every proxy that its snapshot leaves out.
func (s *Server) Handle(ctx context.Context, socket *net.UnixConn) {
	c := &conn{socket: socket, packets: make(chan []byte), wake: make(chan struct{}, 1), has: map[string]answer{}}
	var reader sync.WaitGroup
	reading, stop := context.WithCancel(ctx)
	reader.Go(func() { c.read(reading) })
	err := s.talk(c)
	s.update(func() { s.conns = slices.DeleteFunc(s.conns, func(other *conn) bool { return other == c }) })
	if ctx.Err() == nil {
		s.log.Warn("ztunnel disconnected", "error", err)
		time.Sleep(closeDelay)
	}
	stop()
	_ = socket.Close()
	reader.Wait()
}

func (c *conn) read(ctx context.Context) {
	defer close(c.packets)
	buffer := make([]byte, maxPacket)
	for {
		n, err := c.socket.Read(buffer)
		if err != nil {
			return
		}
		select {
		case c.packets <- slices.Clone(buffer[:n]):
		case <-ctx.Done():
			return
		}
	}
}

var errClosed = errors.New("the connection was closed")

func (c *conn) receive(into proto.Message, timeout time.Duration) error {
	select {
	case packet, open := <-c.packets:
		if !open {
			return errClosed
		}
		return proto.Unmarshal(packet, into)
	case <-time.After(timeout):
		return fmt.Errorf("it said nothing for %v", timeout)
	}
}

// exchange returns ztunnel's refusal, or an error that ends the connection.
func (c *conn) exchange(req *zdspb.Request, ns *netns.NS) (refusal, err error) {
	packet, err := proto.Marshal(req)
	if err != nil {
		return nil, err
	}
	if err := c.socket.SetWriteDeadline(time.Now().Add(answerTimeout)); err != nil {
		return nil, err
	}
	if err := netns.Send(c.socket, packet, ns); err != nil {
		return nil, err
	}
	var resp zdspb.Response
	err = c.receive(&resp, answerTimeout)
	switch {
	case err != nil:
		return nil, err
	case resp.GetAck() == nil:
		return nil, errors.New("its answer holds no ack")
	case resp.GetAck().GetError() != "":
		return fmt.Errorf("ztunnel refused the pod: %.500s", resp.GetAck().GetError()), nil
	}
	return nil, nil
}

func (s *Server) talk(c *conn) error {
	var hello zdspb.Hello
	if err := c.receive(&hello, helloTimeout); err != nil {
		return fmt.Errorf("waiting for its hello: %w", err)
	}
	if hello.GetVersion() != zdspb.Hello_V1 {
		return fmt.Errorf("it speaks version %d of the protocol, and we speak 1", hello.GetVersion())
	}
	if err := s.snapshot(c); err != nil {
		return fmt.Errorf("during its snapshot: %w", err)
	}
	for {
		if err := s.syncQueued(c); err != nil {
			return err
		}
		select {
		case <-c.wake:
		case _, open := <-c.packets:
			if !open {
				return errClosed
			}
			return errors.New("it answered a request that we did not make")
		}
	}
}

func (s *Server) snapshot(c *conn) error {
	s.update(func() {
		s.conns = append(s.conns, c)
		s.lastHello = time.Now()
		c.queue = slices.Collect(maps.Keys(s.want))
	})
	// The queue takes in what changes meanwhile, so a sandbox that is replaced is still named.
	if err := s.syncQueued(c); err != nil {
		return err
	}
	sent := &zdspb.Request{Payload: &zdspb.Request_SnapshotSent{SnapshotSent: &zdspb.SnapshotSent{}}}
	refusal, err := c.exchange(sent, nil)
	if refusal != nil || err != nil {
		return errors.Join(refusal, err)
	}
	s.update(func() {
		c.synced = true
		s.log.Info("ztunnel connected", "pods", len(c.has))
	})
	return nil
}

// syncQueued returns when the connection's queue is empty.
func (s *Server) syncQueued(c *conn) error {
	for {
		uid, ok := s.next(c)
		if !ok {
			return nil
		}
		if err := s.sync(c, uid); err != nil {
			return err
		}
	}
}

func (s *Server) next(c *conn) (uid string, ok bool) {
	s.update(func() {
		c.busy = len(c.queue) > 0
		if c.busy {
			uid, ok = c.queue[0], true
			c.queue = c.queue[1:]
		}
	})
	return uid, ok
}

// sync sends the one request, if any, that brings this ztunnel in step for a workload.
func (s *Server) sync(c *conn, uid string) error {
	request, ns := s.requestFor(c, uid)
	if request == nil {
		return nil
	}
	refusal, err := c.exchange(request, ns)
	if errors.Is(err, os.ErrClosed) {
		// Nothing was sent. The workload has changed since we read it, so it is in the queue again.
		return nil
	}
	if err != nil {
		return err
	}

	var synced bool
	s.update(func() {
		synced = c.synced
		c.has[uid] = answer{ns, refusal, time.Now()}
		if request.GetDel() != nil {
			delete(c.has, uid)
		}
	})
	if synced && ns != nil {
		s.answered(uid)
	}
	return nil
}

// requestFor returns nil if the connection is in step. Only an add has a namespace.
func (s *Server) requestFor(c *conn, uid string) (*zdspb.Request, *netns.NS) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w, wanted := s.want[uid]
	has, known := c.has[uid]
	takesAdds := !c.synced || s.active() == c
	hasOtherSandbox := w.NS != nil && has.ns != nil && has.ns != w.NS

	switch {
	case w.NS != nil && takesAdds && (has.ns != w.NS || has.due()):
		identity := &zdspb.Identity{Name: w.Name, Namespace: w.Namespace, ServiceAccount: w.ServiceAccount}
		return &zdspb.Request{Payload: &zdspb.Request_Add{Add: &zdspb.Add{Uid: uid, Identity: identity}}}, w.NS
	case wanted && w.NS == nil && !known && !c.synced:
		return &zdspb.Request{Payload: &zdspb.Request_Keep{Keep: &zdspb.Keep{Uid: uid}}}, nil
	case known && (!wanted || hasOtherSandbox):
		return &zdspb.Request{Payload: &zdspb.Request_Del{Del: &zdspb.Del{Uid: uid}}}, nil
	}
	return nil, nil
}
