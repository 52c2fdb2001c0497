package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"
)

// A file is a regular file, a directory or a symbolic link. It has no owner and no time, and its
// mode is never read from the disk, so nothing of the building machine gets into an archive.
type file struct {
	name string
	mode fs.FileMode
	data []byte
	// link is the target of a symbolic link.
	link string
}

const (
	text       fs.FileMode = 0o644
	executable fs.FileMode = 0o755
	directory              = fs.ModeDir | 0o755
	symlink                = fs.ModeSymlink | 0o777
)

func sum(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// An archive collects files by their relative names. It keeps its errors until it is encoded.
type archive struct {
	time  time.Time
	files map[string]file
	err   error
}

func newArchive(at time.Time) *archive { return &archive{time: at, files: map[string]file{}} }

func (a *archive) add(f file) { a.files[f.name] = f }

func (a *archive) copy(source, name string, mode fs.FileMode) {
	data, err := os.ReadFile(source)
	a.err = errors.Join(a.err, err)
	a.add(file{name: name, mode: mode, data: data})
}

// copyTree copies a directory's files as text, but for hidden ones.
func (a *archive) copyTree(source, name string) {
	err := fs.WalkDir(os.DirFS(source), ".", func(relative string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			a.copy(path.Join(source, relative), path.Join(name, relative), text)
		}
		return err
	})
	a.err = errors.Join(a.err, err)
}

// addParents adds the directories above each file, for runtimes that do not make them.
func (a *archive) addParents() {
	for _, f := range a.sorted() {
		for dir := path.Dir(f.name); dir != "."; dir = path.Dir(dir) {
			a.add(file{name: dir, mode: directory})
		}
	}
}

func (a *archive) sorted() []file {
	return slices.SortedFunc(maps.Values(a.files), func(a, b file) int { return strings.Compare(a.name, b.name) })
}

func (a *archive) tar() ([]byte, error) {
	var out bytes.Buffer
	writer := tar.NewWriter(&out)
	for _, f := range a.sorted() {
		header := &tar.Header{Name: f.name, Mode: int64(f.mode.Perm()), Size: int64(len(f.data)), ModTime: a.time}
		switch f.mode {
		case directory:
			header.Typeflag, header.Name = tar.TypeDir, f.name+"/"
		case symlink:
			header.Typeflag, header.Linkname = tar.TypeSymlink, f.link
		}
		if err := writer.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := writer.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := errors.Join(a.err, writer.Close())
	return out.Bytes(), err
}

func (a *archive) tarGz() ([]byte, error) {
	plain, err := a.tar()
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer
	writer := gzip.NewWriter(&out)
	_, err = writer.Write(plain)
	err = errors.Join(err, writer.Close())
	return out.Bytes(), err
}

func (a *archive) zip() ([]byte, error) {
	var out bytes.Buffer
	writer := zip.NewWriter(&out)
	for _, f := range a.sorted() {
		header := &zip.FileHeader{Name: f.name, Method: zip.Deflate, Modified: a.time}
		header.SetMode(f.mode)
		content, err := writer.CreateHeader(header)
		if err != nil {
			return nil, err
		}
		if _, err := content.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := errors.Join(a.err, writer.Close())
	return out.Bytes(), err
}
