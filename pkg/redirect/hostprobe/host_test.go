package hostprobe

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestAnAddressStaysWhileAnyPodHasIt(t *testing.T) {
	a, b := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	var h Host
	for i, step := range []struct {
		pod   string
		addrs []netip.Addr
		want  string
	}{
		{"old", []netip.Addr{a}, "[10.0.0.1] []"},
		{"old", []netip.Addr{a}, "[] []"},
		{"new", []netip.Addr{a}, "[] []"},
		{"old", nil, "[] []"},
		{"new", []netip.Addr{b}, "[10.0.0.2] [10.0.0.1]"},
		{"unknown", nil, "[] []"},
		{"new", nil, "[] [10.0.0.2]"},
	} {
		if got := fmt.Sprint(h.claim(step.pod, step.addrs)); got != step.want {
			t.Errorf("step %d adds and removes %s, want %s", i, got, step.want)
		}
	}
	if !h.Empty() || len(h.byPod) > 0 {
		t.Errorf("left over: %v, %v", h.claims, h.byPod)
	}
}
