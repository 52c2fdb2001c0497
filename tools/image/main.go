// Command image writes the agent's container image as a tar file, with no daemon and no registry,
// and can push it. The image holds our two binaries and this machine's iptables, and no shell.
package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const maxUnpacked = 60e6

func main() {
	reference := flag.String("name", "", "the image's name and tag")
	bin := flag.String("bin", "bin", "directory of istio-cni and install-cni")
	out := flag.String("out", "", "tar file to write")
	push := flag.Bool("push", false, "also push the image, with the credentials of docker login")
	flag.Parse()
	log.SetFlags(0)
	if err := run(*reference, *bin, *out, *push); err != nil {
		log.Fatal("image: ", err)
	}
}

func run(reference, bin, out string, push bool) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return err
	}
	files, err := rootFS(bin)
	if err != nil {
		return err
	}
	if len(files) > maxUnpacked {
		return fmt.Errorf("the image would unpack to %d bytes, and the limit is %.0f", len(files), maxUnpacked)
	}
	image, err := imageOf(files)
	if err != nil {
		return err
	}
	if err := writeArchive(image, reference, out); err != nil {
		return err
	}
	fmt.Printf("%s holds %s, %.1f MB unpacked\n", out, reference, float64(len(files))/1e6)
	if !push {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	return remote.Write(tag, image, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain))
}

func imageOf(files []byte) (v1.Image, error) {
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		&v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
			Config: v1.Config{Env: []string{"PATH=/usr/local/bin:/usr/sbin"}, Cmd: []string{"install-cni"}}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

// writeArchive writes an OCI image layout in a tar file. Equal images give equal files.
func writeArchive(image v1.Image, reference, out string) error {
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	index, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	names := map[string]string{"io.containerd.image.name": reference, "org.opencontainers.image.ref.name": reference}
	if err := index.AppendImage(image, layout.WithAnnotations(names)); err != nil {
		return err
	}
	a := newArchive()
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			a.copy(filepath.Join(dir, path), path, 0o644)
		}
		return err
	})
	data, failure := a.finish()
	if err = errors.Join(err, failure); err != nil {
		return err
	}
	return os.WriteFile(out, data, 0o644)
}

// An archive builds a tar file, and keeps its errors for finish.
type archive struct {
	data bytes.Buffer
	tar  *tar.Writer
	has  map[string]bool
	err  error
}

func newArchive() *archive {
	a := &archive{has: map[string]bool{".": true}}
	a.tar = tar.NewWriter(&a.data)
	return a
}

func (a *archive) add(h tar.Header, content []byte) {
	if h.Name = filepath.Clean("./" + h.Name); a.has[h.Name] {
		return
	}
	a.add(tar.Header{Typeflag: tar.TypeDir, Name: filepath.Dir(h.Name), Mode: 0o755}, nil)
	a.has[h.Name], h.Size = true, int64(len(content))
	a.err = errors.Join(a.err, a.tar.WriteHeader(&h))
	_, err := a.tar.Write(content)
	a.err = errors.Join(a.err, err)
}

func (a *archive) copy(source, name string, mode int64) {
	content, err := os.ReadFile(source)
	a.err = errors.Join(a.err, err)
	a.add(tar.Header{Name: name, Mode: mode}, content)
}

func (a *archive) finish() ([]byte, error) {
	err := errors.Join(a.err, a.tar.Close())
	return a.data.Bytes(), err
}
