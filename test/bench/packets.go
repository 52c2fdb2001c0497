package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const (
	// The pods take turns in many short rounds, so that each has some that nothing else disturbs.
	packetRounds        = 100
	connectionsPerRound = 100
	tripsPerRound       = 500

	outboundPort = 15001
	ztunnelMark  = 0x539
)

// A path leads from a client in a pod to the proxy's outbound port in the same pod.
type path struct {
	name string
	pod  *Pod
	to   netip.AddrPort
	// connections and trips have each round's CPU time for one of them.
	connections, trips []time.Duration
}

// measurePackets compares our rules and Istio's with a pod that has none.
func measurePackets(n *Node, sidecar, ambient *Pod) {
	service := netip.AddrPortFrom(sidecar.Address("service", 4), 80)
	free := &path{pod: n.NewPod(n.Namespace(false), Spec{}),
		to: netip.AddrPortFrom(sidecar.Address("localhost", 4), outboundPort)}
	captured := []*path{
		{name: "sidecar", pod: sidecar, to: service},
		{name: "Istio's sidecar", pod: withIstiosRules(n, "sidecar"), to: service},
		{name: "ambient", pod: ambient, to: service},
		{name: "Istio's ambient", pod: withIstiosRules(n, "ambient"), to: service},
	}
	for range packetRounds {
		for _, p := range append(captured, free) {
			Must(n.T, p.pod.NS.Do(p.timeRound))
		}
	}
	against := func(times, baseline []time.Duration) string {
		least := slices.Min(times).Seconds()
		return fmt.Sprintf("%5.1f µs %5.2fx", least*1e6, least/slices.Min(baseline).Seconds())
	}
	for _, p := range captured {
		row("Packets, "+p.name, "   %s a connection, %s a round trip",
			against(p.connections, free.connections), against(p.trips, free.trips))
	}
}

// withIstiosRules returns a pod with the rules that Istio writes on iptables. The agent never sees its sandbox.
func withIstiosRules(n *Node, mode string) *Pod {
	pod := n.NewPod(n.Namespace(false), Spec{})
	script := Read(Repo("test/integration/testdata/upstream-state/" + mode + "-pod.iptables"))
	Run(n.T, pod.NS, script, "iptables-nft-restore")
	return pod
}

// timeRound runs on a locked thread in the pod. That thread is both ends of each connection, so its CPU clock
// counts the kernel's whole path and no waiting. A connection that is not captured fails.
func (p *path) timeRound() error {
	listener, err := listenAsProxy()
	if err != nil {
		return err
	}
	defer closeAll(listener)

	began := threadTime()
	for range connectionsPerRound {
		client, server, err := connect(listener, p.to)
		if err != nil {
			return err
		}
		closeAll(client, server)
	}
	p.connections = append(p.connections, (threadTime()-began)/connectionsPerRound)

	client, server, err := connect(listener, p.to)
	if err != nil {
		return err
	}
	defer closeAll(client, server)
	err = limitWait(client)
	began = threadTime()
	for i := 0; err == nil && i < tripsPerRound; i++ {
		err = errors.Join(sendByte(client, server), sendByte(server, client))
	}
	p.trips = append(p.trips, (threadTime()-began)/tripsPerRound)
	return err
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now)
	return time.Duration(now.Nano())
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// limitWait bounds accept and read. An accepted socket inherits the limit.
func limitWait(fd int) error {
	return unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 5})
}

func listenAsProxy() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	err = errors.Join(limitWait(fd),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, ztunnelMark),
		unix.Bind(fd, &unix.SockaddrInet4{Port: outboundPort}),
		unix.Listen(fd, 8))
	if err != nil {
		closeAll(fd)
	}
	return fd, err
}

// connect returns both ends of a connection. Closing the client resets it, which leaves nothing in TIME_WAIT.
func connect(listener int, to netip.AddrPort) (client, server int, err error) {
	if client, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return 0, 0, err
	}
	err = errors.Join(
		unix.SetsockoptLinger(client, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.Connect(client, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}))
	if err == nil {
		server, _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC)
	}
	if err != nil {
		closeAll(client)
		return 0, 0, fmt.Errorf("connecting to %s: %w", to, err)
	}
	return client, server, nil
}

func sendByte(from, to int) error {
	return errors.Join(transferByte(unix.SYS_WRITE, from), transferByte(unix.SYS_READ, to))
}

// transferByte reads or writes with a raw system call, which keeps Go's scheduler out of the figure.
func transferByte(call uintptr, fd int) error {
	var data byte
	for {
		count, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&data)), 1)
		switch {
		case errno == unix.EINTR:
		case errno != 0:
			return errno
		case count == 0:
			return errors.New("the connection has ended")
		default:
			return nil
		}
	}
}
