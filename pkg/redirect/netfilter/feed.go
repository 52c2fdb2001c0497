package netfilter

// This file subscribes to the kernel's notifications of changes to a network namespace's rules or routes.
//
// It never reads what a notification says. It only counts them, so a flood costs no memory.

import (
	"errors"
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"
)

// A Topic is the kind of change that a Feed reports.
type Topic struct {
	protocol int
	groups   uint32
	// buffer holds the notifications of our own writes, which are counted.
	buffer int
}

const ruleGroups = 1<<(unix.RTNLGRP_IPV4_RULE-1) | 1<<(unix.RTNLGRP_IPV6_RULE-1)

// The topics.
var (
	// NftablesTopic covers iptables-nft too. Legacy iptables sends no notifications.
	NftablesTopic = Topic{protocol: unix.NETLINK_NETFILTER, groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}
	// RoutingRulesTopic covers those alone.
	RoutingRulesTopic = Topic{protocol: unix.NETLINK_ROUTE, groups: ruleGroups}
	// NetworkTopic covers links, addresses, routes and routing rules.
	NetworkTopic = Topic{protocol: unix.NETLINK_ROUTE, buffer: 8 << 10, groups: ruleGroups | unix.RTMGRP_LINK |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE}
)

// A Feed is a subscription to one topic in one namespace. A nil Feed is always empty.
type Feed struct{ fd int }

// Subscribe opens a feed in the calling thread's namespace.
func Subscribe(t Topic) (*Feed, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, t.protocol)
	if err != nil {
		return nil, fmt.Errorf("subscribing to the kernel's notifications: %w", err)
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, t.buffer),
		unix.Bind(fd, &unix.SockaddrNetlink{Groups: t.groups}))
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("subscribing to the kernel's notifications: %w", err)
	}
	return &Feed{fd}, nil
}

// Ignore has the kernel drop the notifications of what the socket with this port ID does.
func (f *Feed) Ignore(portID uint32) error {
	// A filter loads the header's field as if it were big-endian, and our machines are not.
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 12},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: bits.ReverseBytes32(portID), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.NLMSG_HDRLEN},
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	return unix.SetsockoptSockFprog(f.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter)
}

// Many is what Drain returns when it has lost count.
const Many = 64

// Drain discards the notifications that have come, and counts them.
func (f *Feed) Drain() (count int) {
	var discard [1]byte
	// The limit keeps a pod that never stops from holding us here.
	for reads := 0; f != nil && reads < Many; reads++ {
		_, err := unix.Read(f.fd, discard[:])
		switch {
		case errors.Is(err, unix.EAGAIN):
			return count
		case err != nil:
			count = Many
		default:
			count = min(count+1, Many)
		}
	}
	return count
}

// Pending reports whether Drain would find anything.
func (f *Feed) Pending() bool {
	if f == nil {
		return false
	}
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(f.fd), Events: unix.POLLIN}}, 0)
	return ready > 0 || err != nil
}

// Close ends the subscription. A Watch of the feed must be closed first.
func (f *Feed) Close() {
	if f != nil {
		_ = unix.Close(f.fd)
	}
}
