// Package unixsock serves Unix sockets that outlive their files, and sends namespaces over them.
package unixsock

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/netns"
)

// Send writes data, with ns attached if it is not nil.
func Send(conn *net.UnixConn, data []byte, ns *netns.NS) error {
	sent := 0
	if ns != nil {
		err := ns.Control(func(fd int) (err error) {
			sent, _, err = conn.WriteMsgUnix(data, unix.UnixRights(fd), nil)
			return err
		})
		if err != nil || sent == len(data) {
			return err
		}
	}
	_, err := conn.Write(data[sent:])
	return err
}

// Listener is a socket that only its owner may connect to.
type Listener struct {
	addr     *net.UnixAddr
	listener *net.UnixListener
}

// Listen replaces whatever socket is at path. The directory stays, since other pods mount it.
func Listen(network, path string) (*Listener, error) {
	l := &Listener{addr: &net.UnixAddr{Net: network, Name: path}}
	return l, l.bind()
}

func (l *Listener) bind() error {
	if err := os.MkdirAll(filepath.Dir(l.addr.Name), 0o755); err != nil {
		return err
	}
	if err := os.Remove(l.addr.Name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.ListenUnix(l.addr.Net, l.addr)
	if err != nil {
		return err
	}
	// By the time we exit, the path may be our successor's.
	listener.SetUnlinkOnClose(false)
	if l.listener != nil {
		_ = l.listener.Close()
	}
	l.listener = listener
	return os.Chmod(l.addr.Name, 0o600)
}

// Serve runs handle for each connection and closes the connection afterwards. If the socket's file
// is deleted, as a departing Istio agent does, it binds again. It returns when ctx is done and
// every handler has returned.
func (l *Listener) Serve(ctx context.Context, handle func(context.Context, *net.UnixConn)) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for ctx.Err() == nil {
		listener := l.listener
		stop := context.AfterFunc(ctx, func() { _ = listener.Close() })
		_ = listener.SetDeadline(time.Now().Add(2 * time.Second))
		conn, err := listener.AcceptUnix()
		stop()
		if err == nil {
			handlers.Go(func() {
				defer func() { _ = conn.Close() }()
				defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
				handle(ctx, conn)
			})
		} else if _, missing := os.Lstat(l.addr.Name); missing != nil && ctx.Err() == nil {
			_ = l.bind() // and after a failure, again in two seconds
		} else if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
			time.Sleep(100 * time.Millisecond)
		}
	}
	_ = l.listener.Close()
}
