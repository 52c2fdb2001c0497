// Package routing reads a pod's addresses, and keeps the routing that its rules need: a table that
// delivers everything locally, and a routing rule that sends marked packets there.
//
// Everything here acts on the namespace of the calling thread.
package routing

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"istio-cni/pkg/redirect/nlsock"
	"istio-cni/pkg/rules"
)

const (
	loIndex = 1
	// maxAddresses bounds the memory that a pod can make us keep.
	maxAddresses = 4096
)

// A Network is what a namespace's addresses tell us.
type Network struct {
	// Addrs are routable, and not on lo.
	Addrs []netip.Addr
	// links has the index of each one's interface.
	links []int
	// IPv6 says that there is any IPv6 address at all.
	IPv6 bool
	// LoIPv6 says that there is ::1, without which lo takes no IPv6 route.
	LoIPv6 bool
	// LoIPv6Since is when ::1 was made, in hundredths of a second since boot. It changes whenever lo comes up.
	LoIPv6Since uint32
	// Alias says that there is ::6.
	Alias bool
}

// ReadNetwork lists the addresses. Every ADD does so, also of a pod outside the mesh, and
// vishvananda/netlink would allocate 64 KiB for each datagram.
func ReadNetwork() (n Network, err error) {
	socket := nlsock.Socket{Protocol: unix.NETLINK_ROUTE}
	defer socket.Close()
	request := nlsock.Append(nil, unix.RTM_GETADDR, unix.NLM_F_DUMP, make([]byte, unix.SizeofIfAddrmsg))
	err = socket.Read(request, func(body []byte) error {
		link, attrs := binary.NativeEndian.Uint32(body[4:]), nlsock.Attrs(body[unix.SizeofIfAddrmsg:])
		// On a point-to-point link, IFA_ADDRESS is the peer's.
		raw := attrs.Get(unix.IFA_LOCAL)
		if raw == nil {
			raw = attrs.Get(unix.IFA_ADDRESS)
		}
		addr, _ := netip.AddrFromSlice(raw)
		n.IPv6 = n.IPv6 || addr.Is6()
		if times := attrs.Get(unix.IFA_CACHEINFO); addr == netip.IPv6Loopback() && len(times) >= unix.SizeofIfaCacheinfo {
			n.LoIPv6, n.LoIPv6Since = true, binary.NativeEndian.Uint32(times[8:])
		}
		n.Alias = n.Alias || addr == rules.AliasIPv6
		if link != loIndex && addr.IsGlobalUnicast() && len(n.Addrs) < maxAddresses {
			n.Addrs, n.links = append(n.Addrs, addr), append(n.links, int(link))
		}
		return nil
	})
	if err != nil {
		return Network{}, fmt.Errorf("listing addresses: %w", err)
	}
	return n, nil
}

// ByInterface returns Addrs by the name of their interface.
func (n Network) ByInterface() (map[string][]netip.Addr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	byName := map[string][]netip.Addr{}
	for _, link := range links {
		for i, addr := range n.Addrs {
			if n.links[i] == link.Index {
				byName[link.Name] = append(byName[link.Name], addr)
			}
		}
	}
	return byName, nil
}

// addrOn returns an interface's first address of a family, or the zero value.
func (n Network) addrOn(link int, f rules.Family) netip.Addr {
	for i, addr := range n.Addrs {
		if n.links[i] == link && rules.FamilyOf(addr) == f {
			return addr
		}
	}
	return netip.Addr{}
}

// HasUplink reports whether any interface, up or down, is the primary one, leads to another namespace or is
// hardware. A pod's own tunnels and bridges outlast a DEL, as do devices such as tunl0 that every namespace has.
func (r *Router) HasUplink() (bool, error) {
	if err := r.dial(); err != nil {
		return false, err
	}
	links, err := r.handle.LinkList()
	if err != nil {
		return false, fmt.Errorf("listing interfaces: %w", err)
	}
	return slices.ContainsFunc(links, func(link netlink.Link) bool {
		attrs := link.Attrs()
		isHardware := link.Type() == "device" && attrs.Index != loIndex
		return attrs.Name == rules.PrimaryInterface || attrs.NetNsID >= 0 || isHardware
	}), nil
}

// AddrOf converts an address from the netlink library.
func AddrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// IPNet converts a range for the netlink library.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func hostNet(addr netip.Addr) *net.IPNet { return IPNet(netip.PrefixFrom(addr, addr.BitLen())) }
