package fleet

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/google/renameio/v2/maybe"

	"istio-cni/pkg/cli"
)

// archiveRoot is the one directory that unpacking makes.
const archiveRoot = "istio-cni-bundle/"

// An archive is a tar.gz file that is written only when it is whole. All that goes into it is redacted.
type archive struct {
	path string
	made time.Time

	mu      sync.Mutex
	data    bytes.Buffer
	zipped  *gzip.Writer
	entries *tar.Writer
}

func createArchive(path string, made time.Time) (*archive, error) {
	if _, err := os.Lstat(path); err == nil {
		return nil, fmt.Errorf("%s exists; remove it, or give another --file", path)
	}
	a := &archive{path: path, made: made}
	a.zipped = gzip.NewWriter(&a.data)
	a.entries = tar.NewWriter(a.zipped)
	return a, nil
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
	if err := errors.Join(a.entries.Close(), a.zipped.Close()); err != nil {
		return err
	}
	if err := maybe.WriteFile(a.path, a.data.Bytes(), 0o600); err != nil {
		return fmt.Errorf("cannot write %s: %w", a.path, err)
	}
	return nil
}
