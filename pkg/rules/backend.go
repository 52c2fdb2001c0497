package rules

import (
	"context"
	"errors"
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

// A Namespace is a network namespace, in which Do runs a function.
type Namespace interface{ Do(func() error) error }

// A Kernel answers what Try and Choose have to ask. They are public methods of types that must also
// build where there is no Linux, so pkg/redirect registers the real Kernel, as a database driver would.
type Kernel interface {
	// Try applies a capture in a scratch namespace.
	Try(ctx context.Context, b Backend, c Capture) error
	// TryAll does so for every kind of rule that we write.
	TryAll(ctx context.Context, b Backend) error
	// Flavour returns the flavour of iptables that suits the node, and why.
	Flavour(ctx context.Context, host Namespace) (b Backend, why string)
}

var kernel Kernel = noKernel{}

// Register sets the Kernel. Only an init function may call it.
func Register(k Kernel) { kernel = k }

// Try applies c in a scratch namespace, to learn whether the kernel has all that it needs.
func (b Backend) Try(ctx context.Context, c Capture) error { return kernel.Try(ctx, b, c) }

// Choose picks the back end for the node whose namespace is host, and says why.
func (p Preference) Choose(ctx context.Context, host Namespace) (b Backend, why string) {
	return p.chooseWith(ctx, kernel, host)
}

func (p Preference) chooseWith(ctx context.Context, k Kernel, host Namespace) (Backend, string) {
	why := "NATIVE_NFTABLES is false"
	switch {
	case p.Native == nil:
		err := k.TryAll(ctx, Nftables)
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
	flavour, whyFlavour := k.Flavour(ctx, host)
	return flavour, why + ", and " + whyFlavour
}

type noKernel struct{}

var errNoKernel = errors.New("this program does not import pkg/redirect, so it cannot ask the kernel")

func (noKernel) Try(context.Context, Backend, Capture) error { return errNoKernel }
func (noKernel) TryAll(context.Context, Backend) error       { return errNoKernel }

func (noKernel) Flavour(context.Context, Namespace) (Backend, string) {
	return IptablesNft, errNoKernel.Error()
}
