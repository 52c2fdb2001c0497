package nodeagent

import (
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/install"
	"istio-cni/pkg/settings"
)

// A nodeServer counts the reads of the node, which loses its taint by any patch.
type nodeServer struct {
	reads     atomic.Int32
	isTainted atomic.Bool
}

func (s *nodeServer) RoundTrip(req *http.Request) (*http.Response, error) {
	body := "{}"
	if req.Method == http.MethodPatch {
		s.isTainted.Store(false)
	} else if req.URL.Path == "/api/v1/nodes/node" {
		s.reads.Add(1)
		if s.isTainted.Load() {
			body = `{"spec": {"taints": [{"key": "` + settings.AutoscalerTaint + `"}]}}`
		}
	}
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func TestOneReadOfTheNodeEachMinuteFindsATaintThatComesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, files := &nodeServer{}, &fakeInstaller{}
		d := pollerOver(t, server)
		d.tainted = make(chan struct{}, 1)
		l := &lifecycle{
			environment: environment{log: slog.New(slog.DiscardHandler), set: d.set, api: d.api},
			health:      &health{phase: newPhaseState(), installer: files, calls: &pluginCalls{}},
			daemonSet:   d,
		}
		l.health.phase.set(phaseServing)
		l.health.backendErr.Store(new(error))
		files.Sync(install.Host{})
		go l.untaint(t.Context())
		synctest.Wait()

		server.reads.Store(0)
		for range 10 {
			time.Sleep(d.poll(t.Context()))
		}
		if reads := server.reads.Load(); reads != 10 {
			t.Errorf("in 10 minutes the node is read %d times", reads)
		}
		server.isTainted.Store(true)
		time.Sleep(d.poll(t.Context()))
		if server.isTainted.Load() {
			t.Error("the node keeps its taint")
		}
	})
}
