package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
)

// sampleSize bounds the unready pods that one status probes, and also the others that they are compared with.
const sampleSize = 4

// probedStatus is the status, with what probes show of ambient pods that run and are not ready. Without such a pod
// it sends no probe. An application that is merely unready raises no alarm, since the probe goes to our own listener.
func (in *Inspector) probedStatus(ctx context.Context, pods []Pod) *agentapi.NodeStatus {
	status := in.status(pods)
	if in.ProbeRule == nil {
		return status
	}
	unready := in.sample(pods, true)
	if len(unready) == 0 {
		return status
	}
	others := in.sample(pods, false)
	var trying sync.WaitGroup
	for _, p := range slices.Concat(unready, others) {
		trying.Go(func() { p.try(ctx, in.Machine.Host, in.Settings.Mesh.Probe) })
	}
	trying.Wait()
	blameForProbes(status, unready, others)
	return status
}

// sample returns probes for a few captured ambient pods. It spreads them over the namespaces, so that one tenant's
// policy does not decide them all.
func (in *Inspector) sample(pods []Pod, unready bool) []*probe {
	var probes []*probe
	rank, taken := map[*probe]int{}, map[string]int{}
	for _, pod := range pods {
		if pod.Mode != mesh.Ambient || pod.State != agentapi.Captured || pod.Object.Unready() != unready {
			continue
		}
		if addr, ok := in.probedAddr(pod); ok {
			p := &probe{pod: pod.Object.Ref().String(), ns: pod.NS, addr: addr}
			probes, rank[p] = append(probes, p), taken[pod.Namespace]
			taken[pod.Namespace]++
		}
	}
	slices.SortStableFunc(probes, func(a, b *probe) int { return cmp.Compare(rank[a], rank[b]) })
	return probes[:min(len(probes), sampleSize)]
}

// probedAddr returns the pod's first address, which is the only one that the kubelet probes, if that is captured.
func (in *Inspector) probedAddr(pod Pod) (netip.Addr, bool) {
	addrs := pod.Object.IPs()
	if len(addrs) == 0 {
		return netip.Addr{}, false
	}
	return addrs[0], slices.Contains(pod.ProbeAddrs, addrs[0]) && (addrs[0].Is4() || in.Settings.Mesh.IPv6)
}

// blameForProbes marks each unready pod that its probe did not reach. The node is to blame too, unless the probe
// was lost while another pod's got through: then the cause is a policy for that pod.
func blameForProbes(status *agentapi.NodeStatus, unready, others []*probe) {
	nodeWorks := slices.ContainsFunc(slices.Concat(unready, others), func(p *probe) bool { return p.err == nil })
	for _, p := range unready {
		if p.err == nil {
			continue
		}
		problem := "it is not ready, and a health probe from the probe address does not get through"
		if nodeWorks && !errors.Is(p.err, errUntranslated) {
			problem += "; it reaches other pods here, so look at this pod's NetworkPolicies"
		} else if status.ProbeProblem == "" {
			status.ProbeProblem = fmt.Sprintf("health probes do not reach ambient pods, such as %s: %v", p.pod, p.err)
		}
		for i, pod := range status.Pods {
			if pod.Namespace+"/"+pod.Name == p.pod {
				status.Pods[i].Problem = problem
			}
		}
	}
}
