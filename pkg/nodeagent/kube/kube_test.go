package kube

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"istio-cni/pkg/nodeagent/decide"
	"istio-cni/pkg/nodeagent/kube/kubetest"
)

const (
	shop = "/api/v1/namespaces/shop"
	cart = shop + "/pods/cart"
)

var quiet = slog.New(slog.DiscardHandler)

func connect(t *testing.T) (*kubetest.Server, *Client) {
	t.Parallel()
	server := kubetest.Start(t)
	client, err := New(&rest.Config{Host: server.URL}, "node")
	if err != nil {
		t.Fatal(err)
	}
	return server, client
}

func during(t *testing.T, run func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { run(t.Context()) })
	t.Cleanup(running.Wait)
}

func namespace(labels document) document {
	return document{"metadata": document{"name": "shop", "labels": labels}}
}

func pod(uid, address string) document {
	return document{
		"metadata": document{"namespace": "shop", "name": "cart", "uid": uid},
		"spec":     document{"nodeName": "node"},
		"status":   document{"podIPs": []document{{"ip": address}}},
	}
}

func TestTheCacheFollowsPodsAndTheLabelsThatMatter(t *testing.T) {
	server, client := connect(t)
	server.Put(shop, namespace(document{"team": "blue"}))
	server.Put(cart, pod("first", "010.0.0.9"))
	var mu sync.Mutex
	var changes []string
	cache := client.NewCache(quiet, []string{"mesh"}, func(uid string, change Change) {
		mu.Lock()
		defer mu.Unlock()
		changes = append(changes, string(change)+" "+uid)
	})
	hasSeen := func(want ...string) {
		t.Helper()
		kubetest.Eventually(t, want[len(want)-1], func() bool {
			mu.Lock()
			defer mu.Unlock()
			return slices.Equal(changes, want)
		})
	}
	during(t, cache.Run)
	<-cache.Listed()
	if got := cache.Pod("first").IPs(); !slices.Equal(got, []netip.Addr{netip.MustParseAddr("10.0.0.9")}) {
		t.Errorf("an address with leading zeros is read as %v", got)
	}

	server.Put(shop, namespace(document{"team": "red"}))
	server.Put(shop, namespace(document{"team": "red", "mesh": "on"}))
	hasSeen("add first", "update first")
	server.Put(cart, pod("second", "nonsense"))
	hasSeen("add first", "update first", "delete first", "add second")
	if cache.Pod("first") != nil || len(cache.Namespace("shop").Labels) != 1 {
		t.Errorf("the cache has %v and %v", cache.Pods(), cache.Namespace("shop"))
	}
}

func TestACacheWithoutItsWatchIsStaleAndCanAsk(t *testing.T) {
	server, client := connect(t)
	server.Put(shop, namespace(nil))
	cache := client.NewCache(quiet, []string{"mesh"}, func(string, Change) {})
	during(t, cache.Run)
	kubetest.Eventually(t, "it is fresh", cache.Fresh)
	server.BreakWatches(true)
	kubetest.Eventually(t, "it is stale", func() bool { return !cache.Fresh() && !cache.Connected() })

	if err := cache.Refresh(t.Context(), "shop", "cart"); !errors.Is(err, ErrNoPod) {
		t.Errorf("a missing pod gives %v", err)
	}
	server.Put(shop, namespace(document{"mesh": "on"}))
	server.Put(cart, pod("uid", ""))
	err := cache.Refresh(t.Context(), "shop", "cart")
	if err != nil || cache.Pod("uid") == nil || cache.Namespace("shop").Labels["mesh"] != "on" {
		t.Errorf("after asking (%v) it has %v and %v", err, cache.Pods(), cache.Namespace("shop"))
	}
}

func TestAWatchThatIsBehindCannotUndoADirectRead(t *testing.T) {
	version := func(v string) *Namespace {
		var n Namespace
		n.Name, n.ResourceVersion = "shop", v
		return &n
	}
	s := newStore(func(_, _ *Namespace) {})
	expect := func(err error, want string) {
		t.Helper()
		got := "none"
		if n := s.named("", "shop"); n != nil {
			got = n.ResourceVersion
		}
		if err != nil || got != want {
			t.Errorf("the store has version %s (%v), want %s", got, err, want)
		}
	}
	s.learn(version("10"))
	expect(s.Replace(nil, "5"), "10")
	expect(s.Update(version("9")), "10")
	expect(s.Delete(version("11")), "none")
	// The answer to an earlier read must not bring it back.
	s.learn(version("10"))
	expect(nil, "none")
}

func TestAfterALostConnectionLowerVersionsCount(t *testing.T) {
	s := newStore(func(_, _ *Namespace) {})
	version := func(name, v string) *Namespace {
		return &Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: v}}
	}
	_ = s.Replace([]any{version("shop", "300")}, "300")
	s.learn(version("undone", "301"))
	s.watchClosed(true)
	if s.learn(version("shop", "7")); s.named("", "shop").ResourceVersion != "7" {
		t.Error("a direct read from a restored etcd is thrown away")
	}
	s.listAsked()
	if _ = s.Replace([]any{version("shop", "8")}, "8"); len(s.all()) != 1 || s.mustList() {
		t.Errorf("after the list the store has %v", s.all())
	}
}

// A quietServer opens each watch, and sends a bookmark each minute for as long as it is told to.
type quietServer struct{ bookmarks int }

