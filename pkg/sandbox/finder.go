package sandbox

import (
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"istio-cni/pkg/netns"
	"istio-cni/pkg/redirect"
	"istio-cni/pkg/settings"
)

// hostMounts is where the runtime binds namespaces, as the host names it.
const hostMounts = "/var/run/netns"

// A Finder finds network namespaces on the host. It is safe for concurrent use.
type Finder struct {
	// Proc is the host's /proc, and Mounts its directory of bound namespaces.
	Proc, Mounts string
	// NoProc says that Proc is not mounted, so that there can be no search.
	NoProc bool
	// Forbidden reports the namespaces that no pod's rules may go into: the host's and the agent's.
	Forbidden func(netns.ID) bool

	mu   sync.Mutex
	last *scan
	// waiting holds the UIDs of the pods that need the next scan.
	waiting []string
	wanted  chan struct{}
}

// NewFinder returns a finder that looks through the DaemonSet's mounts. host is nil if there is no way to it.
func NewFinder(own, host *netns.NS) *Finder {
	return &Finder{
		Proc:      settings.HostProc,
		Mounts:    settings.HostNetns,
		NoProc:    host == nil,
		Forbidden: func(id netns.ID) bool { return id == own.ID || host != nil && id == host.ID },
		wanted:    make(chan struct{}, 1),
	}
}

func isProcessPath(hostPath string) bool { return strings.HasPrefix(hostPath, "/proc/") }

// localPaths returns the paths by which our mounts may show a path of the host's.
func (f *Finder) localPaths(hostPath string) []string {
	switch {
	case !filepath.IsAbs(hostPath):
		return nil
	case isProcessPath(hostPath):
		return []string{filepath.Join(f.Proc, strings.TrimPrefix(hostPath, "/proc/"))}
	}
	// /var/run is a link to /run, which would lead into our own container.
	throughInit := filepath.Join(f.Proc, "1/root", strings.Replace(hostPath, "/var/run/", "/run/", 1))
	return []string{filepath.Join(f.Mounts, filepath.Base(hostPath)), throughInit}
}

// pathTo returns our path for a path of the host's, or "" unless it leads to that namespace.
func (f *Finder) pathTo(hostPath string, id netns.ID) string {
	for _, path := range f.localPaths(hostPath) {
		if leadsTo(path, id) {
			return path
		}
	}
	return ""
}

// open returns nil unless our path leads to that namespace, and a pod may have it.
func (f *Finder) open(path string, id netns.ID) *netns.NS {
	ns, err := netns.Open(path)
	if err != nil {
		return nil
	}
	if ns.ID != id || f.Forbidden(id) {
		ns.Close()
		return nil
	}
	return ns
}

// Open opens a pod's namespace by its path on the host.
func (f *Finder) Open(hostPath string) (*netns.NS, error) {
	for _, path := range f.localPaths(hostPath) {
		id, _ := netns.IDOf(path)
		if ns := f.open(path, id); ns != nil {
			return ns, nil
		}
	}
	return nil, fmt.Errorf("the agent cannot open %s; set cniNetnsDir to its directory", hostPath)
}

// IsHostNetwork reports whether a path of the host's leads to the host's own namespace. CRI-O makes such a path
// for each pod on the host's network.
func (f *Finder) IsHostNetwork(hostPath string) bool {
	return slices.ContainsFunc(f.localPaths(hostPath), func(path string) bool {
		id, err := netns.IDOf(path)
		return err == nil && f.Forbidden(id)
	})
}

// Each calls visit once with every pod's namespace that has a process or a mount.
func (f *Finder) Each(visit func(*netns.NS)) {
	found := f.scanNow()
	paths := maps.Clone(found.mounts)
	for id, pids := range found.pids {
		paths[id] = found.hostPath(process{pids[0], id})
	}
	for id, hostPath := range paths {
		if ns := f.open(f.pathTo(hostPath, id), id); ns != nil {
			visit(ns)
			ns.Close()
		}
	}
}

// addressesAt returns nothing if the path no longer leads to that namespace.
func (f *Finder) addressesAt(path string, id netns.ID) (addrs []netip.Addr, ok bool) {
	ns := f.open(path, id)
	if ns == nil {
		return nil, false
	}
	defer ns.Close()
	addrs, err := (&redirect.Pod{NS: ns}).Addresses()
	return addrs, err == nil
}
