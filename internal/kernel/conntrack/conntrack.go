// Package conntrack drops the tracking entries of DNS sockets. A NAT decision lives in such an entry, so
// a socket in use would keep its old fate for as long as it sends, whatever the rules say by then.
package conntrack

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"istio-cni/internal/kernel/nlsock"
)

// maxDropped bounds the memory of one call. Entries beyond it keep their fate until they expire.
const maxDropped = 1 << 16

// tupleZone is CTA_TUPLE_ZONE, which the netlink library lacks.
const tupleZone = 3

// A Query is the entry of a UDP socket that sends to port 53.
type Query struct {
	Zone uint16
	From netip.AddrPort
	// To is where the socket sends, and Lands where NAT has that go.
	To, Lands netip.AddrPort
}

// DropQueries drops the stale queries of the calling thread's namespace. It reads the entries as a
// stream, where vishvananda/netlink would hold them all.
func DropQueries(stale func(Query) bool) error {
	// Listing walks the whole node's table, which takes milliseconds.
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	if err == nil && string(count) == "0\n" {
		return nil
	}
	socket := nlsock.Socket{Protocol: unix.NETLINK_NETFILTER}
	defer socket.Release()
	var deletions [][]byte
	err = socket.Read(message(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC), func(body []byte) error {
		attrs := nlsock.Attrs(body[4:])
		query, isQuery := queryOf(attrs)
		if isQuery && len(deletions) < maxDropped && stale(query) {
			deletions = append(deletions, deletion(body[0], attrs))
		}
		return nil
	})
	if errors.Is(err, unix.EINVAL) {
		// The kernel lacks nf_conntrack_netlink. Capture works without it.
		return nil
	}
	for i := 0; err == nil && i < len(deletions); i++ {
		err = socket.Write(deletions[i])
		if errors.Is(err, unix.ENOENT) {
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("dropping the conntrack entries of DNS queries: %w", err)
	}
	return nil
}

func message(kind, flags uint16, family byte, attrs ...[]byte) []byte {
	parts := slices.Concat([][]byte{{family, unix.NFNETLINK_V0, 0, 0}}, attrs)
	return nlsock.Append(nil, unix.NFNL_SUBSYS_CTNETLINK<<8|kind, flags, parts...)
}

// deletion always names the entry, since a deletion with no tuple would flush the table.
func deletion(family byte, entry nlsock.Attrs) []byte {
	var zone []byte
	if value := entry.Get(nl.CTA_ZONE); value != nil {
		zone = nlsock.Attr(nl.CTA_ZONE, value)
	}
	tuple := nlsock.Nested(nl.CTA_TUPLE_ORIG, entry.Get(nl.CTA_TUPLE_ORIG))
	return message(nl.IPCTNL_MSG_CT_DELETE, 0, family, tuple, zone)
}

func queryOf(entry nlsock.Attrs) (Query, bool) {
	original := entry.Get(nl.CTA_TUPLE_ORIG)
	from, to := endsOf(original)
	lands, _ := endsOf(entry.Get(nl.CTA_TUPLE_REPLY))
	isUDP := original.Get(nl.CTA_TUPLE_PROTO).Number(nl.CTA_PROTO_NUM) == unix.IPPROTO_UDP
	// A zone for one direction is part of that direction's tuple.
	zone := cmp.Or(entry.Number(nl.CTA_ZONE), original.Number(tupleZone))
	return Query{uint16(zone), from, to, lands}, isUDP && to.Port() == 53
}

func endsOf(tuple nlsock.Attrs) (from, to netip.AddrPort) {
	addrs, ports := tuple.Get(nl.CTA_TUPLE_IP), tuple.Get(nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, port uint16) netip.AddrPort {
		raw := addrs.Get(v4)
		if raw == nil {
			raw = addrs.Get(v6)
		}
		addr, _ := netip.AddrFromSlice(raw)
		return netip.AddrPortFrom(addr, uint16(ports.Number(port)))
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
		end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
