package nri

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	nrilog "github.com/containerd/nri/pkg/log"
	"github.com/containerd/nri/pkg/stub"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/tick"
)

const (
	// redialPause is for a runtime that is restarting, and socketPoll for one that may have no NRI at all.
	redialPause = 500 * time.Millisecond
	socketPoll  = 2 * time.Second
)

var errHungUp = errors.New("the runtime closed the connection")

// A Gate keeps a connection to the runtime.
type Gate struct {
	// Sockets are the paths by which the runtime's socket may be reached, in order.
	Sockets []string
	// Required says that the runtime must have the socket. Otherwise one that never answers is no fault.
	Required bool
	Agent    Agent
	Log      *slog.Logger

	connected, wasConnected atomic.Bool
}

// Connected reports whether the runtime is asking the gate about its containers.
func (g *Gate) Connected() bool { return g.connected.Load() }

// Expected reports that it is a fault if the gate is not connected.
func (g *Gate) Expected() bool { return g.Required || g.wasConnected.Load() }

// Run stays connected until ctx is done. The socket may appear at any time.
func (g *Gate) Run(ctx context.Context) {
	nrilog.Set(libraryLogger{g.Log})
	for logged := false; ctx.Err() == nil; tick.Wait(ctx, g.pause()) {
		wasConnected, err := g.serve(ctx)
		if logged && !wasConnected || ctx.Err() != nil {
			continue
		}
		logged = true
		if g.Expected() {
			g.Log.Warn("NRI gate is not connected, so it holds nothing back; trying again", "error", err)
		} else {
			g.Log.Info("the runtime has no NRI socket; the gate starts if one appears", "error", err)
		}
	}
}

func (g *Gate) pause() time.Duration {
	if g.Expected() {
		return redialPause
	}
	return socketPoll
}

func (g *Gate) dial() (conn net.Conn, failures error) {
	for _, path := range g.Sockets {
		conn, err := net.DialTimeout("unix", path, time.Second)
		if err == nil {
			return conn, nil
		}
		failures = errors.Join(failures, err)
	}
	return nil, failures
}

// serve serves one connection to its end.
func (g *Gate) serve(ctx context.Context) (wasConnected bool, err error) {
	conn, err := g.dial()
	if err != nil {
		return false, err
	}
	s := &session{ctx: ctx, agent: g.Agent, attempts: map[string]*attempt{}}
	defer s.running.Wait()
	defer func() { _ = conn.Close() }()
	open, closed := context.WithCancel(ctx)
	defer closed()
	plugin, err := stub.New(s, stub.WithPluginName(agentapi.PluginType), stub.WithPluginIdx("10"),
		stub.WithConnection(conn), stub.WithOnClose(closed))
	if err != nil {
		return false, err
	}
	s.timeout = plugin.RequestTimeout
	if err := register(open, plugin); err != nil {
		return false, err
	}
	defer plugin.Stop()

	g.Log.Info("NRI gate connected")
	g.connected.Store(true)
	g.wasConnected.Store(true)
	defer g.connected.Store(false)
	<-open.Done()
	return true, errHungUp
}

// register cannot wait for the library, which waits for ever if the runtime dies before it has configured us.
func register(open context.Context, plugin stub.Stub) error {
	started := make(chan error, 1)
	go func() { started <- plugin.Start(open) }()
	select {
	case err := <-started:
		return err
	case <-open.Done():
		return errHungUp
	case <-time.After(2 * stub.DefaultRegistrationTimeout):
		return errors.New("the runtime did not answer")
	}
}

// libraryLogger keeps the library's chatter at debug level.
type libraryLogger struct{ log *slog.Logger }

func (l libraryLogger) Debugf(_ context.Context, format string, args ...any) {
	l.log.Debug(fmt.Sprintf(format, args...))
}

func (l libraryLogger) Infof(ctx context.Context, format string, args ...any) {
	l.Debugf(ctx, format, args...)
}

func (l libraryLogger) Warnf(_ context.Context, format string, args ...any) {
	l.log.Warn(fmt.Sprintf(format, args...))
}

func (l libraryLogger) Errorf(_ context.Context, format string, args ...any) {
	l.log.Error(fmt.Sprintf(format, args...))
}