func (s quietServer) RoundTrip(req *http.Request) (*http.Response, error) {
	stream, events := io.Pipe()
	context.AfterFunc(req.Context(), func() { _ = events.CloseWithError(context.Canceled) })
	go func() {
		for range s.bookmarks {
			time.Sleep(time.Minute)
			_, _ = io.WriteString(events, `{"type": "BOOKMARK", "object": {}}`)
		}
	}()
	return &http.Response{StatusCode: http.StatusOK, Body: stream}, nil
}

func TestAWatchLastsUntilItFallsSilentAndIsThenResumed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, err := New(&rest.Config{Host: "http://api", Transport: quietServer{bookmarks: 60}}, "node")
		if err != nil {
			t.Fatal(err)
		}
		pods, began := client.NewCache(quiet, nil, nil).pods, time.Now()
		first, err := pods.watch(t.Context(), metav1.ListOptions{})
		if err != nil {
			t.Fatal(err)
		}
		for event := range first.ResultChan() {
			if event.Type != watch.Bookmark {
				t.Errorf("the watch gives %+v", event)
			}
		}
		if lasted := time.Since(began); lasted != time.Hour+longestSilence {
			t.Errorf("the watch has lasted %v", lasted)
		}
		if pods.store.mustList() {
			t.Error("an idle cluster is listed again")
		}
	})
}

func TestAWatchThatIsCutIsNotResumed(t *testing.T) {
	server, client := connect(t)
	pods := client.NewCache(quiet, nil, nil).pods
	first, err := pods.watch(t.Context(), metav1.ListOptions{})
	if err != nil {
		t.Fatal(err)
	}
	server.BreakWatches(true)
	<-first.ResultChan()
	if _, err := pods.watch(t.Context(), metav1.ListOptions{}); !apierrors.IsResourceExpired(err) {
		t.Errorf("the next watch gives %v", err)
	}
}

func TestTheOutboxKeepsWhatFailsAndTellsOfRefusals(t *testing.T) {
	server, client := connect(t)
	outbox := NewOutbox(quiet)
	during(t, outbox.Run)
	var told atomic.Int32
	label := func(value string) Write {
		return Write{
			Send:     func(ctx context.Context) error { return client.Label(ctx, PodRef{"shop", "cart", "uid"}, "k", value) },
			OnChange: func() { told.Add(1) },
		}
	}

	server.AnswerWrites(http.StatusForbidden)
	outbox.Put("key", label("old"))
	kubetest.Eventually(t, "the refusal is told", func() bool { return told.Load() == 1 })
	if waiting, refusal := outbox.State("key"); !waiting || refusal == nil {
		t.Errorf("a refused write is waiting: %t, with %v", waiting, refusal)
	}
	server.AnswerWrites(http.StatusServiceUnavailable)
	outbox.Put("key", label("new"))
	kubetest.Eventually(t, "it is tried again", func() bool { return outbox.queue.NumRequeues("key") > 0 })
	server.AnswerWrites(0)
	outbox.Drain(t.Context())
	if !server.Wrote("PATCH "+cart+"/status", `"k":"new"`, `"uid":"uid"`) || server.Wrote("old") {
		t.Error("the newest write did not get through alone")
	}
}

func TestAWriteThatKeepsTimingOutCountsAsRefused(t *testing.T) {
	t.Parallel()
	outbox := NewOutbox(slog.New(slog.DiscardHandler))
	outbox.Put("key", Write{Send: func(context.Context) error { return context.DeadlineExceeded }})
	defer outbox.queue.ShutDown()
	for try := range webhookTries + 1 {
		if _, refusal := outbox.State("key"); refusal != nil {
			t.Fatalf("after %d tries it is refused already", try)
		}
		outbox.send(t.Context(), "key")
	}
	if _, refusal := outbox.State("key"); refusal == nil {
		t.Error("nobody is told")
	}
}

func TestWhatTheDaemonSetMeansForTheNode(t *testing.T) {
	server, client := connect(t)
	const path = "/apis/apps/v1/namespaces/istio/daemonsets/cni"
	server.Put("/api/v1/nodes/node", document{
		"metadata": document{"name": "node", "labels": document{"pool": "db"}},
		"spec": document{"taints": []document{
			{"key": "dedicated", "value": "db", "effect": "NoExecute"},
			{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"},
			{"key": "draining", "effect": "NoSchedule"},
		}},
	})
	tolerant := []document{{"key": "dedicated", "operator": "Exists"}}
	for name, c := range map[string]struct {
		spec document
		want decide.DaemonSetState
	}{
		"tolerated":     {document{"tolerations": tolerant}, decide.RunsHere},
		"no toleration": {document{}, decide.Evicted},
		"another value": {document{"tolerations": []document{{"key": "dedicated", "value": "web"}}}, decide.Evicted},
		"another pool":  {document{"tolerations": tolerant, "nodeSelector": document{"pool": "web"}}, decide.Deselected},
	} {
		server.Put(path, document{"spec": document{"template": document{"spec": c.spec}}})
		if got, err := client.DaemonSet(t.Context(), "istio", "cni", nil); err != nil || got.State != c.want {
			t.Errorf("%s: got %v and %v, want %v", name, got, err, c.want)
		}
	}
	server.Put(path, nil)
	if got, _ := client.DaemonSet(t.Context(), "istio", "cni", nil); got.State != decide.Gone {
		t.Errorf("a missing DaemonSet is %v", got)
	}

	found, err := client.Untaint(t.Context(), []string{"draining"})
	if len(found) == 0 || err != nil || !server.Wrote(`"op":"test"`, `{"op":"remove","path":"/spec/taints/2"}`) {
		t.Errorf("the taint was not removed by its place: %v", err)
	}
}
