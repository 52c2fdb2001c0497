package sandbox

import (
	"bytes"
	"cmp"
	"math"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"istio-cni/pkg/netns"
)

type process struct {
	pid int
	ns  netns.ID
}

func (p process) hostPath() string { return "/proc/" + strconv.Itoa(p.pid) + "/ns/net" }

func (f *Finder) procFile(pid int, name string) string {
	return f.Proc + "/" + strconv.Itoa(pid) + "/" + name
}

// byProcess returns a process that is in the pod's cgroup and has one of its addresses. Neither is
// enough alone: processes visit other pods, and a pod can take any address. If there are such
// processes in several namespaces, the oldest is the sandbox's own.
func (f *Finder) byProcess(s *scan, ips []netip.Addr, names []string, mayTake func(netns.ID) bool) (process, bool) {
	var candidates []process
	for id := range s.pids {
		if !mayTake(id) || !overlap(ips, f.addresses(s, id)) {
			continue
		}
		if found, ok := f.inNamespace(s, id, names); ok {
			candidates = append(candidates, found)
		}
	}
	if len(candidates) == 0 {
		return process{}, false
	}
	return slices.MinFunc(candidates, func(a, b process) int {
		return cmp.Or(cmp.Compare(f.startTime(a.pid), f.startTime(b.pid)), cmp.Compare(a.pid, b.pid))
	}), true
}

// inNamespace returns a process that is in the namespace now, and in a cgroup with one of the names.
func (f *Finder) inNamespace(s *scan, id netns.ID, names []string) (process, bool) {
	isNamed := func(owner string) bool { return slices.Contains(names, owner) }
	for _, pid := range s.pids[id] {
		// The pid may be another process's by now.
		if slices.ContainsFunc(f.owners(pid), isNamed) && leadsTo(f.procFile(pid, "ns/net"), id) {
			return process{pid, id}, true
		}
	}
	return process{}, false
}

func (f *Finder) hasPodProcess(s *scan, id netns.ID) bool {
	return slices.ContainsFunc(s.pids[id], func(pid int) bool { return len(f.owners(pid)) > 0 })
}

func (f *Finder) owners(pid int) []string {
	file, _ := os.ReadFile(f.procFile(pid, "cgroup"))
	return cgroupOwners(string(file))
}

// A pod's UID has underscores under systemd, and no dashes if the pod is static.
var cgroupOwner = regexp.MustCompile(
	`pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b|\b([0-9a-f]{64})\b`)

// cgroupOwners returns the pod UIDs and container ids in a cgroup file. A nested cluster puts two
// pods in one path, and some runtimes none.
func cgroupOwners(file string) (owners []string) {
	var lastPath string
	for line := range strings.Lines(file) {
		parts := strings.SplitN(line, ":", 3)
		// Each hierarchy of cgroup v1 repeats the path.
		if len(parts) != 3 || parts[2] == lastPath {
			continue
		}
		lastPath = parts[2]
		for _, match := range cgroupOwner.FindAllStringSubmatch(lastPath, -1) {
			podUID, containerID := strings.ReplaceAll(match[1], "_", "-"), match[2]
			owner := cmp.Or(podUID, containerID)
			if !slices.Contains(owners, owner) {
				owners = append(owners, owner)
			}
		}
	}
	return owners
}

// startTime is field 22 of stat, counted from the end of the name, which may hold anything.
func (f *Finder) startTime(pid int) uint64 {
	const fieldAfterName = 19
	stat, _ := os.ReadFile(f.procFile(pid, "stat"))
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= fieldAfterName {
		return math.MaxUint64
	}
	ticks, err := strconv.ParseUint(string(fields[fieldAfterName]), 10, 64)
	if err != nil {
		return math.MaxUint64
	}
	return ticks
}
