package redirect

import (
	"context"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/pure/rules"
)

func init() { rules.Register(linux{}) }

type linux struct{}

func named(name string) Interface {
	i, _ := rules.ParseInterface(name)
	return i
}

func (linux) Flavour(_ context.Context, host rules.Namespace) (Backend, string) {
	var k kernel
	defer k.close()
	nftErr := host.Do(func() error {
		_, err := k.readStamp(IptablesNft)
		return err
	})
	_, noProgram := xtables{IptablesNft, ipv4}.program("-restore")
	switch {
	case k.legacyInUse:
		return IptablesLegacy, "the node has legacy iptables rules"
	case nftErr != nil || noProgram != nil:
		return IptablesLegacy, "iptables-nft is not available"
	}
	return IptablesNft, "the node has no legacy iptables rules"
}

func (l linux) TryAll(ctx context.Context, b Backend) error {
	return l.Try(ctx, b, Capture{Sidecar: &Sidecar{AllInbound: true, DNS: true}})
}

func (linux) Try(ctx context.Context, b Backend, c Capture) error {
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
