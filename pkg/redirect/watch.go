package redirect

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// A watch hears of changes to a namespace's links, addresses, routes and routing rules. Asking it
// is one system call, where reading them all is dozens.
type watch struct{ fd int }

// openWatch watches the calling thread's namespace.
func openWatch() (*watch, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("watching routes: %w", err)
	}
	var groups uint32
	for _, group := range []int{unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE} {
		groups |= 1 << (group - 1)
	}
	// An overflow is news too, so the buffer can be the kernel's smallest.
	if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0), unix.Bind(fd, &unix.SockaddrNetlink{Groups: groups})); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("watching routes: %w", err)
	}
	return &watch{fd}, nil
}

// fired reports whether anything has changed since the last call. A nil watch cannot tell, so it says yes.
func (w *watch) fired() bool {
	var discard [1]byte
	// The limit keeps a pod that never stops changing its routes from holding us here.
	for i := 0; w != nil && i < 64; i++ {
		if _, err := unix.Read(w.fd, discard[:]); errors.Is(err, unix.EAGAIN) {
			return i > 0
		}
	}
	return true
}

func (w *watch) close() {
	if w != nil {
		_ = unix.Close(w.fd)
	}
}
