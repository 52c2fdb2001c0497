package redirect

import (
	"cmp"
	"errors"
	"net/netip"
	"reflect"
	"slices"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/netfilter"
	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/redirect/routing"
	"istio-cni/pkg/rules"
)

// maxSockets bounds the memory that a pod can make us use. Connections beyond it are left as they are.
const maxSockets = 1 << 16

// hadGap reports whether connections can have gone past the proxy that the rules of their time should have
// captured. A new plan, a new release and a takeover leave none.
func (p *pass) hadGap(found netfilter.Result) bool {
	switch {
	case p.capture == (rules.Capture{}):
		return false
	case found.Drift == rules.Missing:
		// This spares a new pod the search.
		return !found.Pristine || !nlsock.TCPNeverUsed()
	case found.Drift != rules.Changed:
		return false
	case reflect.DeepEqual(p.applied, p.capture):
		// This includes a pod that has switched IPv6 on, and had no rules for it.
		return true
	}
	// The rules are those of another plan, or of an unknown one. They have had a gap if they are not whole.
	return !found.Outbound || !found.Inbound && cmp.Or(p.applied, p.capture).CapturesInbound()
}

// endEscaped ends the TCP connections that go past the proxy although the rules would capture them.
func (p *pass) endEscaped() error {
	if !p.escaped || p.mode == netfilter.Check {
		return nil
	}
	g := gap{
		set:       p.target.Rules(),
		sidecar:   p.capture.Sidecar,
		addrs:     p.network.Addrs,
		ownFirst:  p.syncer.State().OwnFirst,
		router:    &p.router,
		diag:      nlsock.Socket{Protocol: unix.NETLINK_SOCK_DIAG},
		listeners: map[uint16][]nlsock.TCPSocket{},
		sockets:   map[ends]nlsock.TCPSocket{},
	}
	defer g.diag.Close()
	err := g.end()
	if errors.Is(err, errors.ErrUnsupported) {
		// Capture works on such a kernel, and a connection that conntrack has not seen is still reset.
		err = nil
	}
	p.escaped = err != nil
	return err
}

type ends struct{ local, peer netip.AddrPort }

// A gap is a pod's connections, just after its rules were put right. Conntrack says which of them go to
// the proxy, and the sockets say whose the others are.
type gap struct {
	set     *rules.Set
	sidecar *rules.Sidecar
	addrs   []netip.Addr
	// ownFirst says that a rule of the pod's runs before ours, and may exempt any connection.
	ownFirst bool
	router   *routing.Router
	diag     nlsock.Socket

	listeners map[uint16][]nlsock.TCPSocket
	// sockets are the ends of connections that have yet to be judged.
	sockets map[ends]nlsock.TCPSocket
}

// end lists the sockets first, so that conntrack has the entry of each one that the new rules have seen.
func (g *gap) end() error {
	count := 0
	err := nlsock.ListTCP(func(s nlsock.TCPSocket) {
		count++
		if count > maxSockets {
			return
		}
		if s.Listening {
			g.listeners[s.Local.Port()] = append(g.listeners[s.Local.Port()], s)
		} else {
			g.sockets[ends{s.Local, s.Peer}] = s
		}
	})
	if err == nil {
		err = netfilter.DropConnections(g.endTracked)
	}
	if err == nil {
		g.endUntracked()
	}
	return err
}

// endTracked reports whether the entry has to go, so that the rules see the connection's next packet.
func (g *gap) endTracked(e netfilter.Connection) bool {
	if e.Protocol != unix.IPPROTO_TCP {
		return false
	}
	client, hasClient := g.take(ends{e.From, e.To})
	server, hasServer := g.take(ends{e.Lands, e.Seen})
	toProxy := rules.IsProxyPort(e.Lands.Port()) && (e.Lands != e.To || g.isOwn(e.To.Addr()))
	switch {
	case toProxy || rules.IsProxyConnMark(e.Mark) || hasClient && hasServer:
		return false
	case hasClient:
		// Conntrack has the ends the wrong way round if it first saw the connection half-way.
		return g.endSocket(client, g.isAccepted(client), e.From, e.To)
	case hasServer:
		return g.endSocket(server, true, e.To, e.From)
	case g.isOwn(e.From.Addr()) || g.isOwn(e.Lands.Addr()):
		// Its socket has closed, or is newer than the rules.
		return false
	}
	// The pod forwards it, for a guest.
	link := g.router.InterfaceTo(e.From.Addr(), netip.Addr{})
	return g.decide(rules.Connection{Inbound: true, From: e.From.Addr(), To: e.To, Interface: link}) != rules.Pass
}

