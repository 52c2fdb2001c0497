package e2e

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	. "istio-cni/test/internal/fixture"
)

const (
	cgroupRoot     = "/sys/fs/cgroup"
	cgroupVariable = "E2E_CGROUPS"
)

func unified() bool {
	var stat unix.Statfs_t
	return unix.Statfs(cgroupRoot, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

// inCgroup gives a machine a cgroup of its own in each hierarchy, as the root of its cgroup namespace.
// The function start must start cmd.
func inCgroup(t T, cmd *exec.Cmd, start func()) {
	name := "istio-cni-e2e-" + rand.Text()
	var made []string
	for line := range strings.Lines(Read("/proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		hierarchy := strings.TrimPrefix(fields[1], "name=")
		if hierarchy == "" && !unified() {
			hierarchy = "unified"
		}
		home := filepath.Join(cgroupRoot, hierarchy, fields[2])
		if _, err := os.Stat(home); err != nil {
			continue
		}
		// Under our own cgroup our limits still apply. In version 2, one with processes has no
		// controllers to hand down.
		parent := home
		if unified() {
			parent = cgroupRoot
			delegate(t, parent)
		}
		dir := filepath.Join(parent, name)
		t.Cleanup(func() { Eventually(t, 30*time.Second, func() error { return removeCgroup(dir) }) })
		for _, d := range []string{dir, dir + "/system"} {
			Must(t, os.Mkdir(d, 0o755))
			if hierarchy == "cpuset" {
				Write(t, d+"/cpuset.cpus", Read(parent+"/cpuset.cpus"))
				Write(t, d+"/cpuset.mems", Read(parent+"/cpuset.mems"))
			}
		}
		Write(t, dir+"/cgroup.procs", "0")
		defer Write(t, home+"/cgroup.procs", "0")
		made = append(made, dir)
	}
	cmd.Env = append(cmd.Env, cgroupVariable+"="+strings.Join(made, "\n"))
	cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWCGROUP
	start()
}

// delegate hands the controllers that the kubelet needs to a version 2 cgroup's children.
func delegate(t T, dir string) {
	control := dir + "/cgroup.subtree_control"
	for _, name := range strings.Fields(Read(dir + "/cgroup.controllers")) {
		needed := slices.Contains([]string{"cpu", "cpuset", "hugetlb", "memory", "pids"}, name)
		if needed && !slices.Contains(strings.Fields(Read(control)), name) {
			Eventually(t, 5*time.Second, func() error { return os.WriteFile(control, []byte("+"+name), 0) })
			t.Cleanup(func() { _ = os.WriteFile(control, []byte("-"+name), 0) })
		}
	}
}

func removeCgroup(dir string) (err error) {
	// A frozen process does not die until it thaws.
	if _, err := os.Stat(dir + "/freezer.state"); err == nil {
		_ = os.WriteFile(dir+"/freezer.state", []byte("THAWED"), 0)
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	if failure := os.Remove(dir); !errors.Is(failure, fs.ErrNotExist) {
		err = errors.Join(err, failure)
	}
	return err
}

// mountSys shows the node its own links and its own cgroups, and no others.
func mountSys(t T) {
	const stage = "/run/cgroups"
	Must(t, os.Mkdir(stage, 0o755))
	if !unified() {
		Must(t, unix.Mount("tmpfs", stage, "tmpfs", 0, "mode=755"))
	}
	for dir := range strings.SplitSeq(os.Getenv(cgroupVariable), "\n") {
		Write(t, dir+"/system/cgroup.procs", "1")
		Write(t, dir+"/system/cgroup.procs", "0")
		target := stage
		if unified() {
			delegate(t, dir)
		} else {
			target = filepath.Join(stage, strings.Split(dir, "/")[4])
			Must(t, os.Mkdir(target, 0o755))
		}
		Must(t, unix.Mount(dir, target, "", unix.MS_BIND, ""))
	}
	Must(t, unix.Unmount("/sys", unix.MNT_DETACH))
	Must(t, unix.Mount("sysfs", "/sys", "sysfs", 0, ""))
	Must(t, unix.Mount(stage, cgroupRoot, "", unix.MS_MOVE, ""))
}
