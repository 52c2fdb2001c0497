package history

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/agentapi/nodehistory"
	"istio-cni/pkg/mesh"
)

const month = 30 * 24 * time.Hour

var (
	cart     = Pod{"shop", "cart", "uid", mesh.Ambient}
	captured = agentapi.Condition{}
	outside  = agentapi.Condition{Outside: true}
	flushed  = agentapi.Condition{Cause: "missing"}
	exempt   = agentapi.Condition{Exemptions: []string{"outbound ports 80"}}
	unserved = agentapi.Condition{Unserved: true}
)

func at(second int) time.Time { return time.Date(2026, 1, 1, 0, 0, second, 0, time.UTC) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func load(t *testing.T, dir string, now time.Time) *Log {
	l := New(dir, "node", month, now)
	must(t, l.Load(now))
	return l
}

// live plays one pod's life, a second for each condition.
func live(l *Log, pod Pod, start int, conditions ...agentapi.Condition) {
	for i, c := range conditions {
		l.Observe(pod, c, at(start+i), at(start+i))
	}
	l.End(pod.UID, at(start+len(conditions)))
}

func TestWhatIsKeptOfAPodThatHasEnded(t *testing.T) {
	for name, c := range map[string]struct {
		life []agentapi.Condition
		want string
	}{
		"captured throughout": {[]agentapi.Condition{captured, captured}, "counted 1/0 []"},
		"never in the mesh":   {[]agentapi.Condition{outside}, "counted 0/1 []"},
		"always exempt":       {[]agentapi.Condition{exempt}, "counted 1/0 [outbound ports 80]"},
		"an outage":           {[]agentapi.Condition{captured, unserved, captured}, "counted 1/0 [] outage"},
		"joined":              {[]agentapi.Condition{outside, captured}, "kept []"},
		"exempt for a time":   {[]agentapi.Condition{captured, exempt, captured}, "kept []"},
		"left and came back":  {[]agentapi.Condition{captured, outside, outside, captured}, "kept [left 2s]"},
		"flushed":             {[]agentapi.Condition{captured, flushed, {Cause: "changed"}}, "kept [missing 2s]"},
	} {
		l := load(t, t.TempDir(), at(0))
		live(l, cart, 0, c.life...)
		h, got := l.Snapshot(at(9)), ""
		for _, count := range h.Counts {
			got += fmt.Sprintf("counted %d/%d %v", count.Captured, count.Outside, count.Exemptions)
		}
		for _, pod := range h.Pods {
			var gaps []string
			for _, gap := range pod.Gaps {
				gaps = append(gaps, fmt.Sprint(gap.Cause, " ", gap.Ended.Sub(gap.Noticed)))
			}
			got += fmt.Sprint("kept ", gaps)
		}
		if len(h.Outages) > 0 {
			got += " outage"
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAnAgentContinuesTheFileAndNotesItsAbsence(t *testing.T) {
	dir := t.TempDir()
	first := load(t, dir, at(0))
	first.Observe(cart, captured, time.Time{}, at(1))
	must(t, first.Beat(at(2)))
	second := load(t, dir, at(60))
	second.Observe(cart, captured, time.Time{}, at(61))
	must(t, second.Beat(at(90)))
	h := second.Snapshot(at(90))
	absences := []agentapi.Span{{From: at(2), Until: at(60)}, {From: at(60), Until: at(90)}}
	same := func(a, b agentapi.Span) bool { return a.From.Equal(b.From) && a.Until.Equal(b.Until) }
	if !h.Since.Equal(at(0)) || !h.Pods[0].CapturedSince.Equal(at(1)) || !slices.EqualFunc(h.Absences, absences, same) {
		t.Errorf("after a restart and a freeze, the history is %+v", h)
	}
	if got := second.RunningBefore(at(91)); !got.Equal(at(60)) {
		t.Errorf("just after a freeze, it was surely running at %v", got)
	}
}

func TestAFileWithOnlyGapsIsTakenOverWhole(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(agentapi.HistoryPath(dir), []byte(`{"version": 1, "since": "2026-01-01T00:00:00Z", "pods": [
		{"uid": "uid", "capturedSince": "2026-01-01T00:00:06Z", "earlierGaps": 3, "gaps": [
			{"cause": "missed", "noticed": "2026-01-01T00:00:01Z", "ended": "2026-01-01T00:00:02Z"},
			{"cause": "routes", "lastGood": "2026-01-01T00:00:04Z", "noticed": "2026-01-01T00:00:05Z",
			 "ended": "2026-01-01T00:00:06Z"}]}]}`), 0o600))
	h := load(t, dir, at(9)).Snapshot(at(9))
	want := []agentapi.Gap{
		{Cause: "missed", Noticed: at(1), Ended: at(2)}, {Cause: "routes", LastGood: at(4), Noticed: at(5), Ended: at(6)},
	}
	pod := h.Pods[0]
	if !reflect.DeepEqual(pod.Gaps, want) || pod.EarlierGaps != 3 || !pod.CapturedSince.Equal(at(6)) ||
		!h.RulesOnlyUntil.Equal(at(9)) {
		t.Errorf("the history is %+v", h)
	}
}

func TestAFileThatCannotBeReadCoversNothing(t *testing.T) {
	for _, text := range []string{"{", `{"version": 2}`} {
		dir := t.TempDir()
		must(t, os.WriteFile(agentapi.HistoryPath(dir), []byte(text), 0o600))
		l := New(dir, "node", month, at(0))
		if err := l.Load(at(5)); err == nil || !l.Snapshot(at(6)).Since.Equal(at(5)) {
			t.Errorf("%s gives %v, and %+v", text, err, l.Snapshot(at(6)))
		}
	}
}

// covers reports whether the history shows a gap of that pod at that time, or says that it cannot tell.
func covers(h agentapi.History, uid string, t time.Time) bool {
	within := func(from, until time.Time) bool { return !t.Before(from) && !t.After(until) }
	for _, pod := range h.Pods {
		for _, gap := range pod.Gaps {
			if pod.UID == uid && within(gap.LastGood, gap.Ended) {
				return true
			}
		}
	}
	return within(h.Dropped.From, h.Dropped.Until)
}

func TestNoLimitHidesAGap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	l := load(t, t.TempDir(), at(0))
	gaps, now := map[int]string{}, 0
	for i := range 1500 {
		pod := Pod{"shop", strconv.FormatUint(random.Uint64(), 36), strconv.FormatUint(random.Uint64(), 36), mesh.Ambient}
		life := make([]agentapi.Condition, 1+i%100/99*3*maxIntervals+random.IntN(4))
		for j := range life {
			life[j] = []agentapi.Condition{captured, flushed, exempt, unserved}[random.IntN(4)]
			if life[j].Cause != "" {
				gaps[now+j] = pod.UID
			}
		}
		live(l, pod, now, life...)
		now += len(life) + 1
	}
	object, err := l.object(at(now))
	must(t, err)
	stored, err := object.History()
	must(t, err)
	if len(object.Data) > nodehistory.MaxData || len(stored.Pods) == 0 || !stored.Dropped.Until.Before(at(now-100)) {
		t.Errorf("the object has %d bytes and %d pods, and dropped %v", len(object.Data), len(stored.Pods), stored.Dropped)
	}
	for _, h := range []agentapi.History{l.Snapshot(at(now)), stored} {
		for second, uid := range gaps {
			if !covers(h, uid, at(second).Add(time.Second/2)) {
				t.Fatalf("the gap at %v is hidden", at(second))
			}
		}
	}
}

func TestChurnDoesNotPushAGapOutBeforeItExpires(t *testing.T) {
	l := load(t, t.TempDir(), at(0))
	live(l, cart, 0, flushed)
	for i := range 3 * maxCounts {
		live(l, Pod{"ns" + strconv.Itoa(i), "job", strconv.Itoa(i), mesh.Ambient}, i, outside, captured)
	}
	if h := l.Snapshot(at(0).Add(month)); !covers(h, cart.UID, at(0)) || h.Dropped != (agentapi.Span{}) {
		t.Errorf("the gap is gone, or %v is not covered", h.Dropped)
	}
	later := at(0).Add(month + 24*time.Hour)
	must(t, l.Beat(later))
	if h := l.Snapshot(later); len(h.Pods)+len(h.Counts) > 0 || h.Since.After(later.Add(-month)) {
		t.Errorf("after the retention, %d pods and %d counts are left, since %v", len(h.Pods), len(h.Counts), h.Since)
	}
}

// A memoryStore counts its writes.
type memoryStore struct {
	mu     sync.Mutex
	object *nodehistory.Object
	writes int
	err    error
}

func (s *memoryStore) History(context.Context) (*nodehistory.Object, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.object, s.err
}

// failWith makes every call fail, or with nil succeed. It returns the number of writes so far.
func (s *memoryStore) failWith(err error) (writes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
	return s.writes
}

func (s *memoryStore) SaveHistory(_ context.Context, object *nodehistory.Object) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.object, s.writes = object, s.writes+1
	}
	return "1", s.err
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestTheStoredHistoryOutlivesAnOutageAndAReboot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &memoryStore{}
		boot := func() (*Log, context.CancelFunc) {
			l := load(t, t.TempDir(), time.Now())
			ctx, stop := context.WithCancel(t.Context())
			go (&Uploader{History: l, Store: store, Log: slog.New(slog.DiscardHandler)}).Run(ctx)
			pass(time.Second)
			return l, stop
		}
		l, stop := boot()
		began := l.Snapshot(time.Now()).Since
		l.Observe(cart, captured, time.Time{}, time.Now())
		pass(time.Hour)
		if writes := store.failWith(os.ErrDeadlineExceeded); writes < 10 || writes > 13 {
			t.Errorf("an idle node wrote %d times in an hour", writes)
		}
		l.Observe(cart, outside, time.Time{}, time.Now())
		pass(time.Minute)
		if l.Snapshot(time.Now()).NotStored == "" {
			t.Error("the history does not say that it is not stored")
		}
		store.failWith(nil)
		pass(2 * retryPause)
		stop()
		pass(time.Minute)

		l, stop = boot()
		defer stop()
		h := l.Snapshot(time.Now())
		if !h.Since.Equal(began) || len(h.Absences) != 1 || len(h.Pods) != 1 || h.Pods[0].Gaps[0].Cause != agentapi.GapLeft {
			t.Errorf("after the reboot, the history is %+v", h)
		}
	})
}

func TestAMergeKeepsTheTimesAtWhichTheNodeCameBack(t *testing.T) {
	now := time.Now()
	older := agentapi.History{Since: now.Add(-9 * time.Hour), Restarts: []time.Time{now.Add(-5 * time.Hour)}}
	for silence, want := range map[time.Duration]int{10 * time.Minute: 2, 2 * time.Hour: 1} {
		l := load(t, t.TempDir(), now)
		l.booted = now.Add(-time.Minute)
		older.Until = l.booted.Add(-silence)
		l.merge(&nodehistory.Object{}, older)
		if got := l.Snapshot(now).Restarts; len(got) != want || !got[0].Equal(older.Restarts[0]) {
			t.Errorf("after a silence of %s the restarts are %v", silence, got)
		}
	}
}
