package rules

// A guest is a container or a virtual machine inside the pod, behind the pod's own NAT.
//
// The proxy calls the pod's address from a client's, and the pod's NAT sends that on to the guest.
// The guest's replies are then forwarded packets, and would leave the pod. So each mode gives such a
// connection a mark as it goes out over lo. If it comes back in over lo, it gets the usual mark
// instead. If it keeps the first, it went to a guest, and its replies are routed to the proxy.
const whyGuestReplies = "a guest's replies go back to the proxy"

func (a *Ambient) guestReplies(set *Set, f Family) {
	in, out := set.Chain(MangleIn, f), set.Chain(MangleOut, f)
	// A connection that has ReplyMark keeps it, since that has replaced ztunnel's mark on the packet by now.
	mark := Action{Verb: SetConnMark, Value: ambientGuestMark, Mask: AmbientMask}
	toProxy, toGuest := Action{Verb: SetMark, Value: ReplyMark | ArrivalBit}, ConnMarked(ambientGuestMark, AmbientMask)
	if set.Format == Format2 {
		out.Add(whyGuestReplies, mark, TCP, OverLo, byZtunnel())
		in.Add(whyGuestReplies, toProxy, TCP, Not(FromLo), toGuest)
		return
	}
	// Every packet meets these rules, so the tests that most of them fail come first.
	out.Add(whyGuestReplies, mark, byZtunnel(), fromClient, TCP, OverLo)
	in.Add(whyGuestReplies, toProxy, toGuest, TCP, Not(FromLo))
}

// guestReplies goes ahead of the other rules of TPROXY.
func (s *Sidecar) guestReplies(set *Set, f Family) {
	in, out := set.Chain(MangleIn, f), set.Chain(MangleOut, f)
	asClient, toGuest := Marked(TProxyMark, AllBits), ConnMarked(tproxyGuestMark, AllBits)
	mark := Action{Verb: SetConnMark, Value: tproxyGuestMark, Mask: AllBits}
	out.Add(whyGuestReplies, mark, TCP, OverLo, asClient, Not(ConnMarked(TProxyMark, AllBits)))

	// Envoy's own mark would route the packet back into the pod, wherever the pod's NAT sends it.
	for _, byProxy := range s.owners() {
		out.Add(whyGuestReplies, Action{Verb: SetMark, Value: tproxyGuestMark}, TCP, asClient, toGuest, byProxy)
	}
	disguised := Marked(tproxyGuestMark, AllBits)
	out.Pass(whyGuestReplies, TCP, OverLo, disguised, toGuest)
	in.Add(whyGuestReplies, Action{Verb: SetMark, Value: TProxyMark}, TCP, FromLo, disguised, toGuest)

	in.Add(whyGuestReplies, Action{Verb: SetMark, Value: TProxyMark | ArrivalBit}, TCP, Not(FromLo), toGuest)
	in.Pass(whyGuestReplies, TCP, Not(FromLo), toGuest)
}
