package history

import (
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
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
		l.merge(&nodehistory.Object{}, older)
		l.SetNodeCreated(at(3000))
		if h := l.Snapshot(at(3020)); !h.NodeCreated.Equal(at(0)) || !slices.Equal(h.Restarts, []time.Time{at(3000)}) {
			t.Errorf("it was created at %v, and again at %v", h.NodeCreated, h.Restarts)
		}
	}
}

func TestTheTimeThatANodeOutlivedItsAgentIsAnAbsenceOfItsOwn(t *testing.T) {
	ends := map[time.Time][]time.Time{{}: {at(9000)}, at(5000): {at(5000), at(9000)}, at(9500): {at(9000)}}
	for seen, want := range ends {
		var object nodehistory.Object
		object.Metadata.Annotations.NodeSeen = seen
		l := load(t, t.TempDir(), at(9000))
		l.merge(&object, agentapi.History{Since: at(0), Until: at(1000)})
		got := l.Snapshot(at(9600)).Absences
		if !slices.EqualFunc(got, want, func(s agentapi.Span, end time.Time) bool { return s.Until.Equal(end) }) {
			t.Errorf("with the node seen at %v, the absences are %v", seen, got)
		}
	}
}
