package redirect

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect/hostprobe"
	"istio-cni/pkg/redirect/ipt"
	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
)

// Choose picks the back end for the node whose namespace is host, and says why.
func Choose(ctx context.Context, p rules.Preference, host *netns.NS) (b rules.Backend, why string) {
	var trial error
	if p.Native == nil {
		trial = TryAll(ctx, rules.Nftables)
	}
	b, why = choose(p, trial)
	if b != "" {
		return b, why
	}
	b, whyFlavour := flavourOf(ctx, host)
	return b, why + ", and " + whyFlavour
}

// choose goes by the preference, and without one by the result of a trial of nftables. It returns no back
// end where the node's own rules have to decide between the flavours of iptables.
func choose(p rules.Preference, trial error) (b rules.Backend, why string) {
	why = "NATIVE_NFTABLES is false"
	switch {
	case p.Native == nil && trial == nil:
		return rules.Nftables, "the kernel took a trial ruleset"
	case p.Native == nil:
		why = fmt.Sprintf("a trial of nftables failed (%v)", trial)
	case *p.Native:
		return rules.Nftables, "NATIVE_NFTABLES is true"
	}
	if p.Flavour != "" {
		return rules.Backend("iptables-" + p.Flavour), why + ", and FORCE_IPTABLES_BINARY is " + p.Flavour
	}
	return "", why
}

// inScratch calls use with a Pod in a new, empty namespace.
func inScratch(b rules.Backend, use func(*Pod) error) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	defer ns.Close()
	pod := Pod{NS: ns, Backend: b}
	defer pod.Close()
	return use(&pod)
}

// Try applies c in a scratch namespace, to learn whether the kernel has all that it needs.
func Try(ctx context.Context, b rules.Backend, c rules.Capture) error {
	return inScratch(b, func(pod *Pod) error {
		_, err := pod.Apply(ctx, c)
		return err
	})
}

// TryAll returns nil if the kernel takes every kind of rule that we write, in both families: a
// sidecar's, an ambient pod's and the node's. It writes them in scratch namespaces.
func TryAll(ctx context.Context, b rules.Backend) error {
	twoPorts := []rules.PortRange{{First: 1, Last: 2}, {First: 4, Last: 4}}
	oneRange := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32")}
	sidecar := &rules.Sidecar{
		TProxy: true, DNS: true, DualStack: true, DropInvalid: true, AllInbound: true,
		ExcludeOutboundPorts: twoPorts, OutboundRanges: oneRange,
	}
	if err := Try(ctx, b, rules.Capture{Sidecar: sidecar}); err != nil {
		return fmt.Errorf("a sidecar's rules: %w", err)
	}
	return inScratch(b, func(pod *Pod) error {
		ambient := &rules.Ambient{DNS: true, IPv6: true, Probe: rules.DefaultProbeSource()}
		if _, err := pod.Apply(ctx, rules.Capture{Ambient: ambient}); err != nil {
			return fmt.Errorf("an ambient pod's rules: %w", err)
		}
		host := hostprobe.Host{NS: pod.NS, Backend: b, Probe: ambient.Probe, IPv6: true}
		defer host.Close()
		_, err := host.Apply(ctx)
		return err
	})
}

func flavourOf(ctx context.Context, host *netns.NS) (rules.Backend, string) {
	var legacy ipt.Legacy
	err := host.Do(func() (err error) {
		legacy, err = ipt.ReadLegacy(rules.OnHost, ipt.Shape)
		return err
	})
	switch {
	case err == nil && legacy.Entries > 0:
		return rules.IptablesLegacy, "the node has legacy iptables rules"
	case ipt.NftWorks(ctx, host) != nil:
		return rules.IptablesLegacy, "iptables-nft is not available"
	}
	return rules.IptablesNft, "the node has no legacy iptables rules"
}

// IstioFlavours foresees where Istio's agent will look for its rules on the node whose namespace is host. Unlike us
// it takes the legacy flavour for any table at all, such as the empty one that its own start leaves, and it
// chooses for each family.
func IstioFlavours(ctx context.Context, p rules.Preference, host *netns.NS) rules.Flavours {
	if forced, _ := choose(rules.Preference{Native: new(false), Flavour: p.Flavour}, nil); forced != "" {
		return rules.Flavours{IPv4: forced, IPv6: forced}
	}
	nftWorks := ipt.NftWorks(ctx, host) == nil
	of := func(f rules.Family) rules.Backend {
		var hasLegacy bool
		_ = host.Do(func() error {
			hasLegacy = ipt.HasLegacyTable(f)
			return nil
		})
		if hasLegacy || !nftWorks {
			return rules.IptablesLegacy
		}
		return rules.IptablesNft
	}
	return rules.Flavours{IPv4: of(rules.IPv4), IPv6: of(rules.IPv6)}
}

// TryProtection returns nil if Pod.Protect works on this kernel and back end, and otherwise why not.
func TryProtection(ctx context.Context, b rules.Backend) error {
	if b != rules.Nftables {
		return netfilter.ErrNotNftables
	}
	return inScratch(b, func(pod *Pod) error {
		pod.Protect = true
		if _, err := pod.Apply(ctx, rules.Capture{Sidecar: &rules.Sidecar{}}); err != nil {
			return err
		}
		if state := pod.State(); !state.Protected {
			return errors.New(state.Unprotected)
		}
		return nil
	})
}
