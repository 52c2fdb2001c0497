package nodeagent

import (
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/settings"
)

// A scriptedServer gives each request the status and the delay that are due at its time since the signal.
type scriptedServer struct {
	signal time.Time
	script func(since time.Duration) (status int, delay time.Duration)
}

func (s scriptedServer) RoundTrip(req *http.Request) (*http.Response, error) {
	status, delay := s.script(time.Since(s.signal))
	if !sleep(req.Context(), delay) {
		return nil, req.Context().Err()
	}
	return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader("{}"))}, nil
}

// The agent has not seen its pod's deletion, so it has 3.3 s to ask. The test runs on synctest's clock.
func TestWhichRefusalCountsWhenTimeRunsOut(t *testing.T) {
	type answer struct {
		status int
		delay  time.Duration
	}
	refuses, isAway := answer{http.StatusForbidden, 0}, answer{http.StatusServiceUnavailable, 0}
	isSlow, hangs := answer{http.StatusForbidden, 2200 * time.Millisecond}, answer{http.StatusOK, time.Hour}
	for name, c := range map[string]struct {
		first answer
		until time.Duration
		then  answer
		want  decide.Departure
	}{
		"a lasting refusal":             {refuses, 0, refuses, decide.Uninstall},
		"a slow server that refuses":    {isSlow, 0, isSlow, decide.Uninstall},
		"a server that has just begun":  {isAway, 2800 * time.Millisecond, refuses, decide.Stay},
		"a refusal, and then no answer": {refuses, 500 * time.Millisecond, hangs, decide.Stay},
		"a refusal that passes":         {refuses, 2500 * time.Millisecond, answer{http.StatusOK, 0}, decide.Stay},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := scriptedServer{time.Now(), func(since time.Duration) (int, time.Duration) {
					if since < c.until {
						return c.first.status, c.first.delay
					}
					return c.then.status, c.then.delay
				}}
				api, err := kube.New(&rest.Config{Host: "http://api", Transport: server}, "node")
				must(t, err)
				d := &daemonSetWatch{
					api: api, cache: api.NewCache(slog.New(slog.DiscardHandler), nil, nil), couldRead: true,
					set:  &settings.Settings{Namespace: "istio-system"},
					exit: decide.ExitFacts{Earlier: decide.DaemonSet{State: decide.RunsHere}},
				}
				_ = d.awaitLastingAnswer(t.Context())
				if got, why := decide.Exit(d.exit); got != c.want {
					t.Errorf("got %d because %s, want %d", got, why, c.want)
				}
			})
		})
	}
}
