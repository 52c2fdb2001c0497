package install

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"istio-cni/pkg/agentapi"
)

func (i *Installer) binaryPath() string { return filepath.Join(i.mounts.binDir, agentapi.PluginType) }
func (i *Installer) markPath() string   { return filepath.Join(i.mounts.binDir, agentapi.UninstallMark) }

// syncBinary first removes the mark of an earlier uninstall, with which the plugin would pass pods through.
func (i *Installer) syncBinary() (wrote bool, err error) {
	unmark := removal(i.markPath())
	if !unmark.isDone() {
		if err := unmark.apply(); err != nil {
			return false, fmt.Errorf("removing the mark of an earlier uninstall: %w", err)
		}
	}
	return i.installBinary()
}

// installBinary accepts only a regular file. A link leads to one place in our container and to another on the node,
// so we cannot know what the runtime would run. The link itself is replaced, and its target is left alone.
func (i *Installer) installBinary() (wrote bool, err error) {
	path := i.binaryPath()
	installed, err := os.Lstat(path)
	if err == nil && i.binary != nil && isUntouched(i.binary, installed) {
		return false, nil
	}
	isRight := err == nil && isProgram(installed) && sameContent(i.mounts.pluginSource, path)
	if !isRight {
		if err := copyProgram(i.mounts.pluginSource, path); err != nil {
			return false, fmt.Errorf("installing %s: %w", path, err)
		}
	}
	// A file that has taken the place of our copy already must not be remembered as right.
	i.binary = nil
	if isRight {
		i.binary = installed
	}
	return !isRight, nil
}

// hasBinary reports whether the runtime finds a plugin, of whichever release.
func (i *Installer) hasBinary() bool {
	installed, err := os.Lstat(i.binaryPath())
	return err == nil && isProgram(installed)
}

func isProgram(file fs.FileInfo) bool {
	return file.Mode().IsRegular() && file.Mode().Perm()&0o100 != 0
}

func isUntouched(before, now fs.FileInfo) bool {
	return os.SameFile(before, now) && before.ModTime().Equal(now.ModTime()) && before.Mode() == now.Mode()
}

func copyProgram(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	return replaceName(to, source, 0o755, func() error { return nil })
}

func sameContent(a, b string) bool {
	digestA, errA := digest(a)
	digestB, errB := digest(b)
	return errA == nil && errB == nil && bytes.Equal(digestA, digestB)
}

func digest(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return hash.Sum(nil), err
}
