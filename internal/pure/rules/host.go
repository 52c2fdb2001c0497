package rules

// BuildHost returns the node's rule, which gives its own connections to ambient pods the probe
// address as their source. The caller sets Members.
func BuildHost(probe ProbeSource, stack Stack, format Format) *Set {
	set := &Set{Format: format, Scope: OnHost}
	for _, f := range stack.Families() {
		action := Action{Verb: SourceNAT, Addr: probe.of(f)}
		set.Chain(NATPost, f).Add("health probes of ambient pods", action, TCP, fromLocalSocket, toEnrolledPod)
	}
	return set
}

// IpsetName is Istio's name for the ipset that holds the addresses of ambient pods.
func IpsetName(f Family) string {
	if f == IPv4 {
		return "istio-inpod-probes-v4"
	}
	return "istio-inpod-probes-v6"
}

// NftMemberSet is the name of the nftables set that holds them.
func NftMemberSet(f Family) string {
	if f == IPv4 {
		return "probes4"
	}
	return "probes6"
}
