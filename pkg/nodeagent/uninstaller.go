package nodeagent

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/install"
	"istio-cni/pkg/settings"
)

// RunUninstaller runs in the agent's place, as a DaemonSet. It tries until the node is clean, and stays until
// ctx is done. /readyz says whether the node is clean, or why not.
func RunUninstaller(ctx context.Context, set *settings.Settings, log *slog.Logger) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(set.HealthPort)})
	if err != nil {
		return err
	}
	var problem atomic.Pointer[error]
	problem.Store(new(errors.New("uninstalling")))
	handler := healthHandler(func() error { return nil }, func() error { return *problem.Load() })
	serving := newGroup(ctx)
	defer serving.stop()
	serving.run(func(ctx context.Context) { serveHTTP(ctx, listener, handler) })

	// The agent may still be stopping.
	_ = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		err := install.CleanNode(ctx, set, log)
		if before := *problem.Swap(&err); err != nil && err.Error() != before.Error() {
			log.Warn("cannot uninstall yet", "error", err)
		}
		return err == nil, nil
	})
	if err := *problem.Load(); err != nil {
		return err
	}
	log.Info("uninstalled")
	<-ctx.Done()
	return nil
}