// endUntracked judges the connections that were made while conntrack was off, as it is in a pod with no rules.
func (g *gap) endUntracked() {
	tracker := nlsock.Socket{Protocol: unix.NETLINK_NETFILTER}
	defer tracker.Release()
	for _, s := range g.sockets {
		_, withinPod := g.sockets[ends{s.Peer, s.Local}]
		fromClientsAddress := withinPod && (!g.isOwn(s.Local.Addr()) || !g.isOwn(s.Peer.Addr()))
		inbound := g.isAccepted(s)
		if fromClientsAddress || s.Connecting || g.endSocket(s, inbound, s.Local, s.Peer) {
			continue
		}
		client, server := s.Local, s.Peer
		if inbound {
			client, server = server, client
		}
		// This fails if a packet has come first, and then the rules have decided.
		_ = netfilter.TrackConnection(&tracker, client, server)
	}
}

// endSocket reports whether the rules would capture a socket's connection, whose ends they would see as
// local and peer. If so, it aborts the socket, unless the next packet is better left to the rules.
func (g *gap) endSocket(s nlsock.TCPSocket, inbound bool, local, peer netip.AddrPort) bool {
	if g.isOwn(peer.Addr()) || s.Orphan && !inbound {
		return false
	}
	link := g.router.InterfaceTo(peer.Addr(), s.Local.Addr())
	in := g.decide(rules.Connection{Inbound: true, From: peer.Addr(), To: local, Interface: link})
	out := g.decide(rules.Connection{
		From: local.Addr(), To: peer, Interface: link, UID: s.UID, GID: g.groupOf(s), Mark: s.Mark,
	})
	switch {
	case inbound && (in == rules.Pass || in == rules.TProxy && !s.Opaque), !inbound && out == rules.Pass:
		return false
	case g.ownFirst:
		return true
	}
	// Only an abort tells both ends. If the kernel cannot do that, the rules reset whichever end sends next.
	_ = s.Abort(&g.diag)
	return true
}

func (g *gap) decide(c rules.Connection) rules.Verb {
	rule, _ := g.set.Decider(g.addrs, rules.Packet{Connection: c})
	return rule.Action.Verb
}

// groupOf takes a socket for a sidecar's if it has the user and the container of the sidecar's listeners.
// Under TPROXY the sidecar runs as root, and the rules know it only by its group.
func (g *gap) groupOf(s nlsock.TCPSocket) uint32 {
	isSibling := func(l nlsock.TCPSocket) bool { return l.UID == s.UID && l.Cgroup == s.Cgroup }
	for port, listeners := range g.listeners {
		if g.sidecar != nil && rules.IsProxyPort(port) && slices.ContainsFunc(listeners, isSibling) {
			return g.sidecar.GID
		}
	}
	return rules.AllBits
}

func (g *gap) take(key ends) (nlsock.TCPSocket, bool) {
	s, found := g.sockets[key]
	delete(g.sockets, key)
	return s, found
}

func (g *gap) isAccepted(s nlsock.TCPSocket) bool {
	return slices.ContainsFunc(g.listeners[s.Local.Port()], func(l nlsock.TCPSocket) bool {
		return l.Local.Addr().IsUnspecified() || l.Local.Addr() == s.Local.Addr()
	})
}

func (g *gap) isOwn(a netip.Addr) bool {
	return a.IsLoopback() || a == rules.AliasIPv6 || slices.Contains(g.addrs, a)
}
