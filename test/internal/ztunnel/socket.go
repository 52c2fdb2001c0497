package ztunnel

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Mark is on every socket that ztunnel opens in a pod.
const Mark = 1337

// AddrPort converts a socket's address.
func AddrPort(addr unix.Sockaddr) netip.AddrPort {
	switch a := addr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// Destination returns where an accepted connection was going, as a proxy finds out.
func Destination(fd int) netip.AddrPort {
	name, _ := unix.Getsockname(fd)
	local := AddrPort(name)
	// raw takes a sockaddr_in or a sockaddr_in6. Both have the port at the same place.
	var raw [unix.SizeofSockaddrInet6]byte
	size := uint32(len(raw))
	level, addr := unix.SOL_IP, raw[4:8]
	if local.Addr().Is6() {
		level, addr = unix.SOL_IPV6, raw[8:24]
	}
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), unix.SO_ORIGINAL_DST,
		uintptr(unsafe.Pointer(&raw)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return local
	}
	ip, _ := netip.AddrFromSlice(addr)
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[2:]))
}
