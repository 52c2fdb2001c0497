package install

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const usualConfDir = "/etc/cni/net.d"

// A platform is a value of the chart's global.platform, and where it keeps CNI files on the host.
type platform struct{ name, confDir, binDir string }

var platforms = []platform{
	{"k3s", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/var/lib/rancher/k3s/data/cni"},
	{"k3d", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/bin"},
	{"microk8s", "/var/snap/microk8s/current/args/cni-network", "/var/snap/microk8s/current/opt/cni/bin"},
	{"gke", usualConfDir, "/home/kubernetes/bin"},
}

// advice names the setting, and the file in the platform's directory that suggests it.
func (p platform) advice(dir, file string) string {
	return fmt.Sprintf("global.platform=%s (the node has %s)", p.name, filepath.Join(dir, filepath.Base(file)))
}

// platformsWithConfigs names the platforms that have a network config in a directory other than ours.
func (i *Installer) platformsWithConfigs() (advice []string) {
	ours, _ := os.Stat(i.set.ConfDir)
	for _, p := range platforms {
		if p.confDir == usualConfDir {
			continue // it says nothing about the platform
		}
		dir := i.mounts.hostRoot + p.confDir
		theirs, _ := os.Stat(dir)
		files, _ := configFiles(dir)
		if len(files) > 0 && !os.SameFile(ours, theirs) {
			advice = append(advice, p.advice(p.confDir, files[0]))
		}
	}
	return advice
}

// platformsWithBinary names the platforms whose directory of plugins holds this one.
func (i *Installer) platformsWithBinary(name string) (advice []string) {
	for _, p := range platforms {
		if _, err := os.Lstat(filepath.Join(i.mounts.hostRoot, p.binDir, name)); err == nil {
			advice = append(advice, p.advice(p.binDir, name))
		}
	}
	return advice
}

func (i *Installer) directoryAdvice() string {
	if advice := i.platformsWithConfigs(); len(advice) > 0 {
		return "This looks like the wrong directory: set " + strings.Join(advice, " or ")
	}
	return "If pods already have a network, this is the wrong directory: " +
		"set global.platform (k3s, k3d, microk8s, openshift) or cniConfDir"
}
