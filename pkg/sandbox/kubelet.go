package sandbox

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"istio-cni/pkg/netns"
)

// kubeletNames are the process names of the kubelet, and of the programs of MicroK8s and k3s that contain one.
var kubeletNames = []string{"kubelet", "kubelite", "k3s", "k3s-server", "k3s-agent"}

// KubeletUID returns the user that the kubelet runs as, given the node's /proc.
//
// Any process can take the kubelet's name. So one in a pod never counts, and of the others, one of
// root's comes first, and then the oldest.
func KubeletUID(proc string) (uid uint32, found bool) {
	type candidate struct {
		uid     uint32
		started uint64
	}
	f := &Finder{Proc: proc}
	var candidates []candidate
	for _, pid := range f.listProcesses() {
		name, _ := os.ReadFile(f.procFile(pid, "comm"))
		if !slices.Contains(kubeletNames, strings.TrimSpace(string(name))) || f.mayBeInPod(pid) {
			continue
		}
		// The user is read last, so a process that has ended meanwhile gives none.
		if uid, ok := f.userOf(pid); ok {
			candidates = append(candidates, candidate{uid, f.startTime(pid)})
		}
	}
	if len(candidates) == 0 {
		return 0, false
	}
	return slices.MinFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(min(a.uid, 1), min(b.uid, 1)), cmp.Compare(a.started, b.started))
	}).uid, true
}

// mayBeInPod compares a process with the node's first, since the node may itself be a container or a pod.
func (f *Finder) mayBeInPod(pid int) bool {
	cgroup, err := os.ReadFile(f.procFile(pid, "cgroup"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return true
	}
	ofNode := f.owners(1)
	isAnother := func(owner string) bool { return !slices.Contains(ofNode, owner) }
	if slices.ContainsFunc(cgroupOwners(string(cgroup)), isAnother) {
		return true
	}
	network, err := netns.IDOf(f.procFile(pid, "ns/net"))
	return err == nil && !leadsTo(f.procFile(1, "ns/net"), network)
}

func (f *Finder) userOf(pid int) (uint32, bool) {
	status, _ := os.ReadFile(f.procFile(pid, "status"))
	for line := range strings.Lines(string(status)) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == "Uid:" {
			uid, err := strconv.ParseUint(fields[1], 10, 32)
			return uint32(uid), err == nil
		}
	}
	return 0, false
}
