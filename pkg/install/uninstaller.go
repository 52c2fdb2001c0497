package install

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"istio-cni/pkg/settings"
)

const (
	retryPause = time.Second
	// CleanTimeout bounds one Run.
	CleanTimeout = time.Minute
)

// CleanNodeAndWait is Run for a DaemonSet. It tries until the node is clean, and stays until ctx is done.
// /readyz says whether it is clean, or why not.
func CleanNodeAndWait(ctx context.Context, set *settings.Settings, log *slog.Logger) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(set.HealthPort)})
	if err != nil {
		return err
	}
	var problem atomic.Pointer[error]
	problem.Store(new(errors.New("uninstalling")))
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := *problem.Load(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	defer serving.Wait()
	defer func() { _ = server.Close() }()

	// The agent may still be stopping.
	_ = wait.PollUntilContextCancel(ctx, retryPause, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, CleanTimeout)
		defer cancel()
		err := CleanNode(ctx, set, log)
		before := *problem.Swap(&err)
		if err != nil && err.Error() != before.Error() {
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
