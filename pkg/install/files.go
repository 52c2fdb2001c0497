package install

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"

	"istio-cni/internal/pure/netconf"
	"istio-cni/internal/pure/settings"
)

var errChanged = errors.New("the primary config changed while we were editing it")

// replace writes a file atomically and durably. The last thing before the rename is unchanged.
func replace(path string, content io.Reader, mode fs.FileMode, unchanged func() error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	// An agent that was killed while writing leaves its temporary file behind.
	leftovers, _ := filepath.Glob(filepath.Join(dir, "."+filepath.Base(path)+strings.Repeat("[0-9]", 8)+"*"))
	for _, leftover := range leftovers {
		_ = os.Remove(leftover)
	}
	temp, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = temp.Cleanup() }()
	if _, err := io.Copy(temp, content); err != nil {
		return err
	}
	if err := errors.Join(temp.Sync(), unchanged()); err != nil {
		return err
	}
	if err := temp.CloseAtomicallyReplace(); err != nil {
		return err
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func (e edit) apply() error {
	unchanged := func() error {
		if e.from == nil {
			return nil
		}
		if data, err := os.ReadFile(e.from.path); err != nil || !bytes.Equal(data, e.from.data) {
			return errChanged
		}
		return nil
	}
	if e.data != nil {
		return replace(e.path, bytes.NewReader(e.data), e.mode, unchanged)
	}
	if err := unchanged(); err != nil {
		return err
	}
	err := os.Remove(e.path)
	if filepath.Base(e.path) == dropInName {
		_ = os.Remove(filepath.Dir(e.path)) // if it is empty
	}
	return err
}

func (i *Installer) applyAll(edits []edit) error {
	for _, e := range edits {
		if err := e.apply(); err != nil {
			return fmt.Errorf("updating %s: %w", e.path, err)
		}
	}
	if len(edits) > 0 {
		// containerd watches neither subdirectories nor the targets of links, and reloads on any write here.
		nudge := filepath.Join(i.set.ConfDir, ".istio-cni.reload")
		_ = errors.Join(os.WriteFile(nudge, []byte("\n"), 0o600), os.Remove(nudge))
	}
	return nil
}

var installedBinary = filepath.Join(settings.HostBin, netconf.Type)

// syncBinary compares contents only when the installed file is not the one that it last saw.
func (i *Installer) syncBinary() (changed bool, err error) {
	info, err := os.Stat(installedBinary)
	if seen := i.binary; err == nil && seen != nil && os.SameFile(info, seen) && info.ModTime().Equal(seen.ModTime()) && info.Mode() == seen.Mode() {
		return false, nil
	}
	source, err := os.Open(settings.Plugin)
	if err != nil {
		return false, err
	}
	defer func() { _ = source.Close() }()
	if info == nil || info.Mode().Perm()&0o100 == 0 || !sameContent(settings.Plugin, installedBinary) {
		if err := replace(installedBinary, source, 0o755, func() error { return nil }); err != nil {
			return false, fmt.Errorf("installing %s: %w", installedBinary, err)
		}
		changed = true
	}
	i.binary, err = os.Stat(installedBinary)
	return changed, err
}

func sameContent(a, b string) bool {
	sum := func(path string) []byte {
		file, err := os.Open(path)
		if err != nil {
			return nil
		}
		defer func() { _ = file.Close() }()
		hash := sha256.New()
		_, _ = io.Copy(hash, file)
		return hash.Sum(nil)
	}
	return bytes.Equal(sum(a), sum(b))
}

func (i *Installer) syncKubeconfig() (changed bool, err error) {
	e := edit{path: filepath.Join(i.entry.RunDir, netconf.Kubeconfig), mode: i.set.KubeconfigMode}
	if i.set.WriteKubeconfig {
		if e.data, err = i.kubeconfig(); err != nil {
			return false, fmt.Errorf("making the plugin's kubeconfig: %w", err)
		}
	}
	if info, err := os.Stat(e.path); !e.needed() && (err != nil || info.Mode().Perm() == e.mode) {
		return false, nil
	}
	if err := e.apply(); err != nil {
		return false, fmt.Errorf("updating %s: %w", e.path, err)
	}
	return true, nil
}

func (i *Installer) kubeconfig() ([]byte, error) {
	type object = map[string]any
	token, err := os.ReadFile(settings.ServiceAccount + "/token")
	if err != nil {
		return nil, err
	}
	cluster := object{"server": "https://" + net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"))}
	if i.set.SkipTLSVerify {
		cluster["insecure-skip-tls-verify"] = true
	} else if cluster["certificate-authority-data"], err = os.ReadFile(i.set.CAFile); err != nil {
		return nil, err
	}
	const name = netconf.Type
	return json.MarshalIndent(object{
		"apiVersion": "v1", "kind": "Config", "current-context": name,
		"contexts": []object{{"name": name, "context": object{"cluster": name, "user": name}}},
		"clusters": []object{{"name": name, "cluster": cluster}},
		"users":    []object{{"name": name, "user": object{"token": strings.TrimSpace(string(token))}}},
	}, "", "  ")
}
