package nlsock

// This file lists and aborts the TCP sockets of the calling thread's network namespace, as ss does.
// The kernel tells a socket's user, but not its group.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// These are from linux/inet_diag.h. A message is a header, the socket's id, some numbers, and attributes.
const (
	idStart, idEnd         = 4, 52
	uidAt, inodeAt         = 64, 68
	messageSize            = 72
	attrMark               = 15
	attrCgroup, attrOption = 21, 22
	optionTransparent      = 1 << 5
)

// A TCPSocket listens, or is one end of a connection.
type TCPSocket struct {
	Local, Peer netip.AddrPort
	Listening   bool
	// Connecting says that it has had no answer yet, and Orphan that no process holds it.
	Connecting, Orphan bool
	UID, Mark          uint32
	// Cgroup is 0 before Linux 5.8.
	Cgroup uint64
	// Opaque says that it is known to lack IP_TRANSPARENT, which Linux tells from 5.10.
	Opaque bool

	family byte
	id     [idEnd - idStart]byte
}

// TCPNeverUsed reports that the namespace has never had a TCP connection. It is far cheaper than List,
// which walks the whole node's table.
func TCPNeverUsed() bool {
	counters, _ := os.ReadFile("/proc/thread-self/net/snmp")
	_, rest, _ := strings.Cut(string(counters), "\nTcp:")
	_, values, _ := strings.Cut(rest, "\nTcp:")
	const activeOpens, passiveOpens = 4, 5
	fields := strings.Fields(values)
	return len(fields) > passiveOpens && fields[activeOpens] == "0" && fields[passiveOpens] == "0"
}

// openStates names each state, since newer kernels know more: they can also list a socket that is only bound.
const openStates = 1<<unix.BPF_TCP_LISTEN | 1<<unix.BPF_TCP_SYN_SENT | 1<<unix.BPF_TCP_SYN_RECV |
	1<<unix.BPF_TCP_ESTABLISHED | 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_FIN_WAIT2 |
	1<<unix.BPF_TCP_CLOSE_WAIT | 1<<unix.BPF_TCP_CLOSING | 1<<unix.BPF_TCP_LAST_ACK

func diagRequest(kind, flags uint16, s TCPSocket) []byte {
	states := binary.NativeEndian.AppendUint32(nil, openStates)
	return Append(nil, kind, flags, []byte{s.family, unix.IPPROTO_TCP, 0, 0}, states, s.id[:])
}

// ListTCP calls visit with each socket that listens or has a peer. Without tcp_diag it gives
// errors.ErrUnsupported.
func ListTCP(visit func(TCPSocket)) error {
	diag := Socket{Protocol: unix.NETLINK_SOCK_DIAG}
	defer diag.Close()
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		request := diagRequest(unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, TCPSocket{family: family})
		err := diag.Read(request, func(m []byte) error {
			// A socket can close between the kernel's choice and its report.
			if len(m) >= messageSize && m[1] != unix.BPF_TCP_CLOSE {
				visit(socketOf(m))
			}
			return nil
		})
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPROTONOSUPPORT) {
			return errors.ErrUnsupported
		}
		if err != nil {
			return fmt.Errorf("listing TCP sockets: %w", err)
		}
	}
	return nil
}

func socketOf(m []byte) TCPSocket {
	s := TCPSocket{
		family:     m[0],
		id:         [idEnd - idStart]byte(m[idStart:idEnd]),
		Listening:  m[1] == unix.BPF_TCP_LISTEN,
		Connecting: m[1] == unix.BPF_TCP_SYN_SENT,
		UID:        binary.NativeEndian.Uint32(m[uidAt:]),
		Orphan:     binary.NativeEndian.Uint32(m[inodeAt:]) == 0,
	}
	end := func(port, addr []byte) netip.AddrPort {
		ip := netip.AddrFrom16([16]byte(addr)).Unmap()
		if s.family == unix.AF_INET {
			ip = netip.AddrFrom4([4]byte(addr))
		}
		return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(port))
	}
	s.Local, s.Peer = end(s.id[0:], s.id[4:]), end(s.id[2:], s.id[20:])
	for kind, value := range Attrs(m[messageSize:]).All() {
		switch {
		case kind == attrMark && len(value) == 4:
			s.Mark = binary.NativeEndian.Uint32(value)
		case kind == attrCgroup && len(value) == 8:
			s.Cgroup = binary.NativeEndian.Uint64(value)
		case kind == attrOption && len(value) > 0:
			s.Opaque = value[0]&optionTransparent == 0
		}
	}
	return s
}

// Abort resets the connection at both ends, over a NETLINK_SOCK_DIAG socket. The id has the kernel's
// cookie, so no later socket with the same addresses is hit. It needs CONFIG_INET_DIAG_DESTROY.
func (s TCPSocket) Abort(diag *Socket) error { return diag.Write(diagRequest(unix.SOCK_DESTROY, 0, s)) }
