package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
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

const (
	maxUnpacked = 60_000_000
	pushTimeout = 10 * time.Minute
)

// An image is the agent's container image, for one architecture or several. It has no shell.
type image struct {
	tag      name.Tag
	index    v1.ImageIndex
	digest   v1.Hash
	variants []variant
	archive  file
}

// A variant is the image for one architecture.
type variant struct {
	platform
	image v1.Image
	debs  []deb
}

func (r *release) labels() map[string]string {
	return map[string]string{
		"org.opencontainers.image.title":       "istio-cni",
		"org.opencontainers.image.description": "An independent, drop-in replacement for Istio's CNI node agent and plugin",
		"org.opencontainers.image.version":     r.version,
		"org.opencontainers.image.revision":    r.commit,
		"org.opencontainers.image.created":     r.time.Format(time.RFC3339),
	}
}

func (r *release) buildImage() (*image, error) {
	tag, err := name.NewTag(cmp.Or(r.hub, "localhost") + "/install-cni:" + r.version)
	if err != nil {
		return nil, fmt.Errorf("HUB and VERSION do not make an image's name: %w", err)
	}
	im := &image{tag: tag, index: empty.Index}
	for _, p := range r.linux() {
		v, err := r.buildVariant(p)
		if err != nil {
			return nil, err
		}
		im.variants = append(im.variants, v)
		im.index = mutate.AppendManifests(im.index, mutate.IndexAddendum{
			Add:        v.image,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: p.os, Architecture: p.arch}},
		})
	}
	im.index = mutate.Annotations(im.index, r.labels()).(v1.ImageIndex)
	im.digest, err = im.index.Digest()
	if err != nil {
		return nil, err
	}
	im.archive.name = "install-cni.tar"
	im.archive.data, err = im.encode(r.time)
	return im, err
}

func (r *release) buildVariant(p platform) (variant, error) {
	debs, err := r.packages(p)
	if err != nil {
		return variant{}, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	built, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS:           p.os,
		Architecture: p.arch,
		Created:      v1.Time{Time: r.time},
		RootFS:       v1.RootFS{Type: "layers"},
		Config:       v1.Config{Env: []string{"PATH=/usr/local/bin:/usr/sbin"}, Cmd: []string{agentName}, Labels: r.labels()},
	})
	if err != nil {
		return variant{}, err
	}
	unpacked := 0
	for _, files := range []*archive{r.debianLayer(debs), r.programLayer(p)} {
		files.addParents()
		data, err := files.tar()
		if err != nil {
			return variant{}, err
		}
		unpacked += len(data)
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
		if err != nil {
			return variant{}, err
		}
		built, err = mutate.Append(built, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: r.time}}})
		if err != nil {
			return variant{}, err
		}
	}
	if unpacked > maxUnpacked {
		return variant{}, fmt.Errorf("for %s the image unpacks to %d bytes, and the limit is %d", p, unpacked, maxUnpacked)
	}
	return variant{platform: p, image: built, debs: debs}, nil
}

// encode returns a tar file that is both an OCI layout and what docker save writes.
func (im *image) encode(at time.Time) ([]byte, error) {
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	written, err := layout.Write(dir, empty.Index)
	if err != nil {
		return nil, err
	}
	names := map[string]string{
		"io.containerd.image.name":          im.tag.String(),
		"org.opencontainers.image.ref.name": im.tag.String(),
	}
	if err := written.AppendIndex(im.index, layout.WithAnnotations(names)); err != nil {
		return nil, err
	}
	manifest, err := im.dockerManifest()
	if err != nil {
		return nil, err
	}
	a := newArchive(at)
	a.copyTree(dir, ".")
	a.add(file{name: "manifest.json", mode: text, data: manifest})
	return a.tar()
}

// dockerManifest is for Docker's classic image store, in which a tag names one architecture. The
// first gets the image's tag, and the others that tag with their name after it.
func (im *image) dockerManifest() ([]byte, error) {
	blob := func(d v1.Descriptor) string { return "blobs/" + d.Digest.Algorithm + "/" + d.Digest.Hex }
	var entries tarball.Manifest
	for i, v := range im.variants {
		manifest, err := v.image.Manifest()
		if err != nil {
			return nil, err
		}
		tag := im.tag.String()
		if i > 0 {
			tag += "-" + v.arch
		}
		entry := tarball.Descriptor{Config: blob(manifest.Config), RepoTags: []string{tag}}
		for _, layer := range manifest.Layers {
			entry.Layers = append(entry.Layers, blob(layer))
		}
		entries = append(entries, entry)
	}
	return json.Marshal(entries)
}

func (im *image) push() error {
	ctx, cancel := context.WithTimeout(context.Background(), pushTimeout)
	defer cancel()
	return remote.WriteIndex(im.tag, im.index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain))
}
