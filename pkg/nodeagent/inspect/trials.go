package inspect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"istio-cni/pkg/mesh"
	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/rules"
)

const probeTimeout = time.Second

// A trial is one kind of capture, written into a scratch namespace.
type trial struct {
	purpose, modules string
	err              error
	capture          rules.Capture
}

// tryKernel returns the trials that fail.
func tryKernel(ctx context.Context, backend rules.Backend, node mesh.Settings) (failed []trial) {
	trials := []trial{{
		purpose: "redirect traffic",
		modules: "nf_nat, and nft_redir or xt_REDIRECT and xt_owner",
		capture: rules.Capture{Sidecar: &rules.Sidecar{AllInbound: true}},
	}, {
		purpose: "capture DNS",
		modules: "conntrack zones, and nft_ct or xt_CT",
		capture: rules.Capture{Sidecar: &rules.Sidecar{DNS: true}},
	}, {
		purpose: "capture sidecar pods in TPROXY mode",
		modules: "nft_tproxy or xt_TPROXY",
		capture: rules.Capture{Sidecar: &rules.Sidecar{AllInbound: true, TProxy: true}},
	}}
	if node.Ambient {
		trials = append(trials, trial{
			purpose: "capture ambient pods",
			modules: "policy routing, connection marks, xt_conntrack on iptables and, unless AMBIENT_IPV6 is false, IPv6 NAT",
			capture: rules.Capture{Ambient: &rules.Ambient{IPv6: node.IPv6, Probe: node.Probe}},
		})
	}
	for i, trial := range trials {
		trial.err = redirect.Try(ctx, backend, trial.capture)
		if trial.err == nil {
			continue
		}
		failed = append(failed, trial)
		if i == 0 {
			// The others would fail for the same reason.
			break
		}
	}
	return failed
}

// A probe is a health probe to one address of an enrolled pod.
type probe struct {
	pod                 string
	ns                  *netns.NS
	addr                netip.Addr
	strictSecurityGroup bool
	err                 error
}

// try connects from the node, as the kubelet does, to a listener of our own in the pod, and sets err.
func (p *probe) try(ctx context.Context, host *netns.NS, source rules.ProbeSource) {
	var listener *net.TCPListener
	err := p.ns.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", &net.TCPAddr{IP: p.addr.AsSlice()})
		return err
	})
	if err == nil {
		defer func() { _ = listener.Close() }()
		err = host.Do(func() error { return connect(ctx, listener, source) })
	}
	// A closed namespace is that of a pod which has ended meanwhile.
	if !errors.Is(err, os.ErrClosed) {
		p.err = err
	}
}

// errUntranslated is the failure of a probe that reached the pod, so that no policy or firewall is to blame.
var errUntranslated = errors.New("it was not given a probe address")

func connect(ctx context.Context, listener *net.TCPListener, source rules.ProbeSource) error {
	dialer := net.Dialer{Timeout: probeTimeout}
	conn, err := dialer.DialContext(ctx, "tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_ = listener.SetDeadline(time.Now().Add(probeTimeout))
	accepted, err := listener.AcceptTCP()
	if err != nil {
		return fmt.Errorf("it was captured, since %w", errUntranslated)
	}
	defer func() { _ = accepted.Close() }()

	// ztunnel would pass on a captured probe from the node's own address.
	from := accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
	if from != source.IPv4 && from != source.IPv6 {
		return fmt.Errorf("it came from %s, since %w", from, errUntranslated)
	}
	return nil
}
