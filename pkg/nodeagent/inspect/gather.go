package inspect

import (
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/settings"
)

// probesAtOnce bounds the test connections, each of which can take two seconds to fail.
const probesAtOnce = 32

// findings gathers the evidence for doctor's checks, and runs them.
func (in *Inspector) findings(ctx context.Context, pods []Pod) []agentapi.Finding {
	found := evidence{
		settings:      in.Settings,
		backend:       in.Machine.Backend,
		installer:     in.Installer.Inspect(),
		apiConnected:  in.Cache.Connected(),
		ztunnelReady:  in.Ztunnel.Ready(),
		gateConnected: in.Gate.Connected(),
		gateExpected:  in.Gate.Expected(),
		dropIn:        in.Installer.DropIn().On,
		uncalledPods:  in.Health.UncalledPods(),
		pods:          pods,
	}
	if in.Settings.ProtectRules == settings.On {
		found.unprotectable = in.Machine.Unprotectable
	}
	if in.Machine.CanEnter {
		found.failedTrials = tryKernel(ctx, in.Machine.Backend, in.Settings.Mesh)
	}
	if found.apiConnected {
		found.cilium = in.ciliumConfig(ctx)
		// Most clusters have no such kind, and Istio's chart does not allow the read.
		found.calico, _ = in.API.FelixConfiguration(ctx)
	}
	if in.ProbeRule != nil {
		found.probeRule = in.ProbeRule.Problem()
		found.probes = in.probe(ctx, pods)
	}
	return runChecks(found)
}

// ciliumConfig is empty if Cilium's settings may not be read, as under Istio's chart.
func (in *Inspector) ciliumConfig(ctx context.Context) ciliumConfig {
	for _, namespace := range []string{"kube-system", "cilium"} {
		if config, _ := in.API.ConfigMap(ctx, namespace, "cilium-config"); len(config) > 0 {
			return config
		}
	}
	return nil
}

// probe tries a health probe to each address of each enrolled pod.
func (in *Inspector) probe(ctx context.Context, pods []Pod) (probes []*probe) {
	var addrs []netip.Addr
	for _, pod := range pods {
		if pod.Mode != mesh.Ambient || pod.State == agentapi.Uncaptured {
			continue
		}
		for _, addr := range pod.ProbeAddrs {
			if addr.Is4() || in.Settings.Mesh.IPv6 {
				addrs = append(addrs, addr)
				probes = append(probes, &probe{pod: pod.Object.Ref().String(), ns: pod.NS, addr: addr})
			}
		}
	}
	if len(probes) == 0 {
		return nil
	}
	strict, _ := in.ProbeRule.BehindBranchENI(addrs)
	var trying errgroup.Group
	trying.SetLimit(probesAtOnce)
	for _, p := range probes {
		p.strictSecurityGroup = slices.Contains(strict, p.addr)
		trying.Go(func() error {
			p.try(ctx, in.Machine.Host, in.Settings.Mesh.Probe)
			return nil
		})
	}
	_ = trying.Wait()
	return probes
}
