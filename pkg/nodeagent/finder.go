package nodeagent

import (
	"bytes"
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"istio-cni/internal/kernel/netns"
	"istio-cni/internal/node/kube"
	"istio-cni/internal/pure/settings"
)

// A finder finds sandboxes on the host.
type finder struct {
	// proc is the host's /proc, and mounts its directory of bound namespaces.
	proc, mounts string
	forbidden    func(netns.ID) bool

	mu      sync.Mutex
	scanned time.Time
	// byOwner holds the processes outside the host's namespace, by each pod UID and container id in their cgroups.
	byOwner map[string][]process
}

type process struct {
	pid string
	ns  netns.ID
}

// A pod's UID has underscores under systemd, and no dashes if the pod is static.
var cgroupOwner = regexp.MustCompile(`pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b|\b([0-9a-f]{64})\b`)

// cgroupOwners returns the pod UIDs and container ids in a cgroup file. A nested cluster puts two
// pods in one path, and some runtimes none.
func cgroupOwners(file string) (owners []string) {
	var last string
	for line := range strings.Lines(file) {
		// Each hierarchy of cgroup v1 repeats the path.
		if parts := strings.SplitN(line, ":", 3); len(parts) == 3 && parts[2] != last {
			last = parts[2]
			for _, match := range cgroupOwner.FindAllStringSubmatch(last, -1) {
				if owner := strings.ReplaceAll(match[1], "_", "-") + match[2]; !slices.Contains(owners, owner) {
					owners = append(owners, owner)
				}
			}
		}
	}
	return owners
}

func (f *finder) owners(pid string) []string {
	file, _ := os.ReadFile(filepath.Join(f.proc, pid, "cgroup"))
	return cgroupOwners(string(file))
}

// scan returns an index that is no older than notBefore. Nobody changes an index once it is made.
func (f *finder) scan(notBefore time.Time) map[string][]process {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.scanned.After(notBefore) {
		return f.byOwner
	}
	f.scanned, f.byOwner = time.Now(), map[string][]process{}
	entries, _ := os.ReadDir(f.proc)
	for _, entry := range entries {
		pid := entry.Name()
		if pid[0] < '0' || pid[0] > '9' {
			continue
		}
		if id, err := netns.IDOf(filepath.Join(f.proc, pid, "ns/net")); err == nil && !f.forbidden(id) {
			for _, owner := range f.owners(pid) {
				f.byOwner[owner] = append(f.byOwner[owner], process{pid, id})
			}
		}
	}
	return f.byOwner
}

// startTime is field 22 of stat, counted from the end of the name, which may hold anything.
func (f *finder) startTime(pid string) uint64 {
	stat, _ := os.ReadFile(filepath.Join(f.proc, pid, "stat"))
	if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) >= 20 {
		if ticks, err := strconv.ParseUint(string(fields[19]), 10, 64); err == nil {
			return ticks
		}
	}
	return ^uint64(0)
}

// byProcess returns the namespace of the oldest process that is in the pod's cgroup and has one of
// its addresses. Neither is enough alone: processes visit other pods, and a pod can take any address.
func (f *finder) byProcess(obj *kube.Pod, notBefore time.Time, free func(netns.ID) bool) *sandbox {
	names := []string{obj.Mesh().RuntimeUID()}
	for _, c := range slices.Concat(obj.Status.InitContainers, obj.Status.Containers) {
		if _, id, ok := strings.Cut(c.ContainerID, "://"); ok {
			names = append(names, id)
		}
	}
	var candidates []process
	index, started := f.scan(notBefore), map[string]uint64{}
	for _, name := range names {
		for _, p := range index[name] {
			candidates, started[p.pid] = append(candidates, p), f.startTime(p.pid)
		}
	}
	slices.SortFunc(candidates, func(a, b process) int { return cmp.Compare(started[a.pid], started[b.pid]) })
	for _, p := range candidates {
		// The pid may be another process's by now.
		s := f.open(filepath.Join(f.proc, p.pid, "ns/net"), obj.IPs(), func(id netns.ID) bool {
			return id == p.ns && free(id) && slices.ContainsFunc(f.owners(p.pid), func(o string) bool { return slices.Contains(names, o) })
		})
		if s != nil {
			return s
		}
	}
	return nil
}

// byMount returns a bound namespace that has one of the addresses, and no process of any pod.
func (f *finder) byMount(ips []netip.Addr, free func(netns.ID) bool) *sandbox {
	inUse := map[netns.ID]bool{}
	for _, processes := range f.scan(time.Now().Add(-sweepInterval)) {
		for _, p := range processes {
			inUse[p.ns] = true
		}
	}
	entries, _ := os.ReadDir(f.mounts)
	for _, entry := range entries {
		if s := f.open(filepath.Join(f.mounts, entry.Name()), ips, func(id netns.ID) bool { return !inUse[id] && free(id) }); s != nil {
			s.Path = "/var/run/netns/" + entry.Name()
			return s
		}
	}
	return nil
}

func (f *finder) open(path string, ips []netip.Addr, accept func(netns.ID) bool) *sandbox {
	ns := f.openIf(path, accept)
	if ns == nil {
		return nil
	}
	s, err := openSandbox(ns)
	if err == nil && len(common(ips, s.addrs)) > 0 {
		return s
	}
	s.close()
	return nil
}

func (f *finder) openIf(path string, accept func(netns.ID) bool) *netns.NS {
	ns, err := netns.Open(path)
	if err == nil && !f.forbidden(ns.ID) && accept(ns.ID) {
		return ns
	}
	ns.Close()
	return nil
}

// byPath opens a namespace by its path on the host, through whichever of our mounts shows it.
func (f *finder) byPath(path string, accept func(netns.ID) bool) *netns.NS {
	if !filepath.IsAbs(path) {
		return nil
	}
	// /var/run is a link to /run, which would lead into our own container.
	candidates := []string{filepath.Join(f.mounts, filepath.Base(path)), settings.HostRoot + strings.Replace(path, "/var/run/", "/run/", 1)}
	if rest, ok := strings.CutPrefix(path, "/proc/"); ok {
		candidates = []string{filepath.Join(f.proc, rest)}
	}
	for _, candidate := range candidates {
		if ns := f.openIf(candidate, accept); ns != nil {
			return ns
		}
	}
	return nil
}
