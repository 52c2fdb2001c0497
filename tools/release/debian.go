package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

const (
	// downloads holds each package under its SHA-256.
	downloads      = ".tools/debian"
	commandTimeout = 5 * time.Minute
)

var (
	errUnavailable = errors.New("a pinned package cannot be downloaded")
	sha256Pattern  = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// A pin names one Debian package exactly. It is a line of tools/debian.pins.
type pin struct {
	name, arch, version, sha256 string
	// addresses are tried in order.
	addresses []string
}

// A deb is what a pinned package holds.
type deb struct {
	pin
	control string
	files   []file
}

// readPins returns the pins of one architecture.
func readPins(list, arch string) ([]pin, error) {
	data, err := os.ReadFile(list)
	if err != nil {
		return nil, err
	}
	var pins []pin
	for i, line := range strings.Split(string(data), "\n") {
		words := strings.Fields(line)
		if len(words) == 0 || strings.HasPrefix(words[0], "#") {
			continue
		}
		if len(words) < 5 || !sha256Pattern.MatchString(words[3]) {
			return nil, fmt.Errorf("%s:%d: want a name, an architecture, a version, a SHA-256 and addresses", list, i+1)
		}
		if words[1] == arch {
			pins = append(pins, pin{words[0], words[1], words[2], words[3], words[4:]})
		}
	}
	if len(pins) == 0 {
		return nil, fmt.Errorf("%s has no packages for %s: add it to tools/pin-debian, and run make pins", list, arch)
	}
	return pins, nil
}

func (r *release) fetchPackages() error {
	for _, p := range r.linux() {
		if _, err := r.packages(p); err != nil {
			return err
		}
	}
	return nil
}

// packages downloads and opens the platform's packages.
func (r *release) packages(p platform) ([]deb, error) {
	pins, err := readPins(r.pins, p.arch)
	if err != nil {
		return nil, err
	}
	debs := make([]deb, len(pins))
	for i, pin := range pins {
		saved, err := pin.fetch()
		if err != nil {
			return nil, err
		}
		debs[i], err = pin.open(saved)
		if err != nil {
			return nil, err
		}
	}
	return debs, nil
}

// fetch returns the path of a copy that has the pinned SHA-256.
func (p pin) fetch() (string, error) {
	saved := filepath.Join(downloads, p.sha256+".deb")
	if p.verify(saved) == nil {
		return saved, nil
	}
	if err := os.MkdirAll(downloads, 0o755); err != nil {
		return "", err
	}
	var failures error
	for _, address := range p.addresses {
		// apt would resume a damaged copy.
		_ = os.Remove(saved)
		// apt's own downloader follows the machine's settings for proxies.
		_, err := output("/usr/lib/apt/apt-helper", "download-file", address, saved)
		if err == nil {
			return saved, p.verify(saved)
		}
		failures = errors.Join(failures, err)
	}
	return "", fmt.Errorf("%w: %s %s. If Debian has superseded it, run make pins.\n%w",
		errUnavailable, p.name, p.version, failures)
}

func (p pin) verify(saved string) error {
	data, err := os.ReadFile(saved)
	if err != nil {
		return err
	}
	if sum(data) != p.sha256 {
		return fmt.Errorf("%s %s has the SHA-256 %s, and its pin says %s", p.name, p.version, sum(data), p.sha256)
	}
	return nil
}

func (p pin) open(saved string) (deb, error) {
	control, err := output("dpkg-deb", "--field", saved)
	if err != nil {
		return deb{}, err
	}
	d := deb{pin: p, control: string(control)}
	if d.field("Package") != p.name || d.field("Version") != p.version {
		return deb{}, fmt.Errorf("the pin of %s %s leads to %s %s", p.name, p.version, d.field("Package"), d.field("Version"))
	}
	content, err := output("dpkg-deb", "--fsys-tarfile", saved)
	if err != nil {
		return deb{}, err
	}
	d.files, err = untar(bytes.NewReader(content))
	return d, err
}

// field returns the first line of a field of the package's record.
func (d deb) field(name string) string {
	for line := range strings.Lines(d.control) {
		value, found := strings.CutPrefix(line, name+":")
		if found {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// untar returns the regular files and the symbolic links of a tar file.
func untar(content io.Reader) ([]file, error) {
	var files []file
	reader := tar.NewReader(content)
	for {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return files, nil
		}
		if err != nil {
			return nil, err
		}
		name := path.Clean(header.Name)
		switch header.Typeflag {
		case tar.TypeSymlink:
			files = append(files, file{name: name, mode: symlink, link: header.Linkname})
		case tar.TypeReg:
			data, err := io.ReadAll(reader)
			if err != nil {
				return nil, err
			}
			files = append(files, file{name: name, mode: header.FileInfo().Mode().Perm(), data: data})
		}
	}
}

// output runs a program, and returns what it printed.
func output(program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var complaints bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stderr = &complaints
	printed, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(complaints.Bytes()))
	}
	return printed, nil
}
