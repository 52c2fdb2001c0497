package redirect

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/rules"
)

// dropStaleQueries lets a DNS socket that is in use follow the new rules.
func (p *pass) dropStaleQueries() error {
	if !p.staleQueries || p.mode == netfilter.Check {
		return nil
	}
	var set *rules.Set
	err := netfilter.DropConnections(func(q netfilter.Connection) bool {
		if q.Protocol != unix.IPPROTO_UDP || q.To.Port() != 53 {
			return false
		}
		if set == nil {
			set = p.target.Rules()
		}
		return isStale(q, set, p.network.Addrs)
	})
	if errors.Is(err, errors.ErrUnsupported) {
		// Capture works without it.
		err = nil
	}
	p.staleQueries = err != nil
	return err
}

// isStale picks the queries that the rules once redirected and now would not, or the other way round.
// It leaves alone those of the proxy and of guests, and those that the pod's own NAT has taken.
func isStale(q netfilter.Connection, set *rules.Set, addrs []netip.Addr) bool {
	redirected := q.Lands.Port() == rules.DNSProxyPort && q.Lands.Addr().IsLoopback()
	direct := q.Lands == q.To && slices.Contains(addrs, q.From.Addr())
	if q.Zone == rules.UpstreamZone || !redirected && !direct {
		return false
	}
	// An entry does not say which interface it would leave by, so where that may decide, it has to go.
	if set.DependsOnRoute() {
		return true
	}
	query := rules.Connection{UDP: true, From: q.From.Addr(), To: q.To, UID: rules.AllBits, GID: rules.AllBits}
	rule, _ := set.Decider(addrs, rules.Packet{Connection: query})
	return redirected != (rule.Action.Verb == rules.Redirect)
}
