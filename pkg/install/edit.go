package install

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"
)

var errChanged = errors.New("the primary config changed while we were editing it")

// An edit writes a file, or with no data removes it.
type edit struct {
	path string
	data []byte
	mode fs.FileMode
	// basis, if set, is another program's config that the edit was made from. It must not have changed since.
	basis *network
}

func removal(path string) edit { return edit{path: path} }

// isDone reports whether the file is already as the edit would leave it.
func (e edit) isDone() bool {
	if e.data == nil {
		_, err := os.Lstat(e.path)
		return errors.Is(err, fs.ErrNotExist)
	}
	data, err := os.ReadFile(e.path)
	return err == nil && bytes.Equal(data, e.data)
}

func needed(edits []edit) []edit { return slices.DeleteFunc(edits, edit.isDone) }

func (e edit) checkBasis() error {
	if e.basis != nil && e.basis.hasChanged() {
		return errChanged
	}
	return nil
}

func (e edit) apply() error {
	if e.data != nil {
		return replaceFile(e.path, bytes.NewReader(e.data), e.mode, e.checkBasis)
	}
	if err := e.checkBasis(); err != nil {
		return err
	}
	if err := os.Remove(e.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if filepath.Base(e.path) == dropInName {
		_ = syscall.Rmdir(filepath.Dir(e.path)) // if it is empty, and no link
	}
	return nil
}

// applyAll stops at the first failure, since each edit is safe only after those before it.
func (i *Installer) applyAll(edits []edit) error {
	if len(edits) == 0 {
		return nil
	}
	for _, e := range edits {
		if err := e.apply(); err != nil {
			return fmt.Errorf("updating %s: %w", e.path, err)
		}
	}
	// containerd watches neither subdirectories nor the targets of links, and reloads on any write here.
	nudge := filepath.Join(i.set.ConfDir, ".istio-cni.reload")
	_ = os.WriteFile(nudge, []byte("\n"), 0o600)
	_ = os.Remove(nudge)
	return nil
}

// replaceFile is replaceName for the file that path leads to, so that another program's link to its config stays.
func replaceFile(path string, content io.Reader, mode fs.FileMode, lastCheck func() error) error {
	return replaceName(resolve(path), content, mode, lastCheck)
}

// resolve returns the file that path leads to, or path if it leads to none.
func resolve(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// replaceName writes a file atomically and durably, in the place of any link at path. lastCheck runs just before
// the rename, and can stop it.
func replaceName(path string, content io.Reader, mode fs.FileMode, lastCheck func() error) error {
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
	if err := temp.Sync(); err != nil {
		return err
	}
	if err := lastCheck(); err != nil {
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

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
