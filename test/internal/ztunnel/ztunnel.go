// Package ztunnel is a stand-in for ztunnel's end of the ZDS protocol. It decodes by field number,
// so it shares no mistake with the agent's .proto file, and it is as strict as the real one.
package ztunnel

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protowire"

	"istio-cni/pkg/netns"
)

const (
	// hello is ztunnel's first packet, which says version 1.
	hello = "\x08\x01"
	// maxRequest is as much of a packet as the real one reads.
	maxRequest = 1024
)

// Kind is a request's field number.
type Kind protowire.Number

// The requests.
const (
	Add          Kind = 1
	Del          Kind = 2
	SnapshotSent Kind = 3
	Keep         Kind = 5
)

// A Request is one packet from the agent. NS is open only during the hook.
type Request struct {
	Kind Kind
	UID  string
	NS   *netns.NS
}

// A Hook sees each request before it takes effect. Its error is a refusal, or Hangup.
type Hook func(Request) error

// Hangup makes the stand-in drop the connection without an answer.
var Hangup = errors.New("hang up") //nolint:staticcheck // It is a signal, like io.EOF.

// A Workload is a pod that ztunnel serves.
type Workload struct {
	Name, Namespace, ServiceAccount string
	NS                              netns.ID
}

// Ztunnel connects to the agent, again whenever the connection ends, and remembers its workloads.
type Ztunnel struct {
	hook   Hook
	cancel func()
	done   chan struct{}

	mu        sync.Mutex
	workloads map[string]Workload
	dropped   []string
	snapshots int
	violation error
}

// Start starts a stand-in. The hook may be nil.
func Start(socket string, hook Hook) *Ztunnel {
	ctx, cancel := context.WithCancel(context.Background())
	z := &Ztunnel{hook: hook, cancel: cancel, done: make(chan struct{}), workloads: map[string]Workload{}}
	go func() {
		defer close(z.done)
		for ctx.Err() == nil {
			z.connect(ctx, socket)
			time.Sleep(10 * time.Millisecond)
		}
	}()
	return z
}

// connect serves one connection to its end, if the agent listens.
func (z *Ztunnel) connect(ctx context.Context, socket string) {
	conn, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	forget := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer forget()
	z.serve(conn)
}

// Stop ends the stand-in, and returns the first request that the real one would not have survived.
func (z *Ztunnel) Stop() error {
	z.cancel()
	<-z.done
	return z.violation
}

// Workloads returns the pods that it serves, by UID.
func (z *Ztunnel) Workloads() map[string]Workload {
	z.mu.Lock()
	defer z.mu.Unlock()
	return maps.Clone(z.workloads)
}

// Dropped returns the UIDs of the pods whose proxies it has stopped.
func (z *Ztunnel) Dropped() []string {
	z.mu.Lock()
	defer z.mu.Unlock()
	return z.dropped
}

// Snapshots counts the snapshots that it has had.
func (z *Ztunnel) Snapshots() int {
	z.mu.Lock()
	defer z.mu.Unlock()
	return z.snapshots
}

// fields returns the length-delimited fields of a message.
func fields(data []byte) map[Kind][]byte {
	all := map[Kind][]byte{}
	for len(data) > 0 {
		number, _, tag := protowire.ConsumeTag(data)
		value, size := protowire.ConsumeBytes(data[max(tag, 0):])
		if tag < 0 || size < 0 {
			return nil
		}
		all[Kind(number)] = value
		data = data[tag+size:]
	}
	return all
}

// receive returns the next request and the fields of its workload_info, or false at the connection's end.
func receive(conn *net.UnixConn) (req Request, info map[Kind][]byte, ok bool) {
	packet := make([]byte, maxRequest)
	control := make([]byte, unix.CmsgSpace(4))
	size, controlSize, _, _, err := conn.ReadMsgUnix(packet, control)
	if err != nil || size == 0 {
		return req, nil, false
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlSize])
	if len(messages) > 0 {
		fds, _ := unix.ParseUnixRights(&messages[0])
		req.NS, _ = netns.FromFD(fds[0], "pod")
	}
	var body map[Kind][]byte
	for kind, payload := range fields(packet[:size]) {
		req.Kind, body = kind, fields(payload)
	}
	if req.Kind == Del {
		req.UID = string(body[2])
		return req, nil, true
	}
	req.UID = string(body[1])
	return req, fields(body[2]), true
}

// acknowledgement returns the answer to a request, which is a refusal unless err is nil.
func acknowledgement(err error) []byte {
	const firstField = 0x0a
	var ack []byte
	if err != nil {
		ack = protowire.AppendString([]byte{firstField}, err.Error())
	}
	return protowire.AppendBytes([]byte{firstField}, ack)
}

func (z *Ztunnel) serve(conn *net.UnixConn) {
	if _, err := conn.Write([]byte(hello)); err != nil {
		return
	}
	// named holds the pods of the snapshot, and is nil after it.
	named := map[string]bool{}
	for {
		req, info, ok := receive(conn)
		if !ok {
			return
		}
		var refusal error
		if z.hook != nil {
			refusal = z.hook(req)
		}
		if refusal == nil {
			z.apply(req, info, named)
		}
		req.NS.Close()
		if req.Kind == SnapshotSent {
			named = nil
		}
		if errors.Is(refusal, Hangup) {
			return
		}
		if _, err := conn.Write(acknowledgement(refusal)); err != nil {
			return
		}
	}
}

func (z *Ztunnel) apply(req Request, info map[Kind][]byte, named map[string]bool) {
	z.mu.Lock()
	defer z.mu.Unlock()
	drop := func(uid string) {
		if _, ok := z.workloads[uid]; ok {
			delete(z.workloads, uid)
			z.dropped = append(z.dropped, uid)
		}
	}
	switch {
	case req.Kind == Add && req.NS != nil && len(info) > 0:
		z.workloads[req.UID] = Workload{string(info[1]), string(info[2]), string(info[3]), req.NS.ID}
		if named != nil {
			named[req.UID] = true
		}
	case req.NS == nil && req.Kind == Keep && named != nil:
		named[req.UID] = true
	case req.NS == nil && req.Kind == Del && named != nil:
		delete(named, req.UID)
	case req.NS == nil && req.Kind == Del:
		drop(req.UID)
	case req.NS == nil && req.Kind == SnapshotSent && named != nil:
		z.snapshots++
		for uid := range z.workloads {
			if !named[uid] {
				drop(uid)
			}
		}
	case z.violation == nil:
		z.violation = fmt.Errorf("ztunnel cannot take the request %+v", req)
	}
}
