package fleet

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"istio-cni/pkg/cli"
)

// archiveRoot is the one directory that unpacking makes.
const archiveRoot = "istio-cni-bundle/"

// An archive is a tar.gz file that gets its name only when it is whole. All that goes into it is redacted.
type archive struct {
	path string
	made time.Time
	temp *os.File

	mu      sync.Mutex
	zipped  *gzip.Writer
	entries *tar.Writer
}

func createArchive(path string, made time.Time) (*archive, error) {
	if _, err := os.Lstat(path); err == nil {
		return nil, fmt.Errorf("%s exists; remove it, or give another --file", path)
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".istio-cni-bundle-*")
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", path, err)
	}
	zipped := gzip.NewWriter(temp)
	return &archive{path: path, made: made, temp: temp, zipped: zipped, entries: tar.NewWriter(zipped)}, nil
}

// addText also spells out control characters, since the file will be shown on a terminal.
func (a *archive) addText(name, text string) error {
	return a.add(name, []byte(cli.EscapeLines(cli.Redact(text))))
}

func (a *archive) addJSON(name string, value any) error {
	data, err := cli.RedactedJSON(value)
	if err != nil {
		return err
	}
	return a.add(name, data)
}

func (a *archive) add(name string, data []byte) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	header := &tar.Header{Name: archiveRoot + name, Mode: 0o644, Size: int64(len(data)), ModTime: a.made}
	if err := a.entries.WriteHeader(header); err != nil {
		return err
	}
	_, err := a.entries.Write(data)
	return err
}

func (a *archive) commit() error {
	if err := errors.Join(a.entries.Close(), a.zipped.Close(), a.temp.Close()); err != nil {
		return err
	}
	return os.Rename(a.temp.Name(), a.path)
}

// discard does nothing after commit.
func (a *archive) discard() {
	_ = a.temp.Close()
	_ = os.Remove(a.temp.Name())
}
