package redirect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// HasAmbientRouting reports whether we or Istio have set the pod up for ambient mode. The routing
// is the same in every back end, goes in before the rules and comes out after them.
func (p *Pod) HasAmbientRouting() (found bool, err error) {
	err = p.NS.Do(func() (err error) {
		var router routing.Router
		defer router.Close()
		found, err = router.HasRuleFor(rules.ReplyMark)
		return err
	})
	return found, err
}

// HasUplink reports whether the namespace still has an interface such as a network plugin gives it.
func (p *Pod) HasUplink() (found bool, err error) {
	err = p.NS.Do(func() (err error) {
		var router routing.Router
		defer router.Close()
		found, err = router.HasUplink()
		return err
	})
	return found, err
}

// ForNewSandbox returns c with what the sandbox's addresses decide, as rules.Capture.ForSandbox says.
// In a cluster whose primary family is IPv6 nothing is reset, in whatever order a CNI lists a pod's addresses.
func ForNewSandbox(ns *netns.NS, c rules.Capture, assigned []netip.Addr, ipv6Primary bool) rules.Capture {
	if c.Sidecar == nil || c.Sidecar.DualStack {
		return c
	}
	var byInterface map[string][]netip.Addr
	// If the namespace cannot be read, the assigned addresses decide, and Apply reports the cause.
	_ = ns.Do(func() error {
		network, err := routing.ReadNetwork()
		if err == nil && slices.ContainsFunc(network.Addrs, netip.Addr.Is6) {
			byInterface, err = network.ByInterface()
		}
		return err
	})
	fixed := c.ForSandbox(assigned, byInterface)
	if fixed.ResetsIPv6() && ipv6Primary {
		return c
	}
	return fixed
}

// reader returns a Syncer for reading only, so that the Pod's own keeps its state. It reads every back end,
// whichever it is configured with.
func (p *Pod) reader() *netfilter.Syncer {
	var reader netfilter.Syncer
	reader.Configure(netfilter.Config{NS: p.NS, Scope: rules.InPod, Backend: cmp.Or(p.Backend, rules.IptablesLegacy)})
	return &reader
}

// Captures reports whether the pod's traffic is captured: by our rules in any back end or release, or
// by Istio's. It writes nothing. For an ambient pod, c need not have the node's settings for DNS, IPv6 and
// probes, which only the agent knows.
func (p *Pod) Captures(ctx context.Context, c rules.Capture) (captures bool, err error) {
	if c == (rules.Capture{}) {
		return false, nil
	}
	alike := func(h rules.Holding) bool {
		return c.Ambient != nil && h.Outbound && (h.Inbound || c.Ambient.BypassInbound)
	}
	err = p.NS.Do(func() error {
		network, err := routing.ReadNetwork()
		if err != nil {
			return err
		}
		t := targetOf(c, network)
		captures, err = p.reader().Captures(ctx, t, alike)
		policy := rules.PolicyOf(c)
		if !captures || policy == (rules.Policy{}) {
			return err
		}
		families := slices.DeleteFunc(proxiedStack(t).Families(), func(f rules.Family) bool {
			return !slices.ContainsFunc(network.Addrs, func(a netip.Addr) bool { return rules.FamilyOf(a) == f })
		})
		var router routing.Router
		defer router.Close()
		captures, err = router.Delivers(policy.Mark, families)
		return err
	})
	return captures, err
}

// maxDumpSection limits each part of a dump, in bytes.
const maxDumpSection = 16 << 10

var errSectionFull = errors.New("cut short")

// A section takes a limited amount of text, and then fails.
type section struct {
	text strings.Builder
	full bool
}

func (s *section) Write(data []byte) (int, error) {
	room := maxDumpSection - s.text.Len()
	s.text.Write(data[:min(room, len(data))])
	if len(data) > room {
		s.full = true
		return room, errSectionFull
	}
	return len(data), nil
}

// Dump describes what the kernel holds, the pod's own rules too, as bounded text for a bug report. A
// part that cannot be read says why.
func (p *Pod) Dump(ctx context.Context) (string, error) {
	var text strings.Builder
	add := func(title string, fill func(io.Writer) error) {
		var s section
		err := fill(&s)
		if s.full {
			err = errSectionFull
		}
		if s.text.Len() > 0 || err != nil {
			fmt.Fprintf(&text, "# %s\n%s", title, s.text.String())
		}
		if err != nil {
			fmt.Fprintf(&text, "\n# %v\n", err)
		}
	}
	err := p.NS.Do(func() error {
		var router routing.Router
		defer router.Close()
		add("routing", router.Dump)
		return p.reader().Dump(ctx, add)
	})
	return text.String(), err
}
