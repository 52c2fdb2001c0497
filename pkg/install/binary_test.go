package install

import (
	"os"
	"path/filepath"
	"testing"
)

// links are the targets of a link in the plugin's place. Those that begin with a slash are under the host's root.
var links = []string{"/nowhere", "../nowhere", "/old", "../old", "/plugin", "../plugin", "/sa", "istio-cni"}

func (h host) link(path, target string) {
	h.t.Helper()
	if filepath.IsAbs(target) {
		target = h.mounts.hostRoot + target
	}
	h.must(os.RemoveAll(path))
	h.must(os.Symlink(target, path))
}

// wantRegular fails unless path is a regular file with this text.
func (h host) wantRegular(path, want string) {
	h.t.Helper()
	file, err := os.Lstat(path)
	h.must(err)
	if text, _ := os.ReadFile(path); !file.Mode().IsRegular() || string(text) != want {
		h.t.Fatalf("%s has the mode %s and holds %q, want a file with %q", path, file.Mode(), text, want)
	}
}

func TestALinkInThePluginsPlaceIsReplaced(t *testing.T) {
	for _, target := range links {
		t.Run(target, func(t *testing.T) {
			h := newHost(t, files{"10-pods.conflist": list, "../old": "old program"})
			h.must(os.Chmod(h.mounts.pluginSource, 0o755))
			// The second link comes while the agent runs.
			for range 2 {
				h.link(h.binaryPath(), target)
				h.install()
				h.wantRegular(h.binaryPath(), "program")
			}
			h.link(h.binaryPath(), target)
			h.link(h.markPath(), target)
			h.must(h.Uninstall())
			h.wantRegular(h.binaryPath(), "program")
			h.wantRegular(h.markPath(), markText)

			h.wantRegular(h.mounts.hostRoot+"/old", "old program")
			h.wantRegular(h.mounts.pluginSource, "program")
			if exists(h.mounts.hostRoot + "/nowhere") {
				t.Error("a file was written through the link")
			}
		})
	}
}

func TestNoEntryNamesAPluginThatCannotBeInstalled(t *testing.T) {
	h := newHost(t, files{"10-pods.conflist": list, "../bin/istio-cni/file": ""})
	h.wantError(h.pass(), "installing")
	h.wantChain("bridge")
}
