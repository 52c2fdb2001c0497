package ipt

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"math/bits"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"istio-cni/pkg/rules"
)

// Legacy iptables has no generation counter and sends no notification. Reading its tables as the
// kernel stores them shows, without starting a program, whether they have changed and whether they
// hold the mesh's chains. The sizes and offsets are those of ip_tables.h and ip6_tables.h on 64-bit machines.
const (
	soGetInfo     = 64
	soGetEntries  = 65
	getInfoSize   = 84 // struct ipt_getinfo, which ends with the table's entry count and size
	entriesHeader = 40 // struct ipt_get_entries
	tableNameSize = 32

	// maxCopied is the size of the largest table that is copied, some 500 rules.
	maxCopied = 256 << 10
)

type legacyABI struct {
	namesFile            string
	level                uintptr
	nextOffset, counters int
}

func abiOf(f rules.Family) legacyABI {
	if f == rules.IPv4 {
		return legacyABI{"/proc/thread-self/net/ip_tables_names", unix.SOL_IP, 90, 96}
	}
	return legacyABI{"/proc/thread-self/net/ip6_tables_names", unix.SOL_IPV6, 142, 152}
}

// Depth says how much of the legacy tables to read.
type Depth uint8

// The depths.
const (
	// Shape is each table's size and number of rules, which costs no copy.
	Shape Depth = iota
	// Contents is the rules too.
	Contents
)

// Legacy is the flavour with tables of its own, as they were at one moment. Values are comparable.
type Legacy struct {
	// Shape is zero if there are no tables.
	Shape, contents uint64
	// Entries counts rules, and two for each chain that is not built in.
	Entries int
	// Large says that a table was too large to copy, so an edit that keeps its shape does not show.
	Large bool

	ipv4, ipv6 summary
}

// ReadLegacy reads the raw, mangle and nat tables of the calling thread's namespace.
func ReadLegacy(scope rules.Scope, depth Depth) (l Legacy, err error) {
	if l.ipv4, err = l.readFamily(scope, rules.IPv4, depth); err == nil {
		l.ipv6, err = l.readFamily(scope, rules.IPv6, depth)
	}
	if err != nil {
		return Legacy{}, fmt.Errorf("reading legacy iptables: %w", err)
	}
	return l, nil
}

// HasLegacyTable reports whether the calling thread's namespace has any legacy table of a family, even an empty one.
func HasLegacyTable(f rules.Family) bool {
	names, _ := os.ReadFile(abiOf(f).namesFile)
	return len(names) > 0
}

// tableNames lists the tables that exist. Asking for another would create it.
func tableNames(abi legacyABI) ([]string, error) {
	fd, err := unix.Open(abi.namesFile, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	var text [128]byte
	n, err := unix.Read(fd, text[:])
	if err != nil {
		return nil, err
	}
	isOther := func(name string) bool { return !slices.Contains(rules.Tables, rules.Table(name)) }
	return slices.DeleteFunc(strings.Fields(string(text[:n])), isOther), nil
}

func (l *Legacy) readFamily(scope rules.Scope, f rules.Family, depth Depth) (seen summary, err error) {
	abi := abiOf(f)
	names, err := tableNames(abi)
	if len(names) == 0 {
		return seen, err
	}
	socket, err := unix.Socket(int(f), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		// A node booted with ipv6.disable=1 lists the tables of loaded modules, though no packet passes them.
		return seen, nil
	}
	if err != nil {
		return seen, err
	}
	defer func() { _ = unix.Close(socket) }()
	for _, name := range names {
		table, err := readTable(socket, abi, name, depth)
		if err != nil {
			return seen, fmt.Errorf("table %s: %w", name, err)
		}
		large := table.size > maxCopied
		l.Shape += maphash.Bytes(seed, table.info) * uint64(f+1)
		l.contents += maphash.Bytes(seed, table.contents)
		l.Entries += table.entries
		l.Large = l.Large || large
		isNAT := name == string(rules.NAT)
		hasChain := func(chain string) bool { return bytes.Contains(table.contents, []byte(chain+"\x00")) }
		seen.hasNAT = seen.hasNAT || isNAT && table.entries > 0
		seen.occupied = seen.occupied || large && (isNAT || scope == rules.InPod) ||
			slices.ContainsFunc(markers(scope), hasChain)
	}
	return seen, nil
}

type legacyTable struct {
	info []byte
	// contents has its counters zeroed.
	contents      []byte
	size, entries int
}

func readTable(socket int, abi legacyABI, name string, depth Depth) (t legacyTable, err error) {
	get := func(option uintptr, buffer []byte) error {
		copy(buffer, name)
		size := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), abi.level, option,
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}
	// The kernel answers EAGAIN if the table's size has changed between the two calls.
	for range 10 {
		t = legacyTable{info: make([]byte, getInfoSize)}
		if err := get(soGetInfo, t.info); err != nil {
			return t, err
		}
		t.size = int(binary.NativeEndian.Uint32(t.info[getInfoSize-4:]))
		// An empty table has a policy for each of its hooks, and an end marker.
		hooks := bits.OnesCount32(binary.NativeEndian.Uint32(t.info[tableNameSize:]))
		t.entries = int(binary.NativeEndian.Uint32(t.info[getInfoSize-8:])) - hooks - 1
		if depth == Shape || t.size > maxCopied {
			return t, nil
		}
		t.contents = make([]byte, entriesHeader+t.size)
		binary.NativeEndian.PutUint32(t.contents[tableNameSize:], uint32(t.size))
		err = get(soGetEntries, t.contents)
		if !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	if err != nil {
		return t, err
	}
	for rest := t.contents[entriesHeader:]; len(rest) > 0; {
		clear(rest[abi.counters : abi.counters+16])
		rest = rest[binary.NativeEndian.Uint16(rest[abi.nextOffset:]):]
	}
	return t, nil
}

func (Legacy) name() rules.Backend { return rules.IptablesLegacy }

func (Legacy) countOf(s script) rules.WriteCount { return rules.WriteCount{LegacyEntries: s.entries} }

//nolint:unparam // The other Flavour has to ask the kernel.
func (l Legacy) quickCheck(_ rules.Scope, f rules.Family) (summary, error) {
	if f == rules.IPv4 {
		return l.ipv4, nil
	}
	return l.ipv6, nil
}

// list takes no lock, since iptables-save does not.
func (l Legacy) list(ctx context.Context, into *listing, f rules.Family) error {
	if into.scope == rules.OnHost {
		return save(ctx, l.name(), f, into, "-t", string(rules.NAT))
	}
	return save(ctx, l.name(), f, into)
}

// flushUnreadable has nothing to do, since the legacy program can read all that the kernel can hold.
func (Legacy) flushUnreadable(rules.Scope, rules.Family) error { return nil }

// dropEmpty has nothing to do, since a legacy table cannot be deleted.
func (Legacy) dropEmpty(rules.Family, []rules.Table) (uint32, error) { return 0, nil }
