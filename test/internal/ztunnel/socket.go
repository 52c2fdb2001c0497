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
	var raw [unix.SizeofSockaddrInet6]byte
	level, size, addr := unix.SOL_IP, uint32(len(raw)), raw[4:8]
	if local.Addr().Is6() {
		level, addr = unix.SOL_IPV6, raw[8:24]
	}
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), unix.SO_ORIGINAL_DST,
		uintptr(unsafe.Pointer(&raw)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return local
	}
	ip, _ := netip.AddrFromSlice(addr)
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[2:]))
}
