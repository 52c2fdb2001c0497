package main

import (
	"archive/tar"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

// rootFS returns the image's files as a tar file.
func rootFS(bin string) ([]byte, error) {
	a := newArchive()
	a.copy(filepath.Join(bin, "install-cni"), "/usr/local/bin/install-cni", 0o755)
	a.copy(filepath.Join(bin, "istio-cni"), "/opt/cni/bin/istio-cni", 0o755)

	// iptables must know every extension, or it cannot list the rules of the pod or the node.
	extensions, _ := filepath.Glob("/usr/lib/*/xtables/*.so")
	if len(extensions) == 0 {
		return nil, errors.New("the image takes iptables from this machine, which needs Debian's or Ubuntu's package of it")
	}
	programs := []string{"/usr/sbin/xtables-legacy-multi", "/usr/sbin/xtables-nft-multi"}
	listing, err := exec.Command("ldd", append(programs, extensions...)...).Output()
	if err != nil {
		return nil, fmt.Errorf("listing the libraries of iptables: %w", err)
	}
	// ldd names each file that it was given, and then the file's libraries.
	for _, path := range regexp.MustCompile(`/[^\s:]+`).FindAllString(string(listing), -1) {
		a.copy(path, path, 0o755)
	}
	for _, flavour := range []string{"legacy", "nft"} {
		for _, pattern := range []string{"iptables-*", "iptables-*-save", "iptables-*-restore", "ip6tables-*", "ip6tables-*-save", "ip6tables-*-restore"} {
			a.add(tar.Header{Typeflag: tar.TypeSymlink, Name: "/usr/sbin/" + strings.Replace(pattern, "*", flavour, 1), Linkname: "xtables-" + flavour + "-multi"}, nil)
		}
	}
	for _, name := range []string{"iptables", "libc6", "libmnl0", "libnftnl11"} {
		notices, _ := filepath.Glob("/usr/share/doc/" + name + "/copyright")
		for _, notice := range notices {
			a.copy(notice, notice, 0o644)
		}
	}
	a.add(tar.Header{Typeflag: tar.TypeDir, Name: "/run", Mode: 0o755}, nil)
	a.add(tar.Header{Typeflag: tar.TypeSymlink, Name: "/var/run", Linkname: "../run"}, nil)
	return a.finish()
}
