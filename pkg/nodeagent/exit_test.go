package nodeagent

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/history"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/kube/kubetest"
	"istio-cni/pkg/settings"
)

// pollerOver takes a server that needs no network, so that a test can run on synctest's clock.
func pollerOver(t *testing.T, server http.RoundTripper) *daemonSetPoller {
	api, err := kube.New(&rest.Config{Host: "http://api", Transport: server}, "node")
	must(t, err)
	return &daemonSetPoller{
		api:     api,
		cache:   api.NewCache(slog.New(slog.DiscardHandler), nil, func(string, kube.Change) {}),
		set:     &settings.Settings{Namespace: "istio-system", PodName: "own"},
		history: new(history.Log),
	}
}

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

// The agent has not seen its pod, so it has 3.3 s to ask.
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
				d := pollerOver(t, server)
				d.couldRead, d.exit.Earlier.State = true, decide.RunsHere
				_ = d.awaitLastingAnswer(t.Context())
				if got, why := decide.Exit(d.exit); got != c.want {
					t.Errorf("got %d because %s, want %d", got, why, c.want)
				}
			})
		})
	}
}

// An inMemoryServer has the agent's pod, and ends each watch at its timeout, as the API server does.
type inMemoryServer struct {
	tokenIsDead atomic.Bool
	// deleted is closed when the agent's pod is deleted.
	deleted chan struct{}
}

func (s *inMemoryServer) RoundTrip(req *http.Request) (*http.Response, error) {
	const pod = `{"metadata": {"namespace": "istio-system", "name": "own", "uid": "own", "resourceVersion": "%d"%s}}`
	hasPods := req.URL.Path == "/api/v1/pods"
	status, body := http.StatusOK, `{"metadata": {"resourceVersion": "1"}}`
	switch {
	case s.tokenIsDead.Load():
		status = http.StatusUnauthorized
	case req.FormValue("watch") == "true":
		seconds, _ := strconv.Atoi(req.FormValue("timeoutSeconds"))
		timeout, deleted := time.After(time.Duration(seconds)*time.Second), s.deleted
		if !hasPods {
			deleted = nil
		}
		stream, events := io.Pipe()
		go func() {
			defer func() { _ = events.CloseWithError(req.Context().Err()) }()
			for {
				select {
				case <-time.After(time.Minute):
					_, _ = fmt.Fprint(events, `{"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "1"}}}`)
				case <-deleted:
					deleted = nil
					deletion := `, "deletionTimestamp": "2000-01-01T00:00:00Z"`
					_, _ = fmt.Fprintf(events, `{"type": "MODIFIED", "object": `+pod+`}`, 2, deletion)
				case <-timeout:
					return
				case <-req.Context().Done():
					return
				}
			}
		}()
		return &http.Response{StatusCode: status, Body: stream}, nil
	case hasPods:
		body = fmt.Sprintf(`{"metadata": {"resourceVersion": "1"}, "items": [`+pod+`]}`, 1, "")
	}
	return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(body))}, nil
}

// A node that shuts down deletes no pod, and a restart long after the service account was made anew is no uninstall.
func TestADeadTokenUninstallsOnlyIfThePodIsDeletedSoonAfter(t *testing.T) {
	for _, isDeleted := range []bool{false, true} {
		for minutes := range time.Duration(20) {
			synctest.Test(t, func(t *testing.T) {
				server := &inMemoryServer{deleted: make(chan struct{})}
				d := pollerOver(t, server)
				go d.cache.Run(t.Context())
				<-d.cache.Listed()
				time.Sleep(d.poll(t.Context()))
				server.tokenIsDead.Store(true)
				for range minutes {
					time.Sleep(d.poll(t.Context()))
				}
				if isDeleted {
					close(server.deleted)
				}
				synctest.Wait()
				_ = d.awaitLastingAnswer(t.Context())
				departure, why := decide.Exit(d.exit)
				if (departure == decide.Uninstall) != (isDeleted && minutes*time.Minute < deletionLag) {
					t.Errorf("after %d minutes, with the pod deleted: %t, got %d because %s", minutes, isDeleted, departure, why)
				}
			})
		}
	}
}

// putAgent makes the agent's pod, which has 30 s to stop, and a DaemonSet that runs this image.
func (r *rig) putAgent(nextImage string) {
	r.set.Namespace, r.set.PodName = "istio-system", "own"
	r.cluster.Put("/api/v1/nodes/node", object{})
	r.cluster.Put("/api/v1/namespaces/istio-system", object{"metadata": object{"name": "istio-system"}})
	r.cluster.Put("/api/v1/namespaces/istio-system/pods/own", object{
		"metadata": object{"namespace": "istio-system", "name": "own", "uid": "own"},
		"spec": object{
			"nodeName": "node", "terminationGracePeriodSeconds": 30, "containers": []object{{"image": "ours/install-cni:1"}},
		},
	})
	r.cluster.Put("/apis/apps/v1/namespaces/istio-system/daemonsets/istio-cni-node", object{
		"spec": object{"template": object{"spec": object{"containers": []object{{"image": nextImage}}}}},
	})
}

func TestAnAgentThatHasListedNoPodsSeesARollback(t *testing.T) {
	for image, want := range map[string]decide.Departure{
		"istio/install-cni:1": decide.HandBack, "ours/install-cni:2": decide.Stay,
	} {
		r := makeRig(t, kubetest.Start(t), t.TempDir())
		r.putAgent(image)
		if got, why := r.chooseDeparture(t.Context()); got != want {
			t.Errorf("before %s, got %d because %s, want %d", image, got, why, want)
		}
	}
}

// An agent that is cut off from the API server sees no deletion, and needs all of its time.
func TestTheGracePeriodIsThePodsOwnUntilADeletionSaysOtherwise(t *testing.T) {
	r := makeRig(t, kubetest.Start(t), t.TempDir())
	r.putAgent("ours/install-cni:1")
	if got := r.daemonSet.gracePeriod(); got != minGracePeriod {
		t.Errorf("an agent that has not seen its pod assumes %v", got)
	}
	must(t, r.cache.Refresh(t.Context(), "istio-system", "own"))
	if got := r.daemonSet.gracePeriod(); got != 30*time.Second {
		t.Errorf("an agent that has seen its pod assumes %v", got)
	}
}
