package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/pure/annotation"
	"istio-cni/internal/pure/multus"
	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/mesh"
	"istio-cni/pkg/redirect"
)

type findings []agentapi.Finding

func (f *findings) add(check, fix, format string, args ...any) {
	*f = append(*f, agentapi.Finding{Check: check, Problem: fmt.Sprintf(format, args...), Fix: fix})
}

// A probeTarget is one address of an enrolled pod.
type probeTarget struct {
	name string
	ns   *netns.NS
	addr netip.Addr
	err  error
}

func (a *agent) doctor(ctx context.Context) []agentapi.Finding {
	f := findings(a.installer.Inspect())
	a.checkKernel(ctx, &f)
	a.checkCilium(ctx, &f)
	if a.set.Mesh.Ambient && !a.ztunnel.Ready() {
		f.add("ztunnel", "Check that a ztunnel pod runs on this node and mounts the directory of "+a.set.ZtunnelSocket+".",
			"No ztunnel is connected, so no ambient pod can start here.")
	}
	if a.set.NRI && !a.gated.Load() {
		f.add("nri", "Turn NRI on in the runtime (it is on from containerd 2.0 and CRI-O 1.30), or turn the gate off.",
			"The NRI gate is not connected to %s, so it holds nothing back.", a.set.NRISocket)
	}
	var targets []*probeTarget
	a.eachPod(ctx, func(p *pod) {
		if status := a.checkPod(ctx, p, &f); status.Mode == mesh.Ambient && p.sandbox != nil && status.State != agentapi.Uncaptured {
			for _, addr := range p.sandbox.vouchedFor(p.obj) {
				if addr.Is4() || a.set.Mesh.IPv6 {
					targets = append(targets, &probeTarget{name: nameOf(p.obj), ns: p.sandbox.kernel.NS, addr: addr})
				}
			}
		}
	})
	if len(targets) > 0 {
		a.checkProbes(ctx, targets, &f)
	}
	slices.SortStableFunc(f, func(a, b agentapi.Finding) int { return strings.Compare(a.Check+a.Problem, b.Check+b.Problem) })
	return f
}

func (a *agent) checkKernel(ctx context.Context, f *findings) {
	type trial struct {
		what, modules string
		capture       redirect.Capture
	}
	trials := []trial{
		{"redirect traffic", "nf_nat, and nft_redir or xt_REDIRECT and xt_owner", redirect.Capture{Sidecar: &redirect.Sidecar{AllInbound: true}}},
		{"capture DNS", "conntrack zones, and nft_ct or xt_CT", redirect.Capture{Sidecar: &redirect.Sidecar{DNS: true}}},
		{"capture sidecar pods in TPROXY mode", "nft_tproxy or xt_TPROXY", redirect.Capture{Sidecar: &redirect.Sidecar{AllInbound: true, TProxy: true}}},
	}
	if m := a.set.Mesh; m.Ambient {
		trials = append(trials, trial{"capture ambient pods", "policy routing, connection marks and, unless AMBIENT_IPV6 is false, IPv6 NAT",
			redirect.Capture{Ambient: &redirect.Ambient{IPv6: m.IPv6, Probe: m.Probe}}})
	}
	for i, t := range trials {
		if err := a.backend.Try(ctx, t.capture); err != nil {
			f.add("kernel", "Give the node's kernel "+t.modules+", or try the other value of NATIVE_NFTABLES.", "With %s this node cannot %s: %s", a.backend, t.what, oneLine(err))
			if i == 0 {
				return // the others would fail for the same reason
			}
		}
	}
}

