package integration

import (
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/rules"
	. "istio-cni/test/internal/fixture"
)

// withoutIPv6Sockets runs f on a thread that, with its children, gets the error of a kernel booted with
// ipv6.disable=1. The thread ends with f.
func withoutIPv6Sockets(f func() error) error {
	const load, equal, ret = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	const callNumber, firstArgument = 0, 16
	steps := []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: equal, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: equal, K: unix.AF_INET6, Jf: 1},
		{Code: ret, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)},
		{Code: ret, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(steps)), Filter: &steps[0]}
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program)))
		if errno != 0 {
			result <- os.NewSyscallError("seccomp", errno)
			return
		}
		result <- f()
	}()
	return <-result
}

func TestCaptureOnAKernelWithIPv6TablesAndNoIPv6(t *testing.T) {
	eachSubject(t, func(t *testing.T, s *subject) {
		Run(t, s.NS, "", "ip6tables-legacy", "--wait", "-t", "nat", "-S")
		Sysctl(t, s.NS, "ipv6/conf/all/disable_ipv6", "1")
		s.IPs = s.IPs[:1]
		apply := func(c rules.Capture) {
			Must(t, withoutIPv6Sockets(func() error {
				_, err := s.kernel.Apply(t.Context(), c)
				return err
			}))
		}
		apply(s.capture)
		s.expectCaptured()
		apply(rules.Capture{})
		s.expectFree()
	})
}
