package nodeagent

import (
	"context"
	"net/netip"
	"slices"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/annotation"
	"istio-cni/pkg/install"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/nodeagent/inspect"
	"istio-cni/pkg/nodeagent/kube"
	"istio-cni/pkg/nodeagent/nri"
	"istio-cni/pkg/nodeagent/zds"
)

// probesAtOnce bounds the test connections, each of which can take two seconds to fail.
const probesAtOnce = 32

// A probeTarget is a sandbox, and the addresses that the kubelet would probe. ns may be closed at any time.
type probeTarget struct {
	ns    *netns.NS
	addrs []netip.Addr
}

// An examiner gathers the facts that the doctor judges.
type examiner struct {
	node      *node
	api       *kube.Client
	cache     *kube.Cache
	installer *install.Installer
	ztunnel   *zds.Server
	starts    *startCounter
	gate      *nri.Gate
	// probes is nil with ambient mode off.
	probes *probeRule
}

func (e *examiner) findings(ctx context.Context, pods []inspection) []agentapi.Finding {
	facts := inspect.Facts{
		Settings:      e.node.set,
		Backend:       e.node.backend,
		Installer:     e.installer.Inspect(),
		Unprotectable: e.node.protectionFault(),
		APIConnected:  e.cache.Connected(),
		ZtunnelReady:  e.ztunnel.Ready(),
		GateConnected: e.gate.Connected(),
		GateExpected:  e.gate.Expected(),
		DropIn:        e.installer.DropIn().On,
		UncalledPods:  e.starts.uncalled(),
		Pods:          make([]inspect.Pod, len(pods)),
	}
	if e.node.canEnter {
		facts.FailedTrials = inspect.TryKernel(ctx, e.node.backend, e.node.set.Mesh)
	}
	if facts.APIConnected {
		facts.Cilium = e.ciliumConfig(ctx)
	}
	for i, found := range pods {
		facts.Pods[i] = inspect.Pod{
			PodStatus:        found.PodStatus,
			Networks:         found.obj.Annotations[annotation.Networks],
			SandboxedRuntime: found.outcome.facts.Pod.SandboxedRuntime,
			AnnotationErr:    found.outcome.facts.Pod.AnnotationErr,
			Contested:        found.contested,
		}
	}
	if e.probes != nil {
		facts.ProbeRule = e.probes.problem()
		facts.Probes = e.probe(ctx, pods)
	}
	return inspect.Judge(facts)
}

// ciliumConfig is empty if Cilium's settings may not be read, as under Istio's chart.
func (e *examiner) ciliumConfig(ctx context.Context) map[string]string {
	for _, namespace := range []string{"kube-system", "cilium"} {
		if config, _ := e.api.ConfigMap(ctx, namespace, "cilium-config"); len(config) > 0 {
			return config
		}
	}
	return nil
}

// probe tries a health probe to each address of each enrolled pod.
func (e *examiner) probe(ctx context.Context, pods []inspection) (probes []*inspect.Probe) {
	settings := e.node.set.Mesh
	var addrs []netip.Addr
	for _, found := range pods {
		if found.Mode != mesh.Ambient || found.target == nil || found.State == agentapi.Uncaptured {
			continue
		}
		for _, addr := range found.target.addrs {
			if addr.Is4() || settings.IPv6 {
				addrs = append(addrs, addr)
				probes = append(probes, &inspect.Probe{Pod: found.obj.Ref().String(), NS: found.target.ns, Addr: addr})
			}
		}
	}
	if len(probes) == 0 {
		return nil
	}
	strict, _ := e.probes.BehindBranchENI(addrs)
	inParallel(probes, probesAtOnce, func(probe *inspect.Probe) {
		probe.StrictSecurityGroup = slices.Contains(strict, probe.Addr)
		probe.Try(ctx, e.node.host, settings.Probe)
	})
	return probes
}
