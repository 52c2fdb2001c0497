package rules

// BuildHost returns the node's rule, which gives these users' connections to ambient pods the probe
// address as their source. With no users it covers every local socket, as Istio's does on iptables.
// The caller sets Members.
func BuildHost(probe ProbeSource, users []uint32, stack Stack, format Format) *Set {
	set := &Set{Format: format, Scope: OnHost}
	var senders []Cond
	for _, uid := range users {
		senders = append(senders, ByUID(uid).Cond)
	}
	if len(senders) == 0 {
		senders = []Cond{fromLocalSocket}
	}
	for _, f := range stack.Families() {
		action := Action{Verb: SourceNAT, Addr: probe.Of(f)}
		for _, sender := range senders {
			set.Chain(NATPost, f).Add("health probes of ambient pods", action, TCP, sender, toEnrolledPod)
		}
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
