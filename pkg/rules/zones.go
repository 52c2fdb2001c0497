package rules

import "istio-cni/pkg/annotation"

// The application's DNS queries and the proxy's go from the same address to the same server. In one
// conntrack zone they would collide whenever both pick the same source port.
const (
	// UpstreamZone has the proxy's queries.
	UpstreamZone = 1
	// applicationZone has the application's, in a sidecar pod.
	applicationZone = 2
)

// toUpstreamZone is what happens to the proxy's queries. Their answers stay in the default zone, where
// the pod's own NAT expects the answers to its guests' queries. Format1 moved every answer, as Istio does.
func toUpstreamZone(format Format) Action {
	if format == Format1 {
		return Action{Verb: SetZone, Value: UpstreamZone}
	}
	return Action{Verb: SetOwnZone, Value: UpstreamZone}
}

func (a *Ambient) dnsZones(set *Set, f Family) {
	upstream := toUpstreamZone(set.Format)
	set.Chain(RawOut, f).Add(annotation.DNSCapture, upstream, UDP, toPort(53), byZtunnel())
	if set.Format == Format1 {
		set.Chain(RawIn, f).Add(annotation.DNSCapture, upstream, UDP, fromPort(53), Not(byZtunnel()))
	}
}

func (s *Sidecar) dnsZones(set *Set, f Family) {
	const why = annotation.ProxyDNSCapture
	in, out := set.Chain(RawIn, f), set.Chain(RawOut, f)
	upstream, app := toUpstreamZone(set.Format), Action{Verb: SetZone, Value: applicationZone}
	if set.Format == Format1 {
		in.Add(why, upstream, UDP, fromPort(53))
	}
	for _, byProxy := range s.owners() {
		out.Add(why, upstream, UDP, toPort(53), byProxy)
		out.Add(why, app, UDP, fromPort(DNSProxyPort), byProxy)
	}
	out.Add(why, app, UDP, toPort(53))
}
