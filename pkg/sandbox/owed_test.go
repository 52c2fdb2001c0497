package sandbox

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"istio-cni/pkg/rules"
	"istio-cni/pkg/sandbox/record"
)

func TestAFailedWriteOfARecordIsRepeated(t *testing.T) {
	r, dir := newRig(t), t.TempDir()
	r.Records = record.In(dir)
	slot := r.slot(cartUID)
	r.admit(slot, r.openableNS(cartIPs), "a", time.Now())
	// A file in the directory's place fails every write, also for root.
	records := filepath.Join(dir, "sandboxes")
	duringFault := func(change func()) {
		must(t, os.Rename(records, records+".away"))
		must(t, os.WriteFile(records, nil, 0o600))
		change()
		if !slot.OwesRecord() {
			t.Fatal("the failure is forgotten")
		}
		must(t, os.Remove(records))
		must(t, os.Rename(records+".away", records))
		slot.Locate(t.Context(), cart, RecordOnly)
	}
	duringFault(func() { slot.Enroll(rules.Capture{Ambient: &rules.Ambient{}}) })
	if slot.OwesRecord() || !r.cartsRecord().Ambient {
		t.Fatalf("after joining, the record is %+v", r.cartsRecord())
	}
	duringFault(func() { slot.End(t.Context()) })
	if slot.OwesRecord() || r.cartsRecord() != nil || slot.current != nil {
		t.Fatalf("after the end, the record is %+v and the sandbox %+v", r.cartsRecord(), slot.current)
	}
}

// An agent that restarted during the fault would go by the old record, and never search for the sandbox.
func TestAFailedWriteLeavesNoRecordThatSaysTheOpposite(t *testing.T) {
	join := func(s *Slot) { s.Enroll(rules.Capture{Ambient: &rules.Ambient{}}) }
	edit := func(s *Slot) { s.Enroll(rules.Capture{Ambient: &rules.Ambient{DNS: true}}) }
	for name, c := range map[string]struct {
		before, change func(*Slot)
		keepsRecord    bool
	}{
		"joining": {(*Slot).Unenroll, join, false},
		"leaving": {join, (*Slot).Unenroll, false},
		"staying": {join, edit, true},
	} {
		t.Run(name, func(t *testing.T) {
			r, dir := newRig(t), t.TempDir()
			r.Records = record.In(dir)
			slot := r.slot(cartUID)
			r.admit(slot, r.openableNS(cartIPs), "a", time.Now())
			c.before(slot)
			// As on a full disk, no record can be written, and one can still be removed.
			must(t, os.MkdirAll(filepath.Join(dir, "sandboxes", cartUID+".json.tmp", "taken"), 0o700))
			c.change(slot)
			if got := r.cartsRecord(); !slot.OwesRecord() || (got != nil) != c.keepsRecord {
				t.Errorf("the record is %+v, and one is owed: %t", got, slot.OwesRecord())
			}
		})
	}
}
