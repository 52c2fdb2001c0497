package integration

import (
	"errors"
	"testing"
	"time"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// A runtime takes lo down just before DEL, and the kernel then drops our IPv6 route and Envoy's alias.
func TestWhatTheKernelDropsWithLoIsRestoredAndIsNoFault(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		s.apply(rules.Missing)
		for _, commands := range [][]string{{"link set lo down"}, {"link set lo down", "link set lo up"}} {
			// The kernel dates an address in hundredths of a second.
			time.Sleep(20 * time.Millisecond)
			ip(t, s.NS, commands...)
			drift, err := s.kernel.Apply(t.Context(), s.capture)
			Must(t, errors.Join(err, Expect(drift == rules.Outdated, "after %q the drift is %q", commands, drift)))
			s.expectCaptured()
		}
		if s.mode == "sidecar" {
			return
		}
		Run(t, s.NS, "", "ip", "-6", "route", "flush", "table", "1337")
		s.apply(rules.Routes)

		Run(t, s.NS, "", "ip", "-6", "rule", "del", "priority", "90")
		ip(t, s.NS, "link set lo down", "link set lo up")
		s.apply(rules.Routes)
	})
}
