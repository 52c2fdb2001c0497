package sandbox

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"istio-cni/pkg/netns"
)

func anyNamespace(netns.ID) bool { return true }

func TestTheOldestProcessWithThePodsCgroupAndAddressWins(t *testing.T) {
	r := newRig(t)
	host := r.plainNS(cartIPs)
	r.Finder.Forbidden = func(id netns.ID) bool { return id == host.id }
	r.spawn(10, host, cartUID, 1)
	r.spawn(11, r.plainNS(otherIPs), cartUID, 2) // It visits another pod.
	r.spawn(12, r.plainNS(cartIPs), otherUID, 3) // A neighbour has taken the address.
	r.spawn(13, r.plainNS(cartIPs), cartUID, 100)
	// The pids have wrapped round, so the oldest has the highest.
	r.spawn(900, r.plainNS(cartIPs), cartUID, 99)

	found, ok := r.Finder.byProcess(r.scan(), cartIPs, cart.CgroupNames(), anyNamespace)
	if !ok || found.pid != 900 {
		t.Errorf("got %+v, %t", found, ok)
	}
}

func TestAPidThatWasReusedSinceTheScanProvesNothing(t *testing.T) {
	r := newRig(t)
	r.spawn(7, r.plainNS(cartIPs), otherUID, 1)
	stale := r.scan()
	r.kill(7)
	r.spawn(7, r.plainNS(otherIPs), cartUID, 2)
	if found, ok := r.Finder.byProcess(stale, cartIPs, cart.CgroupNames(), anyNamespace); ok {
		t.Errorf("got %+v", found)
	}
}

func TestPodsThatAskTogetherShareAScan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		finder := newRig(t).Finder
		finder.Scan()
		time.Sleep(time.Millisecond)
		doubted := time.Now()
		for _, uid := range []string{cartUID, otherUID, cartUID} {
			if finder.scanSince(doubted, uid) != nil {
				t.Fatal("a scan that is older than the doubt was used")
			}
		}

		time.Sleep(time.Millisecond)
		for waiting := range finder.Scans(t.Context()) {
			if !slices.Equal(waiting, []string{cartUID, otherUID}) {
				t.Fatalf("the scan was for %q", waiting)
			}
			break
		}
		if first := finder.lastScan(); finder.scanSince(doubted, cartUID) != first || !first.began.After(doubted) {
			t.Error("there was more than one scan")
		}

		time.Sleep(scanLife)
		if finder.scanSince(doubted, cartUID) != nil {
			t.Error("a search that is repeated never gets a new scan")
		}
	})
}
