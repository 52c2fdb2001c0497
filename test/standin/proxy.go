package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/netns"
	"istio-cni/test/internal/ztunnel"
)

// A proxy listens in one pod, as Envoy does or, with a mark, as ztunnel does.
type proxy struct {
	name string
	ns   *netns.NS
	mark int
}

func (p proxy) control(_, _ string, raw syscall.RawConn) (err error) {
	failure := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
		if p.mark != 0 {
			err = errors.Join(err, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, p.mark))
		}
	})
	return errors.Join(failure, err)
}

// inside needs no privilege in a sidecar, which is in its pod already.
func (p proxy) inside(f func() error) error {
	if p.ns == nil {
		return f()
	}
	return p.ns.Do(f)
}

func (p proxy) start(ctx context.Context) error {
	return p.inside(func() error {
		for port, way := range map[string]string{":15001": "out", ":15006": "in"} {
			listener, err := (&net.ListenConfig{Control: p.control}).Listen(ctx, "tcp4", port)
			if err != nil {
				return err
			}
			serve(ctx, listener, func(client *net.TCPConn) { p.relay(client, way) })
		}
		return nil
	})
}

func (p proxy) relay(client *net.TCPConn, way string) {
	dialer := net.Dialer{Timeout: 3 * time.Second, Control: p.control}
	if way == "in" && p.mark == 0 {
		dialer.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 6)}
	}
	_, _ = fmt.Fprintf(client, "%s-%s ", p.name, way)
	var server net.Conn
	err := p.inside(func() (err error) {
		server, err = dialer.Dial("tcp4", destination(client).String())
		return err
	})
	if err != nil {
		return
	}
	_ = server.SetDeadline(time.Now().Add(3 * time.Second))
	_, _ = io.Copy(client, server)
	_ = server.Close()
}

func destination(conn *net.TCPConn) (to netip.AddrPort) {
	raw, err := conn.SyscallConn()
	must(err)
	must(raw.Control(func(fd uintptr) { to = ztunnel.Destination(int(fd)) }))
	return to
}

// servePods runs a proxy in each pod that the agent hands over.
func servePods(ctx context.Context) ztunnel.Hook {
	type served struct {
		ns   netns.ID
		stop func()
	}
	pods := map[string]served{}
	return func(req ztunnel.Request) error {
		old, isServed := pods[req.UID]
		if isServed {
			hasMoved := req.Kind == ztunnel.Add && old.ns != req.NS.ID
			if req.Kind != ztunnel.Del && !hasMoved {
				return nil
			}
			old.stop()
			delete(pods, req.UID)
		}
		if req.Kind != ztunnel.Add {
			return nil
		}
		// The request's descriptor closes when the hook returns.
		var ns *netns.NS
		err := req.NS.Do(func() (err error) {
			ns, err = netns.Current()
			return err
		})
		if err != nil {
			return err
		}
		life, stop := context.WithCancel(ctx)
		context.AfterFunc(life, ns.Close)
		pods[req.UID] = served{ns.ID, stop}
		return proxy{"ztunnel", ns, ztunnel.Mark}.start(life)
	}
}
