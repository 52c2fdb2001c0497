// Command release writes the image, or the whole release, to dist/. The Makefile runs it in the
// repository's root, once the programs are built. It needs no container daemon, and equal inputs give equal files.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// exitUnavailable is the exit status when a pinned package cannot be downloaded.
const exitUnavailable = 3

// A release says what to write. Its files are read and written relative to the working directory.
type release struct {
	version string
	// semver is the version in the form that Helm and krew need.
	semver    string
	commit    string
	time      time.Time
	hub       string
	url       string
	pins      string
	platforms []platform
	push      bool
}

// A platform is a GOOS and a GOARCH.
type platform struct{ os, arch string }

func (p platform) String() string { return p.os + "-" + p.arch }

// program returns the path of a program that was built for the platform.
func (p platform) program(name string) string { return filepath.Join("bin", p.String(), name) }

func main() {
	log.SetFlags(0)
	log.SetPrefix("release: ")
	var r release
	flag.StringVar(&r.version, "version", "dev", "the release's version, and the image's tag")
	flag.StringVar(&r.semver, "semver", "0.0.0", "the version of the chart and of the krew manifest")
	flag.StringVar(&r.commit, "commit", "", "the commit that was built")
	flag.StringVar(&r.hub, "hub", "", "the registry that the image and the chart name")
	flag.StringVar(&r.url, "url", "", "where the release's files will be published")
	flag.StringVar(&r.pins, "pins", "tools/debian.pins", "the list of Debian packages")
	flag.BoolVar(&r.push, "push", false, "also push the image, with the credentials of docker login")
	seconds := flag.Int64("time", 0, "the time that all files bear, in seconds since 1970")
	platforms := flag.String("platforms", "", "a list such as 'linux/amd64 darwin/arm64'")
	flag.Parse()
	r.time = time.Unix(*seconds, 0).UTC()
	for name := range strings.FieldsSeq(*platforms) {
		system, arch, _ := strings.Cut(name, "/")
		r.platforms = append(r.platforms, platform{system, arch})
	}

	err := r.run(flag.Arg(0))
	if errors.Is(err, errUnavailable) {
		log.Print(err)
		os.Exit(exitUnavailable)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func (r *release) run(command string) error {
	if len(r.linux()) == 0 {
		return errors.New("the image needs a platform such as linux/amd64 in PLATFORMS")
	}
	switch command {
	case "fetch":
		return r.fetchPackages()
	case "image":
		image, err := r.buildImage()
		if err != nil {
			return err
		}
		return r.publish(image, []file{image.archive})
	case "dist":
		return r.dist()
	}
	return fmt.Errorf("the command %q is none of fetch, image and dist", command)
}

func (r *release) linux() []platform {
	var platforms []platform
	for _, p := range r.platforms {
		if p.os == "linux" {
			platforms = append(platforms, p)
		}
	}
	return platforms
}

// publish makes dist/ hold these files and no others, so that checksums never stand beside files
// that they do not describe. It then pushes the image, if that was asked for.
func (r *release) publish(image *image, files []file) error {
	err := errors.Join(os.RemoveAll("dist"), os.Mkdir("dist", 0o755))
	if err != nil {
		return err
	}
	for _, f := range files {
		if err := os.WriteFile(filepath.Join("dist", f.name), f.data, 0o644); err != nil {
			return err
		}
		fmt.Printf("dist/%-50s %6.1f MB\n", f.name, float64(len(f.data))/1e6)
	}
	fmt.Printf("The image is %s@%s\n", image.tag, image.digest)
	if !r.push {
		return nil
	}
	return image.push()
}
