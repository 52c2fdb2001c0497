package nri

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"

	"istio-cni/pkg/agentapi"
)

var errNoZtunnel = errors.New("no ztunnel")

// A fakeAgent takes the same time over every sandbox. The tests run on synctest's clock.
type fakeAgent struct {
	takes       time.Duration
	answer      error
	isKnownSafe bool

	captures, adoptions atomic.Int32
}

func (a *fakeAgent) work(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(a.takes):
	}
}

func (a *fakeAgent) Capture(ctx context.Context, _ Sandbox) error {
	a.captures.Add(1)
	a.work(ctx)
	return errors.Join(a.answer, ctx.Err())
}

func (a *fakeAgent) Adopt(ctx context.Context, _ Sandbox) {
	a.work(ctx)
	if ctx.Err() == nil {
		a.adoptions.Add(1)
	}
}

func (a *fakeAgent) IsKnownSafe(Sandbox) bool { return a.isKnownSafe }

func newSession(t *testing.T, agent Agent, timeout time.Duration) *session {
	s := &session{ctx: t.Context(), agent: agent, attempts: map[string]*attempt{}}
	s.timeout = func() time.Duration { return timeout }
	t.Cleanup(s.running.Wait)
	return s
}

func podSandbox(id string) *api.PodSandbox {
	return &api.PodSandbox{Id: id, Namespace: "shop", Name: "cart", Uid: "uid"}
}

// create ends the call's context when it returns, as the runtime does.
func create(s *session, id string) error {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	_, _, err := s.CreateContainer(ctx, podSandbox(id), &api.Container{})
	return err
}

func TestWhichContainersAreHeldBack(t *testing.T) {
	for name, c := range map[string]struct {
		agent *fakeAgent
		want  error
	}{
		"captured":                {&fakeAgent{}, nil},
		"captured after a moment": {&fakeAgent{takes: 500 * time.Millisecond}, nil},
		"failed":                  {&fakeAgent{answer: errNoZtunnel}, errNoZtunnel},
		"failed, though known":    {&fakeAgent{answer: errNoZtunnel, isKnownSafe: true}, errNoZtunnel},
		"slow":                    {&fakeAgent{takes: time.Hour}, errUnfinished},
		"slow, but known":         {&fakeAgent{takes: time.Hour, isKnownSafe: true}, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			err := create(newSession(t, c.agent, 2*time.Second), "a")
			if !errors.Is(err, c.want) || err != nil && !strings.Contains(err.Error(), "shop/cart") {
				t.Errorf("%s: got %v, want %v", name, err, c.want)
			}
		})
	}
}

// The runtime lets a container through if the call times out.
func TestTheAnswerComesWellWithinTheRuntimesTimeout(t *testing.T) {
	for configured, limit := range map[time.Duration]time.Duration{
		0:                      stub.DefaultRequestTimeout,
		200 * time.Millisecond: 200 * time.Millisecond,
		time.Minute:            time.Minute,
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			err := create(newSession(t, &fakeAgent{takes: time.Hour}, configured), "a")
			took := time.Since(began)
			if err == nil || took < limit/4 || took > limit/2 {
				t.Errorf("with a timeout of %v it answers %v after %v", configured, err, took)
			}
		})
	}
}

func TestASandboxHasOneAttemptWhichOutlastsTheCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent := &fakeAgent{takes: 1500 * time.Millisecond}
		s := newSession(t, agent, 2*time.Second)
		first, second := create(s, "a"), create(s, "a")
		if first == nil || second != nil || agent.captures.Load() != 1 {
			t.Errorf("got %v and then %v, from %d attempts", first, second, agent.captures.Load())
		}
	})
}

func TestAnAnswerServesNoLaterCallAndNoOtherSandbox(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent := &fakeAgent{takes: time.Millisecond}
		s := newSession(t, agent, 2*time.Second)
		err := errors.Join(s.RunPodSandbox(t.Context(), podSandbox("old")), create(s, "new"))
		if err != nil || agent.captures.Load() != 2 {
			t.Fatalf("two sandboxes of one pod had %d attempts: %v", agent.captures.Load(), err)
		}
		synctest.Wait()
		agent.answer = errNoZtunnel
		if err := create(s, "new"); !errors.Is(err, errNoZtunnel) {
			t.Errorf("the next container gets %v", err)
		}
	})
}

// The runtime holds a node-wide lock during each call.
func TestOtherCallsOnlyStartWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent := &fakeAgent{takes: time.Minute, answer: errNoZtunnel}
		s, began := newSession(t, agent, 2*time.Second), time.Now()
		ctx, endCalls := context.WithCancel(t.Context())
		_, syncErr := s.Synchronize(ctx, []*api.PodSandbox{podSandbox("a"), podSandbox("b")}, nil)
		runErr := s.RunPodSandbox(ctx, podSandbox("c"))
		endCalls()
		if syncErr != nil || runErr != nil || time.Since(began) > 0 {
			t.Errorf("got %v and %v after %v", syncErr, runErr, time.Since(began))
		}
		s.running.Wait()
		if agent.adoptions.Load() != 2 || agent.captures.Load() != 1 {
			t.Errorf("%d sandboxes were adopted, and %d captured", agent.adoptions.Load(), agent.captures.Load())
		}
	})
}

func TestASandboxIsDescribedByItsNetworkNamespaceAndItsSource(t *testing.T) {
	ipc := &api.LinuxNamespace{Type: "ipc", Path: "/proc/7/ns/ipc"}
	for source, c := range map[string]struct {
		namespaces []*api.LinuxNamespace
		path       string
		static     bool
	}{
		"api":  {[]*api.LinuxNamespace{{Type: "network", Path: "/run/netns/a"}, ipc}, "/run/netns/a", false},
		"file": {[]*api.LinuxNamespace{ipc}, "", true},
	} {
		pod := podSandbox("a")
		pod.Linux = &api.LinuxPodSandbox{Namespaces: c.namespaces}
		pod.Labels = map[string]string{"app": "cart"}
		pod.Annotations = map[string]string{"kubernetes.io/config.source": source}
		named := agentapi.Sandbox{Namespace: "shop", Name: "cart", UID: "uid", ContainerID: "a", Path: c.path}
		if got := describe(pod); !reflect.DeepEqual(got, Sandbox{named, c.static, pod.Labels, pod.Annotations}) {
			t.Errorf("%s: got %+v", source, got)
		}
	}
}
