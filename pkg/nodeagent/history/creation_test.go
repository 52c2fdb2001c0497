package history

import (
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/agentapi"
)

func TestTheNodesCreationIsStoredAtOnceAndOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, created := &memoryStore{}, time.Now().Add(-time.Minute)
		l := load(t, t.TempDir(), time.Now())
		go (&Uploader{History: l, Store: store, Log: slog.New(slog.DiscardHandler)}).Run(t.Context())
		for range 4 {
			pass(time.Minute)
			l.SetNodeCreated(created)
		}
		writes := store.failWith(nil)
		stored, err := store.object.History()
		must(t, err)
		if !stored.NodeCreated.Equal(created) || writes != 2 {
			t.Errorf("after %d writes, the stored history is %+v", writes, stored)
		}
	})
}

func TestANodeThatIsMadeAgainKeepsItsFirstCreation(t *testing.T) {
	older := agentapi.History{NodeCreated: at(0), Since: at(1000), Until: at(2000)}
	for _, isKnownFirst := range []bool{true, false} {
		l := load(t, t.TempDir(), at(3010))
		if isKnownFirst {
			l.SetNodeCreated(at(3000))
		}
		l.merge("earlier", older)
		l.SetNodeCreated(at(3000))
		if h := l.Snapshot(at(3020)); !h.NodeCreated.Equal(at(0)) || !slices.Equal(h.Restarts, []time.Time{at(3000)}) {
			t.Errorf("it was created at %v, and again at %v", h.NodeCreated, h.Restarts)
		}
	}
}
