package netfilter

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
)

// establishedSeconds is the kernel's default for how long it remembers a silent connection.
const establishedSeconds = 5 * 24 * 60 * 60

// TrackConnection gives an established TCP connection an entry with no NAT, over a NETLINK_NETFILTER socket. Without
// one, the kernel takes whichever end sends next for the client, and applies the rules of that direction.
func TrackConnection(socket *nlsock.Socket, client, server netip.AddrPort) error {
	family := byte(unix.AF_INET6)
	if client.Addr().Is4() {
		family = unix.AF_INET
	}
	// The window's scale is not known, so no packet may count as outside the window.
	const beLiberal = 0x08
	state := nlsock.Nested(nl.CTA_PROTOINFO_TCP,
		nlsock.Attr(nl.CTA_PROTOINFO_TCP_STATE, []byte{nl.TCP_CONNTRACK_ESTABLISHED}),
		nlsock.Attr(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, []byte{beLiberal, beLiberal}),
		nlsock.Attr(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, []byte{beLiberal, beLiberal}))
	return socket.Write(conntrackMessage(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_CREATE|unix.NLM_F_EXCL, family,
		tcpTuple(nl.CTA_TUPLE_ORIG, client, server), tcpTuple(nl.CTA_TUPLE_REPLY, server, client),
		nlsock.Uint32(nl.CTA_TIMEOUT, establishedSeconds), nlsock.Nested(nl.CTA_PROTOINFO, state)))
}

func tcpTuple(kind uint16, from, to netip.AddrPort) []byte {
	source, destination := uint16(nl.CTA_IP_V6_SRC), uint16(nl.CTA_IP_V6_DST)
	if from.Addr().Is4() {
		source, destination = nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	}
	return nlsock.Nested(kind,
		nlsock.Nested(nl.CTA_TUPLE_IP,
			nlsock.Attr(source, from.Addr().AsSlice()), nlsock.Attr(destination, to.Addr().AsSlice())),
		nlsock.Nested(nl.CTA_TUPLE_PROTO,
			nlsock.Attr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP}),
			nlsock.Attr(nl.CTA_PROTO_SRC_PORT, binary.BigEndian.AppendUint16(nil, from.Port())),
			nlsock.Attr(nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, to.Port()))))
}
