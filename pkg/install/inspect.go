package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"istio-cni/pkg/agentapi"
)

// Inspect reads the host's files as the runtime would, and returns what is wrong with them.
func (i *Installer) Inspect() []agentapi.Finding {
	var f agentapi.Findings
	config, stateErr := i.State()
	if stateErr != nil {
		f.Add("install", fmt.Sprintf("The plugin is not installed: %v", stateErr),
			"Remove that cause; the agent then installs by itself.")
	}
	if !i.set.Chained {
		return f
	}
	if advice := i.platformsWithConfigs(); len(advice) > 0 {
		f.Add("directories", "The node has a network config outside the directory that the agent was given.",
			"Set "+strings.Join(advice, " or ")+".")
	}
	// Cilium's renamed files outlast its exclusive mode, so they count only while our edits are undone.
	renamed, _ := filepath.Glob(filepath.Join(i.set.ConfDir, "*.cilium_bak"))
	if len(renamed) > 0 && errors.As(stateErr, &conflictError{}) {
		f.Add("cilium-exclusive",
			"Cilium has renamed "+renamed[0]+", as it does in exclusive mode, in which it also removes our entry.",
			"Set cni.exclusive=false in Cilium's chart.")
	}
	d, err := i.readDirectory()
	if err != nil || len(d.files) == 0 || d.files[0].err != nil {
		return f
	}
	i.inspectChain(&f, d, config)
	i.inspectBinDir(&f, d.files[0])
	return f
}

func (i *Installer) inspectChain(f *agentapi.Findings, d *directory, config string) {
	first := d.files[0]
	dropIn, _ := first.dropInPath()
	if config != "" && config != dropIn && !first.list.hasOurs() && !i.embedsEntry(first) {
		f.Add("install",
			fmt.Sprintf("The runtime uses %s, which lacks the plugin; our entry is in %s.", first.path, config),
			"Unset cniConfFileName, or remove the file that sorts first.")
	}
	// A primary CNI that went from x.conf to x.conflist could not remove an x.conf that we had renamed.
	if original := d.originals[first.path]; original != nil {
		if newer := find(d.theirs, stem(original.path)+listExt); newer != nil {
			f.Add("install", fmt.Sprintf("%s keeps the runtime from using %s.", original.path, newer.path),
				"If the primary CNI now writes the second, delete the first.")
		}
	}
}

func (i *Installer) inspectBinDir(f *agentapi.Findings, first *network) {
	if len(first.list.plugins) == 0 {
		return
	}
	primary := filepath.Base(first.list.plugins[0].Type)
	if _, err := os.Lstat(filepath.Join(i.mounts.binDir, primary)); err == nil {
		return
	}
	advice := append(i.platformsWithBinary(primary), "cniBinDir")
	f.Add("directories",
		fmt.Sprintf("The directory that the plugin was installed in lacks the primary plugin %q, "+
			"so the runtime probably looks elsewhere.", primary),
		"Set "+strings.Join(advice, " or ")+".")
}

// secretValue matches a JSON string under a key such as Calico's k8s_auth_token.
var secretValue = regexp.MustCompile(
	`(?i)("[\w.-]*(?:token|passw|secret|credential|key)[\w.-]*"\s*:\s*)"(?:[^"\\]|\\.)*"`)

// Configs returns the network configs by file name, for a bug report. Values that may be secrets are
// left out, and so is the text of a file that is no usable config, since it could be anything.
func (i *Installer) Configs() map[string]string {
	configs := map[string]string{}
	d, err := i.readDirectory()
	if err != nil {
		return configs
	}
	files := slices.Clone(d.files)
	for _, path := range d.dropIns {
		files = append(files, readNetwork(path))
	}
	for _, n := range files {
		name, _ := filepath.Rel(d.path, n.path)
		if n.err != nil {
			// libcni's errors can quote the file.
			configs[name] = fmt.Sprintf("(%d bytes that are not a usable network config)\n", len(n.data))
			continue
		}
		configs[name] = secretValue.ReplaceAllString(string(n.data), `$1"REDACTED"`)
	}
	return configs
}
