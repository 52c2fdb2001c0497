package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"istio-cni/internal/pure/settings"
	"istio-cni/pkg/agentapi"
)

// platforms lists where each value of the chart's global.platform keeps CNI files on the host.
var platforms = []struct{ name, confDir, binDir string }{
	{"k3s", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/var/lib/rancher/k3s/data/cni"},
	{"k3d", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/bin"},
	{"microk8s", "/var/snap/microk8s/current/args/cni-network", "/var/snap/microk8s/current/opt/cni/bin"},
	{"gke", "/etc/cni/net.d", "/home/kubernetes/bin"},
}

// platformsHolding returns advice that names the platforms whose directories hold what we miss.
func platformsHolding(holds func(confDir, binDir string) (found string)) (advice []string) {
	for _, p := range platforms {
		if found := holds(settings.HostRoot+p.confDir, settings.HostRoot+p.binDir); found != "" {
			advice = append(advice, fmt.Sprintf("global.platform=%s (the node has %s)", p.name, strings.TrimPrefix(found, settings.HostRoot)))
		}
	}
	return advice
}

// otherConfigs names the platforms that have a network config in a directory other than ours.
func (i *Installer) otherConfigs() []string {
	ours, _ := os.Stat(i.set.ConfDir)
	return platformsHolding(func(confDir, _ string) string {
		theirs, _ := os.Stat(confDir)
		// The usual directory says nothing about the platform.
		if files, _ := configFiles(confDir); len(files) > 0 && !os.SameFile(ours, theirs) && confDir != settings.HostRoot+"/etc/cni/net.d" {
			return files[0]
		}
		return ""
	})
}

func (i *Installer) directoryAdvice() string {
	if advice := i.otherConfigs(); len(advice) > 0 {
		return "This looks like the wrong directory: set " + strings.Join(advice, " or ")
	}
	return "If pods already have a network, this is the wrong directory: set global.platform (k3s, k3d, microk8s, openshift) or cniConfDir"
}

// Inspect looks at the host's files as the runtime would, and returns what is wrong with them.
func (i *Installer) Inspect() (findings []agentapi.Finding) {
	add := func(check, fix, format string, args ...any) {
		findings = append(findings, agentapi.Finding{Check: check, Problem: fmt.Sprintf(format, args...), Fix: fix})
	}
	files, _ := configFiles(i.set.ConfDir)
	home, err := i.State()
	if err != nil {
		add("install", "Remove that cause; the agent then installs by itself.", "The plugin is not installed: %v", err)
	}
	if !i.set.Chained {
		return findings
	}
	if advice := i.otherConfigs(); len(advice) > 0 {
		add("directories", "Set "+strings.Join(advice, " or ")+".", "The node has a network config outside the directory that the agent was given.")
	}
	if renamed, _ := filepath.Glob(filepath.Join(i.set.ConfDir, "*.cilium_bak")); len(renamed) > 0 && !i.set.DropIn {
		add("cilium-exclusive", "Set cni.exclusive=false in Cilium's chart, then delete the renamed files.",
			"Cilium has renamed %s, as it does in exclusive mode, in which it also removes our entry.", renamed[0])
	}
	if len(files) == 0 {
		return findings
	}
	first, err := readNetwork(files[0])
	if err != nil {
		return findings
	}
	if dropIn, _ := first.dropInPath(); home != "" && home != dropIn && !slices.ContainsFunc(first.list.plugins, first.list.isOurs) {
		add("install", "Unset cniConfFileName, or remove the file that sorts first.", "The runtime uses %s, which lacks the plugin; our entry is in %s.", first.path, home)
	}
	if original, wrapped := wrappedFrom(first.path); wrapped {
		if newer := strings.TrimSuffix(original, filepath.Ext(original)) + listExt; slices.Contains(files, newer) {
			add("install", "If the primary CNI now writes the second, delete the first.", "%s, which we made from %s, keeps the runtime from using %s.", first.path, original, newer)
		}
	}
	if len(first.list.plugins) > 0 {
		primary := filepath.Base(typeOf(first.list.text(first.list.plugins[0])))
		if _, err := os.Lstat(filepath.Join(settings.HostBin, primary)); err != nil {
			advice := platformsHolding(func(_, binDir string) string {
				if _, err := os.Lstat(filepath.Join(binDir, primary)); err == nil {
					return filepath.Join(binDir, primary)
				}
				return ""
			})
			add("directories", "Set "+strings.Join(append(advice, "cniBinDir"), " or ")+".",
				"The directory that the plugin was installed in lacks the primary plugin %q, so the runtime probably looks elsewhere.", primary)
		}
	}
	return findings
}
