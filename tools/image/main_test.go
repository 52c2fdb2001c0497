package main

import (
	"archive/tar"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// inMemory answers each request from a handler, so that nothing reaches a network.
type inMemory struct{ http.Handler }

func (m inMemory) RoundTrip(req *http.Request) (*http.Response, error) {
	if req = req.Clone(req.Context()); req.Body == nil {
		req.Body = http.NoBody
	}
	recorder := httptest.NewRecorder()
	m.ServeHTTP(recorder, req)
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

func TestPushedImageHasOurProgramsAndNoOthers(t *testing.T) {
	remote.DefaultTransport = inMemory{registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	const reference = "localhost:5000/install-cni:1"
	if err := run(reference, "../../bin", filepath.Join(t.TempDir(), "image.tar"), true); err != nil {
		t.Fatal(err)
	}
	image, err := remote.Image(name.MustParseReference(reference))
	if err != nil {
		t.Fatal(err)
	}
	var programs []string
	files := tar.NewReader(mutate.Extract(image))
	for file, err := files.Next(); err == nil; file, err = files.Next() {
		if file.Typeflag == tar.TypeReg && strings.Contains(file.Name, "bin/") {
			programs = append(programs, file.Name)
		}
	}
	want := []string{"usr/local/bin/install-cni", "opt/cni/bin/istio-cni", "usr/sbin/xtables-legacy-multi", "usr/sbin/xtables-nft-multi"}
	if !slices.Equal(programs, want) {
		t.Errorf("the image has %q, want %q", programs, want)
	}
}
