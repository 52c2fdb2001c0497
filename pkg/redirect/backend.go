package redirect

import (
	"context"
	"fmt"
	"net/netip"

	"istio-cni/internal/kernel/netns"
)

// Backend is a way to put rules into the kernel.
type Backend string

// The back ends.
const (
	Nftables       Backend = "nftables"
	IptablesNft    Backend = "iptables-nft"
	IptablesLegacy Backend = "iptables-legacy"
)

// Preference is what the operator asked for. The zero value leaves the choice to Choose.
type Preference struct {
	Native *bool `json:"native_nftables,omitempty"`
	// Flavour is "legacy" or "nft", and counts only if iptables is used.
	Flavour string `json:"force_iptables_binary,omitempty"`
}

// Validate rejects an unknown flavour.
func (p Preference) Validate() error {
	if p.Flavour != "" && p.Flavour != "legacy" && p.Flavour != "nft" {
		return fmt.Errorf("the iptables flavour %q is neither legacy nor nft", p.Flavour)
	}
	return nil
}

// Preference returns the preference that always chooses b.
func (b Backend) Preference() Preference {
	return Preference{new(b == Nftables), map[Backend]string{IptablesNft: "nft", IptablesLegacy: "legacy"}[b]}
}

// Choose picks the back end for the node whose namespace is host, and says why.
func (p Preference) Choose(ctx context.Context, host *netns.NS) (b Backend, why string) {
	why = "NATIVE_NFTABLES is false"
	switch {
	case p.Native == nil:
		err := Nftables.Try(ctx, Capture{Sidecar: &Sidecar{AllInbound: true, DNS: true}})
		if err == nil {
			return Nftables, "the kernel took a trial ruleset"
		}
		why = fmt.Sprintf("a trial of nftables failed (%v)", err)
	case *p.Native:
		return Nftables, "NATIVE_NFTABLES is true"
	}
	if p.Flavour != "" {
		return Backend("iptables-" + p.Flavour), why + ", and FORCE_IPTABLES_BINARY is " + p.Flavour
	}
	var legacyInUse bool
	nftErr := inside(host, func(k *kernel) (err error) {
		_, err = k.readStamp(IptablesNft)
		legacyInUse = k.legacyInUse
		return err
	})
	_, noProgram := xtables{IptablesNft, ipv4}.program("-restore")
	switch {
	case legacyInUse:
		return IptablesLegacy, why + ", and the node has legacy iptables rules"
	case nftErr != nil || noProgram != nil:
		return IptablesLegacy, why + ", and iptables-nft is not available"
	}
	return IptablesNft, why + ", and the node has no legacy iptables rules"
}

// Try applies c in a scratch namespace, to learn whether the kernel has all that it needs.
func (b Backend) Try(ctx context.Context, c Capture) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	defer ns.Close()
	pod := Pod{NS: ns, Backend: b}
	defer pod.Close()
	_, err = pod.Apply(ctx, c)
	return err
}

// DefaultProbeSource returns the addresses that Istio uses, which running pods have in their rules.
func DefaultProbeSource() ProbeSource {
	return ProbeSource{netip.MustParseAddr("169.254.7.127"), netip.MustParseAddr("fd16:9254:7127:1337:ffff:ffff:ffff:ffff")}
}
