package sandbox

import (
	"cmp"
	"context"
	"iter"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"istio-cni/pkg/netns"
)

const (
	// scanLife is how long a scan serves a search that is being repeated.
	scanLife = 4 * time.Second
	// scanRest is the least pause between scans, in which more pods can join the next one.
	scanRest = 20 * time.Millisecond
)

// A scan holds the processes that are outside the host's namespace. It costs one stat for each
// process. Addresses and cgroups cost more, so they are read only when a search needs them.
type scan struct {
	began, finished time.Time
	// pids are in rising order, and never change.
	pids map[netns.ID][]int
	// mounts holds the host's path of each bound namespace.
	mounts map[netns.ID]string

	mu    sync.Mutex
	addrs map[netns.ID][]netip.Addr
}

// Scan lists the node's processes now.
func (f *Finder) Scan() { f.scanNow() }

func (f *Finder) scanNow() *scan {
	s := &scan{began: time.Now(), pids: map[netns.ID][]int{}, addrs: map[netns.ID][]netip.Addr{}}
	for _, pid := range f.listProcesses() {
		id, err := netns.IDOf(f.procFile(pid, "ns/net"))
		if err == nil && !f.Forbidden(id) {
			s.pids[id] = append(s.pids[id], pid)
		}
	}
	s.mounts = f.listMounts()
	s.finished = time.Now()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.last = s
	return s
}

func (f *Finder) listProcesses() (pids []int) {
	entries, _ := os.ReadDir(f.Proc)
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return pids
}

// listMounts also lists plain files, whose ids no namespace has.
func (f *Finder) listMounts() map[netns.ID]string {
	mounts := map[netns.ID]string{}
	entries, _ := os.ReadDir(f.Mounts)
	for _, entry := range entries {
		hostPath := hostMounts + "/" + entry.Name()
		for _, path := range f.localPaths(hostPath) {
			if id, err := netns.IDOf(path); err == nil {
				mounts[id] = hostPath
			}
		}
	}
	return mounts
}

// hostPath prefers the runtime's mount, which outlasts the pod's processes. Under CRI-O a pod has none
// between two containers.
func (s *scan) hostPath(found process) string { return cmp.Or(s.mounts[found.ns], found.hostPath()) }

func (f *Finder) lastScan() *scan {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.last
}

// scanSince returns a recent scan that began after that time. If there is none it returns nil, and the pod
// waits for the next.
func (f *Finder) scanSince(since time.Time, uid string) *scan {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last != nil && f.last.began.After(since) && time.Since(f.last.finished) < scanLife {
		return f.last
	}
	if !slices.Contains(f.waiting, uid) {
		f.waiting = append(f.waiting, uid)
	}
	select {
	case f.wanted <- struct{}{}:
	default:
	}
	return nil
}

// Scans makes the scans that searches ask for, until ctx is done. Pods that ask together share one. After each
// it yields their UIDs, since they must call Locate again.
func (f *Finder) Scans(ctx context.Context) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-f.wanted:
			}
			f.mu.Lock()
			waiting := f.waiting
			f.waiting = nil
			f.mu.Unlock()
			if len(waiting) == 0 {
				continue
			}

			s := f.scanNow()
			if !yield(waiting) {
				return
			}
			// Resting for as long as it worked keeps scanning to half a core.
			select {
			case <-ctx.Done():
			case <-time.After(max(scanRest, s.finished.Sub(s.began))):
			}
		}
	}
}

// addresses reads a namespace's addresses once for each scan, through any of its processes that still runs.
func (f *Finder) addresses(s *scan, id netns.ID) []netip.Addr {
	s.mu.Lock()
	defer s.mu.Unlock()
	if addrs, known := s.addrs[id]; known {
		return addrs
	}
	s.addrs[id] = nil
	for _, pid := range s.pids[id] {
		if addrs, ok := f.addressesAt(f.procFile(pid, "ns/net"), id); ok {
			s.addrs[id] = addrs
			break
		}
	}
	return s.addrs[id]
}
