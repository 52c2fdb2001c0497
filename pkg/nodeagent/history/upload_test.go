package history

import (
	"context"
	"log/slog"
	"os"
	"strconv"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"istio-cni/pkg/agentapi/nodehistory"
)

// A versionedStore refuses a write as the API server does.
type versionedStore struct {
	object  *nodehistory.Object
	version int
}

func (s *versionedStore) History(context.Context) (*nodehistory.Object, error) { return s.object, nil }

func (s *versionedStore) SaveHistory(_ context.Context, object *nodehistory.Object) (string, error) {
	switch {
	case s.object == nil && object.Metadata.ResourceVersion != "":
		return "", apierrors.NewNotFound(schema.GroupResource{}, "node")
	case s.object != nil && object.Metadata.ResourceVersion != s.object.Metadata.ResourceVersion:
		return "", apierrors.NewConflict(schema.GroupResource{}, "node", nil)
	}
	s.object = object
	return s.touch(), nil
}

func (s *versionedStore) touch() (version string) {
	s.version++
	s.object.Metadata.ResourceVersion = strconv.Itoa(s.version)
	return s.object.Metadata.ResourceVersion
}

func uploaderOf(l *Log, store Store) *Uploader {
	return &Uploader{History: l, Store: store, Log: slog.New(slog.DiscardHandler)}
}

func TestOneUploadIsEnoughAfterSomebodyHasChangedTheObject(t *testing.T) {
	for name, change := range map[string]func(*versionedStore){
		"labelled": func(s *versionedStore) { s.touch() },
		"deleted":  func(s *versionedStore) { s.object = nil },
	} {
		store, l := &versionedStore{}, load(t, t.TempDir(), at(0))
		uploader := uploaderOf(l, store)
		must(t, uploader.Upload(t.Context()))
		change(store)
		live(l, cart, 0, flushed)
		if err := uploader.Upload(t.Context()); err != nil || store.object.Gaps != 1 {
			t.Errorf("%s: the upload gives %v, and the object is %+v", name, err, store.object)
		}
	}
}

// fillDisk makes each save fail for lack of room, until free is called.
func fillDisk(t *testing.T, l *Log) (free func()) {
	must(t, os.Symlink("/dev/full", l.path+".tmp"))
	return func() { must(t, os.Remove(l.path+".tmp")) }
}

func TestAGapOnAFullDiskOutlivesTheAgent(t *testing.T) {
	dir, store := t.TempDir(), &versionedStore{}
	first := load(t, dir, time.Now())
	uploader := uploaderOf(first, store)
	must(t, uploader.Upload(t.Context()))
	free := fillDisk(t, first)
	live(first, cart, 0, flushed)
	must(t, uploader.Upload(t.Context()))
	free()

	must(t, uploaderOf(load(t, dir, time.Now()), store).Upload(t.Context()))
	if store.object.Gaps != 1 {
		t.Errorf("the object has %d gaps, want the one from the time of the full disk", store.object.Gaps)
	}
}

// A refusingStore is the API server under Istio's chart.
type refusingStore struct{ versionedStore }

func (*refusingStore) SaveHistory(context.Context, *nodehistory.Object) (string, error) {
	return "", apierrors.NewForbidden(schema.GroupResource{}, "node", nil)
}

func TestAFullDiskKeepsTheFileOfAHistoryThatIsNotStored(t *testing.T) {
	dir := t.TempDir()
	first := load(t, dir, at(0))
	live(first, cart, 0, flushed)
	must(t, first.Beat(at(2)))
	fillDisk(t, first)
	live(first, Pod{UID: "other"}, 2, captured)
	err := uploaderOf(first, &refusingStore{}).Upload(t.Context())
	if h := load(t, dir, at(9)).Snapshot(at(9)); err == nil || !covers(h, cart.UID, at(0)) {
		t.Errorf("the upload gives %v, and the next agent has %+v", err, h)
	}
}
