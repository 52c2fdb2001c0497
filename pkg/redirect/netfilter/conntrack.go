package netfilter

// This file drops and adds tracking entries. A NAT decision lives in such an entry, so
// a socket in use would keep its old fate for as long as it sends, whatever the rules say by then.

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
)

// maxDropped bounds the memory of one call. Entries beyond it keep their fate until they expire.
const maxDropped = 1 << 16

// tupleZone is CTA_TUPLE_ZONE, which the netlink library lacks.
const tupleZone = 3

// An Connection is what conntrack remembers of a connection.
type Connection struct {
	Protocol uint8
	Zone     uint16
	Mark     uint32
	// From and To are the ends as the client sees them. Seen and Lands are the same after NAT.
	From, To, Seen, Lands netip.AddrPort
}

// DropConnections drops the stale entries of the calling thread's namespace. It reads the entries as a stream, where
// vishvananda/netlink would hold them all. Without nf_conntrack_netlink it gives errors.ErrUnsupported.
func DropConnections(stale func(Connection) bool) error {
	// Listing walks the whole node's table, which takes milliseconds.
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	if err == nil && string(count) == "0\n" {
		return nil
	}
	socket := nlsock.Socket{Protocol: unix.NETLINK_NETFILTER}
	defer socket.Release()
	var deletions [][]byte
	err = socket.Read(conntrackMessage(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC), func(body []byte) error {
		attrs := nlsock.Attrs(body[4:])
		if stale(entryOf(attrs)) && len(deletions) < maxDropped {
			deletions = append(deletions, deletion(body[0], attrs))
		}
		return nil
	})
	if errors.Is(err, unix.EINVAL) {
		return errors.ErrUnsupported
	}
	for i := 0; err == nil && i < len(deletions); i++ {
		err = socket.Write(deletions[i])
		if errors.Is(err, unix.ENOENT) {
			err = nil
		}
	}
	if err != nil {
		return fmt.Errorf("dropping conntrack entries: %w", err)
	}
	return nil
}

func conntrackMessage(kind, flags uint16, family byte, attrs ...[]byte) []byte {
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
	return conntrackMessage(nl.IPCTNL_MSG_CT_DELETE, 0, family, tuple, zone)
}

func entryOf(entry nlsock.Attrs) Connection {
	original := entry.Get(nl.CTA_TUPLE_ORIG)
	from, to := endsOf(original)
	lands, seen := endsOf(entry.Get(nl.CTA_TUPLE_REPLY))
	protocol := original.Get(nl.CTA_TUPLE_PROTO).Number(nl.CTA_PROTO_NUM)
	// A zone for one direction is part of that direction's tuple.
	zone := cmp.Or(entry.Number(nl.CTA_ZONE), original.Number(tupleZone))
	return Connection{uint8(protocol), uint16(zone), entry.Number(nl.CTA_MARK), from, to, seen, lands}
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
