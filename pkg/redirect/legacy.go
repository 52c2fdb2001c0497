package redirect

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Legacy iptables has no generation counter. Reading its tables as the kernel stores them shows,
// without starting a program, whether they have changed and whether they hold Istio's chains.
// The sizes and offsets are those of ip_tables.h and ip6_tables.h on 64-bit machines.
const (
	soGetInfo     = 64
	soGetEntries  = 65
	getInfoSize   = 84 // struct ipt_getinfo, which ends with the table's entry count and size
	entriesHeader = 40 // struct ipt_get_entries
	tableNameSize = 32
)

// legacyTables returns the raw, mangle and nat tables of the calling thread's namespace, with their
// counters zeroed, and whether any holds a rule. It asks only for tables that exist, since asking
// creates one.
func legacyTables(f family) (all []byte, inUse bool, err error) {
	names, err := os.ReadFile("/proc/thread-self/net/" + pick(f, "ip", "ip6") + "_tables_names")
	if len(names) == 0 {
		return nil, false, choose(errors.Is(err, fs.ErrNotExist), nil, err)
	}
	socket, err := unix.Socket(pick(f, unix.AF_INET, unix.AF_INET6), unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return nil, false, fmt.Errorf("reading legacy iptables: %w", err)
	}
	defer func() { _ = unix.Close(socket) }()
	for name := range strings.FieldsSeq(string(names)) {
		if !slices.Contains(iptablesTables, name) {
			continue
		}
		table, err := consistent(func() (legacyTable, error) { return readLegacyTable(socket, f, name) })
		if err != nil {
			return nil, false, fmt.Errorf("reading legacy iptables table %s: %w", name, err)
		}
		all, inUse = append(all, table.entries...), inUse || table.rules > 0
	}
	return all, inUse, nil
}

type legacyTable struct {
	entries []byte
	rules   int
}

func readLegacyTable(socket int, f family, table string) (legacyTable, error) {
	get := func(option uintptr, buffer []byte) error {
		copy(buffer, table)
		size := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), pick[uintptr](f, unix.SOL_IP, unix.SOL_IPV6), option,
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
		return choose[error](errno == 0, nil, errno)
	}
	info := make([]byte, getInfoSize)
	if err := get(soGetInfo, info); err != nil {
		return legacyTable{}, err
	}
	size := info[getInfoSize-4:]
	buffer := make([]byte, entriesHeader+binary.NativeEndian.Uint32(size))
	copy(buffer[tableNameSize:], size)
	if err := get(soGetEntries, buffer); err != nil {
		return legacyTable{}, err
	}
	nextOffset, counters := pick(f, 90, 142), pick(f, 96, 152)
	for entry := buffer[entriesHeader:]; len(entry) > 0; entry = entry[binary.NativeEndian.Uint16(entry[nextOffset:]):] {
		clear(entry[counters : counters+16])
	}
	// An empty table has a policy for each of its hooks, and an end marker.
	hooks, count := binary.NativeEndian.Uint32(info[tableNameSize:]), binary.NativeEndian.Uint32(info[getInfoSize-8:])
	return legacyTable{buffer, int(count) - bits.OnesCount32(hooks) - 1}, nil
}
