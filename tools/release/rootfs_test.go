package main

import (
	"cmp"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// The pinned packages are real here. The test needs root, and takes a network namespace of its own.
func TestTheImagesIptablesNeedsNothingOutsideIt(t *testing.T) {
	t.Chdir("../..")
	r := &release{pins: cmp.Or(os.Getenv("PINS"), "tools/debian.pins")}
	debs, err := r.packages(platform{"linux", runtime.GOARCH})
	must(t, err)
	layer, err := r.debianLayer(debs).tar()
	must(t, err)
	root := t.TempDir()
	write(t, root+"/layer.tar", string(layer))
	run(t, "tar", "-x", "-f", root+"/layer.tar", "-C", root)

	const rules = "*nat\n-A OUTPUT -p tcp -m owner ! --uid-owner 1337 -j REDIRECT --to-ports 15001\nCOMMIT\n"
	for _, program := range []string{"iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"} {
		cmd := exec.CommandContext(t.Context(), "/usr/sbin/"+program+"-restore", "--test")
		cmd.Dir, cmd.Stdin = "/", strings.NewReader(rules)
		cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: root, Cloneflags: syscall.CLONE_NEWNET}
		printed, err := cmd.CombinedOutput()
		if err != nil {
			t.Errorf("%s-restore: %v: %s", program, err, printed)
		}
	}

	records, err := output("dpkg-query", "--admindir", root+"/var/lib/dpkg", "--show")
	must(t, err)
	for _, d := range debs {
		wantText(t, "dpkg's list", records, d.version)
		// Each package's licence is there, whether it is a file or a link to another package's.
		read(t, root+"/usr/share/doc/"+d.name+"/copyright")
	}
	wantText(t, "os-release", read(t, root+"/etc/os-release"), "ID=debian")
}
