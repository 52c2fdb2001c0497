package sandbox

import (
	"net/netip"
	"testing"
	"time"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/sandbox/record"
)

func TestARecordIsReopenedOnlyIfItStillLeadsToThePodsSandbox(t *testing.T) {
	const mount, process = hostMounts + "/a", "/proc/7/ns/net"
	anotherNamespace := func(r *rig, recorded *record.Record) { recorded.NS = r.plainNS(cartIPs).id }
	anotherOwner := func(r *rig, recorded *record.Record) { r.take(Owner{UID: otherUID, NS: recorded.NS}) }
	forbidden := func(r *rig, _ *record.Record) { r.Finder.Forbidden = func(netns.ID) bool { return true } }
	for name, c := range map[string]struct {
		path   string
		addrs  []netip.Addr
		change func(*rig, *record.Record)
		want   bool
	}{
		"by its mount":                   {mount, cartIPs, nil, true},
		"by its process":                 {process, cartIPs, nil, true},
		"by its mount, with no address":  {mount, nil, nil, true},
		"by a process, with no address":  {process, nil, nil, false},
		"its number was reused":          {mount, otherIPs, nil, false},
		"its mount has gone":             {hostMounts + "/gone", cartIPs, nil, false},
		"its mount is another namespace": {mount, cartIPs, anotherNamespace, false},
		"another pod has it":             {mount, cartIPs, anotherOwner, false},
		"it is the host's":               {mount, cartIPs, forbidden, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			ns, slot := r.openableNS(c.addrs), r.slot(cartUID)
			r.mount(ns, "a")
			r.spawn(7, ns, cartUID, 1)
			named := agentapi.Sandbox{ContainerID: "a", Path: c.path, IPs: cartIPs}
			recorded := record.Record{Sandbox: named, NS: ns.id, Ambient: true}
			if c.change != nil {
				c.change(r, &recorded)
			}
			must(t, r.Records.Save(cartUID, recorded))

			slot.Locate(t.Context(), cart, RecordOnly)
			box := slot.current
			if (box != nil) != c.want {
				t.Fatalf("the sandbox is %+v", box)
			}
			if c.want && (!box.HasRules || !box.FromRuntime() || r.OwnerOf(ns.id).UID != cartUID) {
				t.Errorf("part of the record was lost: %+v", box)
			}
		})
	}
}

func TestASearchOverrulesTheRuntimeOnlyAboutADeletedPod(t *testing.T) {
	r := newRig(t)
	ns, slot := r.openableNS(cartIPs), r.slot(cartUID)
	r.admit(r.slot(otherUID), ns, "a", time.Now())
	r.spawn(7, ns, cartUID, 1)
	r.search(slot, cart)
	if slot.current != nil {
		t.Fatal("it took the sandbox of a pod that exists")
	}
	r.gone[otherUID] = true
	r.search(slot, cart)
	if slot.current == nil || slot.current.FromRuntime() {
		t.Errorf("the sandbox is %+v, want one that counts as found", slot.current)
	}
}

func TestAFoundSandboxLastsAsLongAsItsMount(t *testing.T) {
	r := newRig(t)
	ns, slot := r.openableNS(cartIPs), r.slot(cartUID)
	ns.hasRules = true
	r.mount(ns, "a")
	r.spawn(7, ns, cartUID, 1)
	r.search(slot, cart)
	r.kill(7)
	r.search(slot, cart)
	if !slot.Settled() || !slot.current.HasRules {
		t.Fatalf("with no process, the sandbox is %+v", slot.current)
	}
	r.unmount("a")
	r.search(slot, cart)
	if slot.current != nil || slot.endedAt.IsZero() {
		t.Errorf("with no mount either, the sandbox is %+v", slot.current)
	}
}

func TestASandboxWithNoMountMovesToAnotherProcess(t *testing.T) {
	r := newRig(t)
	ns, slot := r.openableNS(cartIPs), r.slot(cartUID)
	r.spawn(7, ns, cartUID, 1)
	r.spawn(8, ns, cartUID, 2)
	r.search(slot, cart)
	r.kill(7)
	r.search(slot, cart)
	recorded := r.cartsRecord()
	if !slot.Settled() || recorded == nil || recorded.Path != "/proc/8/ns/net" {
		t.Errorf("the sandbox is %+v, and its record %+v", slot.current, recorded)
	}
}

func TestASearchDoesNotGoStraightBackToADeletedSandbox(t *testing.T) {
	r := newRig(t)
	ns, slot := r.openableNS(cartIPs), r.slot(cartUID)
	r.admit(slot, ns, "a", time.Now())
	r.spawn(7, ns, cartUID, 1)
	slot.End(t.Context())

	slot.left = time.Now().Add(time.Hour) // However slowly the test runs, it has only just left.
	r.search(slot, cart)
	if slot.current != nil || r.last.RetryIn == 0 {
		t.Fatalf("the sandbox is %+v, and the next search comes in %v", slot.current, r.last.RetryIn)
	}
	slot.left = time.Now().Add(-afterEnd)
	r.search(slot, cart)
	if slot.current == nil {
		t.Error("a sandbox that outlived its DEL is never found again")
	}
}

func TestAGuessSparesWhatMayBeAnotherPods(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*rig, fakeNS)
		want   bool
	}{
		"nobody's":        {func(*rig, fakeNS) {}, true},
		"another address": {func(_ *rig, ns fakeNS) { ns.addrs = otherIPs }, false},
		"has rules":       {func(_ *rig, ns fakeNS) { ns.hasRules = true }, false},
		"has a process":   {func(r *rig, ns fakeNS) { r.spawn(7, ns, otherUID, 1) }, false},
		"has an owner":    {func(r *rig, ns fakeNS) { r.take(Owner{UID: otherUID, NS: ns.id}) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			ns, slot, pod := r.openableNS(cartIPs), r.slot(cartUID), cart
			pod.GuessIPs = cartIPs
			r.mount(ns, "a")
			c.change(r, ns)
			r.search(slot, pod)
			if (slot.current != nil) != c.want {
				t.Fatalf("the sandbox is %+v", slot.current)
			}
			if !c.want {
				return
			}
			ns.hasRules = true
			r.admit(slot, r.plainNS(otherIPs), "b", time.Now())
			if ns.hasRules {
				t.Error("a wrong guess keeps our rules")
			}
		})
	}
}
