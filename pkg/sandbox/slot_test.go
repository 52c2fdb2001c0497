package sandbox

import (
	"slices"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/sandbox/record"
)

func TestTheNewestAddGivesANamespaceItsOwner(t *testing.T) {
	r := newRig(t)
	ns, loser, winner := r.plainNS(cartIPs), r.slot(cartUID), r.slot(otherUID)
	r.admit(loser, ns, "a", time.Now())
	r.admit(winner, ns, "b", time.Now())
	if r.last.TakenFrom != cartUID {
		t.Error("the pod that lost the namespace is not named")
	}
	if !winner.current.HasRules {
		t.Error("the winner does not expect the loser's rules")
	}

	loser.Locate(t.Context(), cart, RecordOnly)
	if loser.current != nil || r.cartsRecord() != nil {
		t.Error("the loser keeps its sandbox or its record")
	}
	if owner := r.OwnerOf(ns.id); owner.UID != otherUID || owner.ContainerID != "b" {
		t.Errorf("once the loser has let go, the owner is %+v", owner)
	}
}

func TestOvertaken(t *testing.T) {
	r := newRig(t)
	slot, now := r.slot(cartUID), time.Now()
	at := func(second time.Duration) time.Time { return now.Add(second * time.Second) }
	r.admit(slot, r.plainNS(cartIPs), "current", at(2))
	r.NoteDel("deleted", at(4))
	r.NoteDel("a later DEL", at(5))
	for name, c := range map[string]struct {
		containerID string
		asked       time.Time
		want        bool
	}{
		"older than the current sandbox": {"old", at(1), true},
		"newer than the current sandbox": {"new", at(3), false},
		"before its own DEL":             {"deleted", at(3), true},
		"repeated after its DEL":         {"deleted", at(5), false},
	} {
		if got := slot.Overtaken(c.containerID, c.asked); got != c.want {
			t.Errorf("an ADD that is %s: overtaken is %t", name, got)
		}
	}

	r.NoteDel("much later", at(6).Add(deletedFor))
	if len(r.deleted) != 1 {
		t.Errorf("old DELs are still remembered: %v", r.deleted)
	}
}

func TestANewSandboxEndsTheOldOneAndLeavesItsRules(t *testing.T) {
	r := newRig(t)
	old, next, slot := r.plainNS(cartIPs), r.plainNS(otherIPs), r.slot(cartUID)
	r.admit(slot, old, "a", time.Now())
	old.hasRules = true
	oldHandle := slot.current.Handle

	r.admit(slot, next, "b", time.Now())
	if !r.last.Ended || isOpen(oldHandle) {
		t.Error("the old namespace must be closed, and the caller told")
	}
	if owner := r.OwnerOf(old.id); owner.UID != "" || !old.hasRules {
		t.Errorf("the old namespace has the owner %q, and rules: %t", owner.UID, old.hasRules)
	}
	if recorded := r.cartsRecord(); recorded == nil || recorded.NS != next.id {
		t.Errorf("the record is %+v", recorded)
	}
}

func TestARepeatedAddKeepsTheDescriptorThatZtunnelHas(t *testing.T) {
	r := newRig(t)
	ns, slot := r.plainNS(cartIPs), r.slot(cartUID)
	r.admit(slot, ns, "a", time.Now())
	slot.current.HasRules = true
	first, second := slot.current.Handle, r.handle(ns)

	r.admitAs(slot, agentapi.Sandbox{}, second, time.Now())
	if slot.current.Handle != first || !isOpen(first) || isOpen(second) {
		t.Error("the first descriptor must stay, and the second be closed")
	}
	if !slot.current.HasRules || r.last != (Change{}) {
		t.Errorf("it has rules: %t, and the change is %+v", slot.current.HasRules, r.last)
	}
}

func TestAnAddressThatAPodGaveItselfIsNotTrusted(t *testing.T) {
	r := newRig(t)
	ns, slot := r.plainNS(slices.Concat(otherIPs, cartIPs)), r.slot(cartUID)
	announced := agentapi.Sandbox{IPs: cartIPs}
	r.admitAs(slot, announced, r.handle(ns), time.Now())
	if got := slot.current.AssignedAddrs(nil); !slices.Equal(got, cartIPs) {
		t.Errorf("by the runtime it has %v", got)
	}
	if got := slot.current.AssignedAddrs(cartIPs); !slices.Equal(got, cartIPs) {
		t.Errorf("by the kubelet it has %v", got)
	}
}

func TestEndSparesTheRecordOfTheNextSandbox(t *testing.T) {
	r := newRig(t)
	slot := r.slot(cartUID)
	r.admit(slot, r.plainNS(cartIPs), "a", time.Now())
	must(t, r.Records.Save(cartUID, record.Record{NS: r.plainNS(otherIPs).id}))
	slot.End(t.Context())
	if r.cartsRecord() == nil {
		t.Error("the record that the plugin wrote has gone")
	}
}

func TestASandboxIsAdriftOnceItsMountLeadsElsewhere(t *testing.T) {
	r := newRig(t)
	slot := r.slot(cartUID)
	r.admit(slot, r.plainNS(cartIPs), "a", time.Now())
	expect := func(when string, adrift bool) {
		t.Helper()
		if slot.current.anchorGone() != adrift || slot.Doubtful() != adrift || slot.Settled() == adrift {
			t.Errorf("%s: adrift %t, doubtful %t, settled %t",
				when, slot.current.anchorGone(), slot.Doubtful(), slot.Settled())
		}
	}
	expect("mounted", false)
	r.unmount("a")
	expect("unmounted", true)
	r.mount(r.plainNS(cartIPs), "a")
	expect("with another namespace under its name", true)
}

func TestASandboxWhoseMountWasNeverSeenIsNeitherAdriftNorSettled(t *testing.T) {
	r := newRig(t)
	slot := r.slot(cartUID)
	unseen := agentapi.Sandbox{Path: "/elsewhere/a"}
	r.admitAs(slot, unseen, r.handle(r.plainNS(cartIPs)), time.Now())
	if slot.current.anchorGone() || slot.Settled() {
		t.Errorf("adrift %t, settled %t", slot.current.anchorGone(), slot.Settled())
	}
}
