package install

import (
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"istio-cni/pkg/agentapi"
	"istio-cni/pkg/settings"
)

const (
	list   = "{\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"plugins\": [\r\n\t{\"type\": \"bridge\"}\r\n]}\r\n"
	single = " {\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"type\": \"bridge\"}\r\n"
	// renamed is what release 9821cdd made of single, as 10-pods.conf.conflist.
	renamed = "{\"cniVersion\":\"1.0.0\",\"name\":\"pods\",\"plugins\":[" +
		" {\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"type\": \"bridge\"}, " + testEntry + "\r\n]}\n"
	shadow = "10-pods.by-istio-cni.conflist"
)

// files are the texts in a directory, by relative path.
type files map[string]string

// A host is an installer on temporary directories.
type host struct {
	*Installer
	t    *testing.T
	host *Host
}

func newHost(t *testing.T, configs files, options ...func(*settings.Install)) host {
	root := t.TempDir()
	set := settings.Install{
		ConfDir: root + "/net.d", Chained: true, OwnedName: istioCopyName,
		WriteKubeconfig: true, KubeconfigMode: 0o600, SkipTLSVerify: true,
	}
	for _, option := range options {
		option(&set)
	}
	entry := agentapi.ConfigEntry{Name: agentapi.PluginType, Type: agentapi.PluginType, RunDir: root + "/run"}
	h := host{New(set, entry, slog.New(slog.DiscardHandler)), t, &Host{}}
	h.mounts = mounts{hostRoot: root, binDir: root + "/bin", pluginSource: root + "/plugin", serviceAccount: root + "/sa"}
	h.runs(Host{Runtime: "containerd://2.1.0"}, nil)
	h.put(files{"../plugin": "program", "../sa/token": "secret-token", "../bin/bridge": "", "../bin/multus": ""})
	h.put(configs)
	return h
}

func (h host) runs(facts Host, err error) {
	facts.Err = err
	*h.host = facts
}

func dropIn(s *settings.Install) { s.DropIn = settings.On }

func owned(name string) func(*settings.Install) {
	return func(s *settings.Install) { s.Owned, s.OwnedName = true, name }
}

func (h host) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h host) put(configs files) {
	h.t.Helper()
	for name, text := range configs {
		path := filepath.Join(h.set.ConfDir, name)
		h.must(os.MkdirAll(filepath.Dir(path), 0o755))
		h.must(os.WriteFile(path, []byte(text), 0o644))
	}
}

func (h host) remove(name string) { h.must(os.Remove(filepath.Join(h.set.ConfDir, name))) }

func (h host) files() files {
	all := files{}
	dir := os.DirFS(h.set.ConfDir)
	_ = fs.WalkDir(dir, ".", func(name string, _ fs.DirEntry, _ error) error {
		if data, err := fs.ReadFile(dir, name); err == nil {
			all[name] = string(data)
		}
		return nil
	})
	return all
}

func (h host) wantFiles(want files) {
	h.t.Helper()
	if got := h.files(); !maps.Equal(got, want) {
		h.t.Fatalf("the directory holds %q, want %q", got, want)
	}
}

func (h host) wantNames(want ...string) {
	h.t.Helper()
	if got := slices.Sorted(maps.Keys(h.files())); !slices.Equal(got, want) {
		h.t.Fatalf("the directory holds %q, want %q", got, want)
	}
}

// pass makes one pass, and returns the installer's state.
func (h host) pass() error {
	h.publish(h.sync(*h.host))
	_, err := h.State()
	return err
}

// install makes a pass, which must succeed and leave nothing for the next.
func (h host) install() {
	h.t.Helper()
	h.must(h.pass())
	if again := h.sync(*h.host); again.wrote() || again.err() != nil {
		h.t.Fatalf("a second pass gives %+v, and leaves %q", again, h.files())
	}
}

// chain loads the first config as a runtime does, and returns the types of its plugins.
func (h host) chain() string {
	paths, _ := configFiles(h.set.ConfDir)
	if len(paths) == 0 {
		return ""
	}
	if filepath.Ext(paths[0]) != listExt {
		return newPlugin([]byte(h.files()[filepath.Base(paths[0])])).Type
	}
	config, err := libcni.NetworkConfFromFile(paths[0])
	if err != nil {
		return err.Error()
	}
	var types []string
	for _, p := range config.Plugins {
		types = append(types, p.Network.Type)
	}
	return strings.Join(types, " ")
}

func (h host) wantChain(want string) {
	h.t.Helper()
	if got := h.chain(); got != want {
		h.t.Fatalf("the chain is %q, want %q; the directory holds %q", got, want, h.files())
	}
}

func (h host) wantError(err error, words string) {
	h.t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		h.t.Fatalf("the error is %v, want %q in it", err, words)
	}
}

// appendPlugin does to a list what another installer would.
func (h host) appendPlugin(name, text string) {
	parsed, err := parseConflist([]byte(h.files()[name]))
	h.must(err)
	h.put(files{name: string(parsed.plus([]byte(text)).bytes())})
}
