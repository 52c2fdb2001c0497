package ipt

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"istio-cni/pkg/rules"
)

func TestFindingIptablesUnderEachSystemsNames(t *testing.T) {
	plain := []string{"iptables", "ip6tables-restore"}
	debian := append([]string{"ip6tables-nft-restore", "ip6tables-legacy-restore"}, plain...)
	for system, c := range map[string]struct {
		programs             []string
		version, nft, legacy string
	}{
		"Debian":   {debian, "v1.8.9 (nf_tables)", "ip6tables-nft-restore", "ip6tables-legacy-restore"},
		"RHEL 8":   {plain, "v1.8.4 (nf_tables)", "ip6tables-restore", ""},
		"CentOS 7": {plain, "v1.4.21", "", "ip6tables-restore"},
		"none":     {},
	} {
		dir := t.TempDir()
		t.Setenv("PATH", dir)
		for _, name := range c.programs {
			if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\necho '"+c.version+"'\n"), 0o755); err != nil {
				t.Fatal(err)
			}
		}
		for flavour, want := range map[rules.Backend]string{rules.IptablesNft: c.nft, rules.IptablesLegacy: c.legacy} {
			path, err := Find(t.Context(), flavour, rules.IPv6, "-restore")
			saysWhatToDo := err != nil && strings.Contains(err.Error(), "install iptables")
			if strings.TrimPrefix(path, dir+"/") != want || saysWhatToDo != (want == "") {
				t.Errorf("%s, %s: got %q, %v; want %q", system, flavour, path, err, want)
			}
		}
	}
}
