package redirect

import (
	"errors"
	"strings"
	"testing"

	"istio-cni/pkg/rules"
)

func TestChoosingABackend(t *testing.T) {
	failed := errors.New("no tproxy")
	for _, c := range []struct {
		preference rules.Preference
		trial      error
		want       rules.Backend
		why        string
	}{
		{rules.Preference{}, nil, rules.Nftables, "trial"},
		{rules.Preference{Flavour: "legacy"}, nil, rules.Nftables, "trial"},
		{rules.Preference{}, failed, "", "(no tproxy)"},
		{rules.Preference{Flavour: "nft"}, failed, rules.IptablesNft, "FORCE_IPTABLES_BINARY"},
		{rules.Nftables.Preference(), failed, rules.Nftables, "NATIVE_NFTABLES is true"},
		{rules.IptablesNft.Preference(), nil, rules.IptablesNft, "NATIVE_NFTABLES is false"},
	} {
		if got, why := choose(c.preference, c.trial); got != c.want || !strings.Contains(why, c.why) {
			t.Errorf("%+v: got %s because %s, want %s because of %q", c.preference, got, why, c.want, c.why)
		}
	}
}
