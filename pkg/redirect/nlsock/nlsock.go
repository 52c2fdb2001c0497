// Package nlsock talks netlink where the usual libraries would hold a whole reply in memory. A pod
// decides how many rules and connections it has, so their lists are read as streams that can be
// given up. The kernel answers within the call that asks, so nothing here ever waits.
package nlsock

import (
	"encoding/binary"
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// ErrTooMany is for a reader that gives a list up.
var ErrTooMany = errors.New("too many to read")

// The kernel makes no datagram of a dump larger than 32 KiB, unless a single object needs more.
type buffer [64 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// A Socket opens when it is first used, and again after Close, in the namespace of the calling
// thread. It is not safe for concurrent use.
type Socket struct {
	Protocol int

	fd   int
	open bool
}

func (s *Socket) dial() error {
	if s.open {
		return nil
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, s.Protocol)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	s.fd, s.open = fd, true
	return nil
}

// Close closes the socket.
func (s *Socket) Close() {
	if s.open {
		_ = unix.Close(s.fd)
	}
	s.open = false
}

// Release is Close without the wait. After a deletion from nf_tables, closing any netfilter socket
// blocks for milliseconds. The goroutine that does so ends by itself.
func (s *Socket) Release() {
	if s.open {
		closing := *s
		go closing.Close()
	}
	s.open = false
}

// PortID returns the number by which the kernel names the socket to others.
func (s *Socket) PortID() (uint32, error) {
	if err := s.dial(); err != nil {
		return 0, err
	}
	// Connecting to the kernel gives the socket a number, unless it has one.
	if err := unix.Connect(s.fd, &unix.SockaddrNetlink{}); err != nil {
		return 0, os.NewSyscallError("connect", err)
	}
	name, err := unix.Getsockname(s.fd)
	if err != nil {
		return 0, os.NewSyscallError("getsockname", err)
	}
	return name.(*unix.SockaddrNetlink).Pid, nil
}

func (s *Socket) send(messages []byte) error {
	if err := s.dial(); err != nil {
		return err
	}
	_, err := unix.Write(s.fd, messages)
	if errors.Is(err, unix.EMSGSIZE) {
		// Forcing the size needs a privilege that the plain option, which has a limit, does not.
		if unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, len(messages)) != nil {
			_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, len(messages))
		}
		_, err = unix.Write(s.fd, messages)
	}
	return os.NewSyscallError("write", err)
}

// Write sends messages that have no answer but an error, and returns the first error. It leaves no
// answer behind and never closes the socket.
func (s *Socket) Write(messages []byte) error {
	if err := s.send(messages); err != nil {
		return err
	}
	var first error
	var head [unix.NLMSG_HDRLEN + 4]byte
	for {
		_, err := unix.Read(s.fd, head[:])
		switch {
		case errors.Is(err, unix.EAGAIN):
			return first
		case err != nil && !errors.Is(err, unix.ENOBUFS):
			return err
		case err == nil:
			err = errnoOf(head[unix.NLMSG_HDRLEN:])
		}
		if first == nil {
			first = err
		}
	}
}

// Read sends one request and calls each with the body of every answer, which it must not keep. If
// each fails, the socket is closed, since that is the only way to stop a dump.
func (s *Socket) Read(request []byte, each func(body []byte) error) error {
	if err := s.send(request); err != nil {
		return err
	}
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	for {
		n, err := unix.Read(s.fd, buf[:])
		if err != nil {
			s.Release()
			return os.NewSyscallError("read", err)
		}
		for data := buf[:n]; len(data) >= unix.NLMSG_HDRLEN; {
			length := int(binary.NativeEndian.Uint32(data))
			if length < unix.NLMSG_HDRLEN || length > len(data) {
				s.Release()
				return ErrTooMany
			}
			kind := binary.NativeEndian.Uint16(data[4:])
			body := data[unix.NLMSG_HDRLEN:length]
			if kind == unix.NLMSG_ERROR || kind == unix.NLMSG_DONE {
				return errnoOf(body)
			}
			if err := each(body); err != nil {
				s.Release()
				return err
			}
			if !isDump(request) {
				return nil
			}
			data = data[min(aligned(length), len(data)):]
		}
	}
}

func isDump(request []byte) bool {
	return binary.NativeEndian.Uint16(request[6:])&unix.NLM_F_DUMP == unix.NLM_F_DUMP
}

func errnoOf(body []byte) error {
	if len(body) < 4 || binary.NativeEndian.Uint32(body) == 0 {
		return nil
	}
	return unix.Errno(-int32(binary.NativeEndian.Uint32(body)))
}
