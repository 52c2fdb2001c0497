package history

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// TestAUsualNodeStaysUnder20KiB measures the figures of docs/history.md. Run it with -v to see them.
func TestAUsualNodeStaysUnder20KiB(t *testing.T) {
	for name, node := range map[string]struct{ days, namespaces, podsADay, gaps, limit int }{
		"a node that lived for a day":    {days: 1, namespaces: 15, podsADay: 100, limit: 2 << 10},
		"a node that lived for ten days": {days: 10, namespaces: 15, podsADay: 100, gaps: 2, limit: 6 << 10},
		"a usual node":                   {days: 30, namespaces: 15, podsADay: 100, gaps: 5, limit: 20 << 10},
		"a busy node":                    {days: 30, namespaces: 50, podsADay: 2000, gaps: 30, limit: 65 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			random := rand.New(rand.NewPCG(1, 2))
			now := time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC)
			l := New(t.TempDir(), "ip-10-20-130-140.eu-central-1.compute.internal", 30*24*time.Hour, now)
			total := node.days * node.podsADay
			var running [40]Pod
			for i := range total {
				now = now.Add(time.Duration(random.Int64N(int64(48*time.Hour) / int64(node.podsADay))))
				pod := &running[random.IntN(len(running))]
				l.End(pod.UID, now)
				team := random.IntN(node.namespaces)
				*pod = Pod{
					Namespace: fmt.Sprintf("team-%d-production", team), Name: fmt.Sprintf("web-%x", random.Uint64()),
					UID: fmt.Sprintf("%x-%x", random.Uint64(), random.Uint64()), Mode: mesh.Ambient,
				}
				condition := agentapi.Condition{Outside: team%5 == 0}
				if team%5 == 1 {
					condition.Exemptions = []string{"outbound to port 3306"}
				}
				if i < node.gaps {
					l.Observe(*pod, agentapi.Condition{Cause: agentapi.GapMissed}, now.Add(-time.Second), now)
					condition.Outside = false
				}
				l.Observe(*pod, condition, now, now.Add(time.Millisecond))
			}

			object, err := l.object(now.Add(time.Second))
			if err != nil {
				t.Fatal(err)
			}
			stored, err := object.History()
			if err != nil {
				t.Fatal(err)
			}
			pods := len(stored.Pods)
			for _, count := range stored.Counts {
				pods += count.Captured + count.Outside
			}
			if pods != total || object.Gaps != node.gaps {
				t.Errorf("the object has %d of %d pods, and %d of %d gaps", pods, total, object.Gaps, node.gaps)
			}
			text, _ := json.Marshal(object.Data)
			size := len(text) + objectOverhead
			t.Logf("%.1f KiB", float64(size)/1024)
			if size > node.limit {
				t.Errorf("the object takes %d bytes, want at most %d", size, node.limit)
			}
		})
	}
}
