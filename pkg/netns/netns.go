// Package netns holds network namespaces by descriptor and runs code inside them.
package netns

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// threadPath is right even where /proc is of another PID namespace, which netns.Get and netns.New are not.
const threadPath = "/proc/thread-self/ns/net"

// ID identifies a namespace while somebody holds it. The kernel reuses the numbers afterwards.
type ID struct {
	Dev uint64 `json:"dev"`
	Ino uint64 `json:"ino"`
}

// IDOf identifies the namespace at path without holding it.
func IDOf(path string) (ID, error) {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return ID{}, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	return ID{st.Dev, st.Ino}, nil
}

// NS keeps a network namespace alive until it is closed. Using a closed NS is an error, never a
// use of whichever file got the descriptor's number next.
type NS struct {
	ID   ID
	file *os.File
}

// Open opens the network namespace at path.
func Open(path string) (*NS, error) {
	// Without O_NONBLOCK, a FIFO at the path would hang the open.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return FromFD(fd, path)
}

// FromFD takes ownership of fd, even when it fails.
func FromFD(fd int, name string) (*NS, error) {
	var st unix.Stat_t
	if !isNetwork(fd) || unix.Fstat(fd, &st) != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("%s is not a network namespace", name)
	}
	return &NS{ID{st.Dev, st.Ino}, os.NewFile(uintptr(fd), name)}, nil
}

// isNetwork asks the file system first, since another kind of file could take the ioctl for anything.
func isNetwork(fd int) bool {
	var fs unix.Statfs_t
	if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.NSFS_MAGIC {
		return false
	}
	kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE)
	return err == nil && kind == unix.CLONE_NEWNET
}

// Current opens the calling thread's network namespace.
func Current() (*NS, error) { return Open(threadPath) }

// New creates an empty network namespace.
func New() (ns *NS, err error) {
	unshare := func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) }
	err = away(unshare, func() (err error) {
		ns, err = Current()
		return err
	})
	return ns, err
}

// Close lets go of the namespace. A nil NS is allowed.
func (ns *NS) Close() {
	if ns != nil {
		_ = ns.file.Close()
	}
}

// Control calls f with the descriptor, which stays open until f returns.
func (ns *NS) Control(f func(fd int) error) error {
	raw, err := ns.file.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	if err := raw.Control(func(fd uintptr) { inner = f(int(fd)) }); err != nil {
		return fmt.Errorf("%s: %w", ns.file.Name(), os.ErrClosed)
	}
	return inner
}

// Do runs f inside the namespace. Sockets that f opens and programs that it starts belong to the
// namespace; goroutines that it starts do not.
func (ns *NS) Do(f func() error) error { return away(ns.enter, f) }

func (ns *NS) enter() error {
	return ns.Control(func(fd int) error { return os.NewSyscallError("setns", netns.Set(netns.NsHandle(fd))) })
}

func away(leave, f func() error) error {
	runtime.LockOSThread()
	home, err := netns.GetFromPath(threadPath)
	if err == nil {
		defer func() { _ = home.Close() }()
		err = leave()
	}
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("entering a network namespace: %w", err)
	}
	defer func() {
		// A thread stranded in one pod would write the next pod's rules there.
		if err := netns.Set(home); err != nil {
			panic(fmt.Errorf("leaving a network namespace: %w", err))
		}
		runtime.UnlockOSThread()
	}()
	return f()
}

// InOtherUserNamespace reports whether the namespace belongs to a user namespace other than ours,
// as that of a pod with hostUsers: false does.
func (ns *NS) InOtherUserNamespace() bool {
	var owner unix.Stat_t
	err := ns.Control(func(fd int) error {
		user, err := unix.IoctlRetInt(fd, unix.NS_GET_USERNS)
		if err != nil {
			return err
		}
		return errors.Join(unix.Fstat(user, &owner), unix.Close(user))
	})
	ours, statErr := IDOf("/proc/self/ns/user")
	return err == nil && statErr == nil && ours != ID{owner.Dev, owner.Ino}
}