// checkCilium stays silent if it may not read Cilium's settings, as under Istio's chart.
func (a *agent) checkCilium(ctx context.Context, f *findings) {
	for _, namespace := range []string{"kube-system", "cilium"} {
		config, _ := a.api.ConfigMap(ctx, namespace, "cilium-config")
		if config["cni-exclusive"] == "true" && a.set.Install.Chained && !a.set.Install.DropIn {
			f.add("cilium-exclusive", "Set cni.exclusive=false in Cilium's chart.", "Cilium runs in exclusive mode, in which it removes our entry from its config.")
		}
		if config["enable-bpf-masquerade"] == "true" && a.set.Mesh.Ambient {
			f.add("cilium-masquerade", "Set bpf.masquerade=false in Cilium's chart.", "Cilium masquerades in BPF, which breaks the health probes of ambient pods.")
		}
	}
}

func (a *agent) checkPod(ctx context.Context, p *pod, f *findings) agentapi.PodStatus {
	status, name := a.inspect(ctx, p), nameOf(p.obj)
	if status.Mode == mesh.None {
		return status
	}
	class := strings.ToLower(p.obj.Spec.RuntimeClassName)
	if slices.ContainsFunc([]string{"gvisor", "runsc", "kata"}, func(name string) bool { return strings.Contains(class, name) }) {
		f.add("sandboxed-runtime", "Use another runtime class, or take the pod out of the mesh.",
			"%s has the runtime class %s, whose own network stack these rules cannot reach.", name, p.obj.Spec.RuntimeClassName)
	}
	if !a.set.Install.Chained && !multus.Lists(p.obj.Annotations[annotation.Networks]) {
		f.add("multus", "Add "+multus.Attachment+" to that annotation; install-cni annotate does it for a manifest.",
			"%s lacks istio-cni in %s, so Multus starts it without the plugin.", name, annotation.Networks)
	}
	// A missing ztunnel has a finding of its own.
	if !status.State.Healthy() && (status.State != agentapi.Unserved || a.ztunnel.Ready()) {
		f.add("pod", "Run install-cni explain "+name+".", "%s is %s: %s", name, status.State, status.Problem)
	}
	return status
}

func (a *agent) checkProbes(ctx context.Context, targets []*probeTarget, f *findings) {
	var running sync.WaitGroup
	var addrs []netip.Addr
	limit := make(chan struct{}, 32)
	for _, t := range targets {
		limit <- struct{}{}
		addrs = append(addrs, t.addr)
		running.Go(func() {
			t.err = a.probe(ctx, t.ns, t.addr)
			<-limit
		})
	}
	running.Wait()
	strict, _ := a.probes.BehindBranchENI(addrs)
	for _, t := range targets {
		if slices.Contains(strict, t.addr) {
			f.add("eks-security-groups", "Set POD_SECURITY_GROUP_ENFORCING_MODE=standard on aws-node, and restart the pod.",
				"%s has a security group in strict mode, which sends the node's traffic to it through the VPC.", t.name)
		}
		if t.err != nil {
			f.add("probe", "Let the probe addresses through network policies and the node's firewall; with Cilium, set cilium.probePolicy=true in our chart.",
				"A health probe to %s at %s does not get through: %s", t.name, t.addr, oneLine(t.err))
		}
	}
}

// probe connects from the node, as the kubelet does, to a listener of our own in the pod.
func (a *agent) probe(ctx context.Context, ns *netns.NS, addr netip.Addr) error {
	var listener *net.TCPListener
	err := ns.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", &net.TCPAddr{IP: addr.AsSlice()})
		return err
	})
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	return a.host.Do(func() error {
		dialer := net.Dialer{Timeout: time.Second}
		conn, err := dialer.DialContext(ctx, "tcp", listener.Addr().String())
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		_ = listener.SetDeadline(time.Now().Add(time.Second))
		accepted, err := listener.AcceptTCP()
		if err != nil {
			return errors.New("it was captured")
		}
		defer func() { _ = accepted.Close() }()
		// ztunnel would pass on a captured probe from the node's own address.
		from := accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		if probe := a.set.Mesh.Probe; from != probe.IPv4 && from != probe.IPv6 {
			return fmt.Errorf("it came from %s, and not from a probe address", from)
		}
		return nil
	})
}
