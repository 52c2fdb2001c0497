package rules

import (
	"fmt"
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
	p := Preference{Native: new(b == Nftables)}
	switch b {
	case IptablesNft:
		p.Flavour = "nft"
	case IptablesLegacy:
		p.Flavour = "legacy"
	}
	return p
}
