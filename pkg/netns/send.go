package netns

// This file serves Unix sockets that outlive their files, and sends namespaces over them.

import (
	"net"

	"golang.org/x/sys/unix"
)

// Send writes data, with ns attached if it is not nil.
func Send(conn *net.UnixConn, data []byte, ns *NS) error {
	sent := 0
	if ns != nil {
		err := ns.Control(func(fd int) (err error) {
			sent, _, err = conn.WriteMsgUnix(data, unix.UnixRights(fd), nil)
			return err
		})
		if err != nil || sent == len(data) {
			return err
		}
	}
	_, err := conn.Write(data[sent:])
	return err
}

// PeerGone reports that the other end has closed the connection, so that nobody waits for an answer.
func PeerGone(conn *net.UnixConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return true
	}
	poll := []unix.PollFd{{}}
	err = raw.Control(func(fd uintptr) {
		poll[0].Fd = int32(fd)
		_, _ = unix.Poll(poll, 0)
	})
	return err != nil || poll[0].Revents&unix.POLLHUP != 0
}
