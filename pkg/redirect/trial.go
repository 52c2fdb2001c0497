package redirect

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/ipt"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
)

func init() { rules.Register(linux{}) }

// linux answers for Backend.Try and Preference.Choose.
type linux struct{}

// inScratch calls use with a Pod in a new, empty namespace.
func inScratch(b Backend, use func(*Pod) error) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	defer ns.Close()
	pod := Pod{NS: ns, Backend: b}
	defer pod.Close()
	return use(&pod)
}

func (linux) Try(ctx context.Context, b Backend, c Capture) error {
	return inScratch(b, func(pod *Pod) error {
		_, err := pod.Apply(ctx, c)
		return err
	})
}

func (linux) TryAll(ctx context.Context, b Backend) error { return TryAll(ctx, b) }

// TryAll returns nil if the kernel takes every kind of rule that we write, in both families: a
// sidecar's, an ambient pod's and the node's. It writes them in scratch namespaces.
func TryAll(ctx context.Context, b Backend) error {
	twoPorts := []PortRange{{First: 1, Last: 2}, {First: 4, Last: 4}}
	oneRange := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32")}
	sidecar := &Sidecar{
		TProxy: true, DNS: true, DualStack: true, DropInvalid: true, AllInbound: true,
		ExcludeOutboundPorts: twoPorts, OutboundRanges: oneRange,
	}
	if err := b.Try(ctx, Capture{Sidecar: sidecar}); err != nil {
		return fmt.Errorf("a sidecar's rules: %w", err)
	}
	return inScratch(b, func(pod *Pod) error {
		ambient := &Ambient{DNS: true, IPv6: true, Probe: DefaultProbeSource()}
		if _, err := pod.Apply(ctx, Capture{Ambient: ambient}); err != nil {
			return fmt.Errorf("an ambient pod's rules: %w", err)
		}
		host := Host{NS: pod.NS, Backend: b, Probe: ambient.Probe, IPv6: true}
		defer host.Close()
		_, err := host.Apply(ctx)
		return err
	})
}

func (linux) Flavour(ctx context.Context, host rules.Namespace) (Backend, string) {
	var legacy ipt.Legacy
	err := host.Do(func() (err error) {
		legacy, err = ipt.ReadLegacy(rules.OnHost, ipt.Shape)
		return err
	})
	switch {
	case err == nil && legacy.Entries > 0:
		return IptablesLegacy, "the node has legacy iptables rules"
	case ipt.NftWorks(ctx, host) != nil:
		return IptablesLegacy, "iptables-nft is not available"
	}
	return IptablesNft, "the node has no legacy iptables rules"
}

// TryProtection returns nil if Pod.Protect works on this kernel and back end, and otherwise why not.
func TryProtection(ctx context.Context, b Backend) error {
	if b != Nftables {
		return netfilter.ErrNotNftables
	}
	return inScratch(b, func(pod *Pod) error {
		pod.Protect = true
		if _, err := pod.Apply(ctx, Capture{Sidecar: &Sidecar{}}); err != nil {
			return err
		}
		if facts := pod.Facts(); !facts.Protected {
			return errors.New(facts.Unprotected)
		}
		return nil
	})
}
