package rules

import "fmt"

// Backend is a way to put rules into the kernel.
type Backend string

// The back ends.
const (
	Nftables       Backend = "nftables"
	IptablesNft    Backend = "iptables-nft"
	IptablesLegacy Backend = "iptables-legacy"
)

// Flavours names the back end, IptablesNft or IptablesLegacy, of each address family.
type Flavours struct{ IPv4, IPv6 Backend }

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

// A Holding is what one back end holds in a network namespace.
type Holding struct {
	// Present says that there are tables or chains with our names or Istio's, even if they are empty.
	Present bool
	// Ours says that some of them are not Istio's.
	Ours bool
	// Istio says that Istio's rules are there, and capture.
	Istio bool
	// Outbound and Inbound say that our chains send such connections to the proxy, and hold only our rules.
	Outbound, Inbound bool
	// OwnNAT says that the pod has NAT rules of its own.
	OwnNAT bool
	// OwnFirst says that a rule of the pod's stands ahead of the jump to our rules or Istio's.
	OwnFirst bool
	// Outranked says that a NAT chain of the pod's has our priority, and may run before ours.
	Outranked bool
	// Untidy says that even matching rules need a write, though no packet's fate depends on it.
	Untidy bool
}

// A WriteCount says how far a write advances the kernel's counters. If they have moved further, somebody
// else has written too.
type WriteCount struct {
	// Commits counts nf_tables transactions.
	Commits uint32
	// LegacyEntries counts the entries that were added to legacy iptables.
	LegacyEntries int
}

// Plus returns the count of both writes.
func (r WriteCount) Plus(other WriteCount) WriteCount {
	return WriteCount{r.Commits + other.Commits, r.LegacyEntries + other.LegacyEntries}
}
