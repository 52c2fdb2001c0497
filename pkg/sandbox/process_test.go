package sandbox

import (
	"slices"
	"strings"
	"testing"
)

// Whatever stands around a pod's part of the path, its UID is found, and nothing is made up.
func FuzzCgroupOwners(f *testing.F) {
	const uid = "0a1b2c3d-0000-4000-8000-00000000abcd"
	f.Add("/kubepods/burstable/", "/"+strings.Repeat("a", 64), false)
	f.Add("/system.slice/kubepods-besteffort-", ".slice:cri-containerd:abc", true)
	f.Add("/kubepods/pod"+strings.Repeat("f", 32)+"/../", "", false)
	f.Fuzz(func(t *testing.T, before, after string, systemd bool) {
		file := "0::" + strings.ReplaceAll(before, "\n", "") + "/pod" + uid + "/" + after
		if systemd {
			file = strings.ReplaceAll(file, uid, strings.ReplaceAll(uid, "-", "_"))
		}
		owners := cgroupOwners(file)
		withDashes := strings.ReplaceAll(file, "_", "-")
		invented := slices.ContainsFunc(owners, func(owner string) bool {
			return len(owner) < 32 || !strings.Contains(withDashes, owner)
		})
		if invented || !slices.Contains(owners, uid) {
			t.Fatalf("%q has the owners %q", file, owners)
		}
	})
}
