package netns

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/tick"
)

const (
	// checkInterval is how often an idle listener looks whether its file is still its own.
	checkInterval = 2 * time.Second
	// shedWait is the pause between attempts to listen while the process is out of descriptors.
	shedWait = 100 * time.Millisecond
)

// A ConnHandler serves one connection. Connections are accepted in the order in which they were made.
type ConnHandler func(ctx context.Context, conn *net.UnixConn, accepted time.Time)

// Listener is a socket that only its owner may connect to.
type Listener struct {
	addr *net.UnixAddr
	log  *slog.Logger

	mu       sync.Mutex
	listener *net.UnixListener
	file     fs.FileInfo
}

// Listen replaces whatever socket is at path. The directory stays, since other pods mount it.
func Listen(log *slog.Logger, network, path string) (*Listener, error) {
	l := &Listener{addr: &net.UnixAddr{Net: network, Name: path}, log: log}
	return l, l.bind()
}

func (l *Listener) bind() error {
	l.mu.Lock()
	defer l.mu.Unlock()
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
	l.file, err = os.Lstat(l.addr.Name)
	return errors.Join(err, os.Chmod(l.addr.Name, 0o600))
}

func (l *Listener) current() *net.UnixListener {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.listener
}

func (l *Listener) ownsFile() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	file, err := os.Lstat(l.addr.Name)
	return err == nil && os.SameFile(file, l.file)
}

// Displaced reports that another process now listens at the path.
func (l *Listener) Displaced() bool { return !l.ownsFile() && IsListening(l.addr.Name) }

// IsListening reports whether a process listens at path, and does not disturb it: a datagram socket gets
// one error from a listener of another type, and another from a file that was left behind.
func IsListening(path string) bool {
	conn, err := net.Dial("unixgram", path)
	if err == nil {
		_ = conn.Close()
	}
	return !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist)
}

// Serve runs handle for each connection and closes the connection afterwards. It binds again if the
// socket's file is deleted, as a departing Istio agent does, or is left behind by a second agent.
// It returns when ctx is done and every handler has returned.
func (l *Listener) Serve(ctx context.Context, handle ConnHandler) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer func() { _ = l.current().Close() }()
	defer context.AfterFunc(ctx, func() { _ = l.current().Close() })()

	warned := false // once for each shortage
	for ctx.Err() == nil {
		conn, err := l.accept()
		if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
			if !warned {
				l.log.Warn("out of descriptors, so callers are turned away", "socket", l.addr.Name)
				warned = true
			}
			l.shed(ctx)
		} else if err != nil && ctx.Err() == nil && !l.ownsFile() && !IsListening(l.addr.Name) {
			_ = l.bind() // and after a failure, again at the next check
		}
		if conn == nil {
			continue
		}
		warned = false
		accepted := time.Now()
		handlers.Go(func() {
			defer func() { _ = conn.Close() }()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			handle(ctx, conn, accepted)
		})
	}
}

func (l *Listener) accept() (*net.UnixConn, error) {
	listener := l.current()
	_ = listener.SetDeadline(time.Now().Add(tick.Until(checkInterval)))
	return listener.AcceptUnix()
}

// shed stops listening until there may be a descriptor to accept with. Callers then learn at once that
// they must manage alone, where in the backlog they would wait for their whole timeout.
func (l *Listener) shed(ctx context.Context) {
	_ = l.current().Close()
	for ctx.Err() == nil {
		time.Sleep(shedWait)
		if !IsListening(l.addr.Name) && l.bind() == nil {
			return
		}
	}
}
