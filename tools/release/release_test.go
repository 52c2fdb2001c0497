package main

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

const linkedModule = "github.com/opencontainers/go-digest"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func write(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
}

func run(t *testing.T, program string, args ...string) {
	t.Helper()
	_, err := output(program, args...)
	must(t, err)
}

func wantText(t *testing.T, what string, data []byte, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !bytes.Contains(data, []byte(part)) {
			t.Errorf("%s lacks %q: %.2000s", what, part, data)
		}
	}
}

// filesOf reads a tar file.
func filesOf(t *testing.T, content io.Reader) map[string][]byte {
	t.Helper()
	list, err := untar(content)
	must(t, err)
	files := map[string][]byte{}
	for _, f := range list {
		files[f.name] = f.data
	}
	return files
}

func unpack(t *testing.T, path string) map[string][]byte {
	t.Helper()
	content, err := gzip.NewReader(bytes.NewReader(read(t, path)))
	must(t, err)
	return filesOf(t, content)
}

// checkout enters a small imitation of the repository, with built programs and a mirror on disk.
func checkout(t *testing.T) *release {
	goMod, goSum := read(t, "go.mod"), read(t, "go.sum")
	metadata := string(read(t, "../../deploy/charts/istio-cni/Chart.yaml"))
	dir := t.TempDir()
	t.Chdir(dir)
	for path, content := range map[string]string{
		"go.mod": string(goMod), "go.sum": string(goSum),
		"main.go":   fmt.Sprintf("package main\nimport _ %q\nfunc main() {}\n", linkedModule),
		"README.md": "", "CHANGELOG.md": "", "SECURITY.md": "",
		"docs/install.md": "", "deploy/grafana/istio-cni.json": "{}",
		"deploy/charts/istio-cni/Chart.yaml":   metadata,
		"package/DEBIAN/control":               "Package: iptables\nVersion: 1.8+1\nArchitecture: all\n",
		"package/usr/sbin/xtables-nft-multi":   "wanted",
		"package/usr/sbin/iptables-apply":      "a shell script",
		"package/usr/share/doc/some/copyright": "a licence",
	} {
		write(t, path, content)
	}
	must(t, os.Symlink("xtables-nft-multi", "package/usr/sbin/iptables-nft"))
	run(t, "dpkg-deb", "--nocheck", "--build", "package", "iptables.deb")
	// The first address is that of a mirror which has dropped the version.
	pin := fmt.Sprintf("1.8+1 %s copy:%s/dropped.deb copy:%[2]s/iptables.deb", sum(read(t, "iptables.deb")), dir)
	write(t, "pins", "# Pins\r\niptables amd64 "+pin+"\r\n\r\niptables  arm64 "+pin)

	r := &release{version: "1.2.3", semver: "1.2.3", commit: "abc", time: time.Unix(1e9, 0).UTC(), pins: "pins",
		hub: "localhost:5000", url: "https://example.com/1.2.3/",
		platforms: []platform{{"linux", "amd64"}, {"linux", "arm64"}, {"windows", "amd64"}}}
	run(t, "go", "build", "-ldflags=-s -w", "-o", "program", ".")
	for _, p := range r.platforms {
		for _, program := range []string{agentName, pluginName, p.client()} {
			write(t, p.program(program), string(read(t, "program")))
		}
	}
	return r
}

func TestTheReleaseDescribesItself(t *testing.T) {
	r := checkout(t)
	write(t, "dist/of-an-earlier-version.tgz", "")
	must(t, r.run("dist"))
	entries, err := os.ReadDir("dist")
	must(t, err)
	sums := read(t, "dist/SHA256SUMS")
	for _, entry := range entries {
		if entry.Name() != "SHA256SUMS" {
			wantText(t, "SHA256SUMS", sums, sum(read(t, "dist/"+entry.Name()))+"  "+entry.Name()+"\n")
		}
	}

	const windows = "kubectl-istio_cni-1.2.3-windows-amd64.zip"
	zipped := read(t, "dist/"+windows)
	reader, err := zip.NewReader(bytes.NewReader(zipped), int64(len(zipped)))
	must(t, err)
	_, err = reader.Open("kubectl-istio_cni.exe")
	must(t, err)
	wantText(t, "the krew manifest", read(t, "dist/istio-cni.yaml"), `version: "v1.2.3"`,
		fmt.Sprintf(krewPlatform, "windows", "amd64", r.url+windows, sum(zipped), "kubectl-istio_cni.exe"))
	wantText(t, "the chart", unpack(t, "dist/istio-cni-1.2.3.tgz")["istio-cni/Chart.yaml"],
		"\nversion: \"1.2.3\"\nappVersion: \"1.2.3\"\n", "\n  istio-cni/hub: \"localhost:5000\"\n")
	wantText(t, noticesName, unpack(t, "dist/istio-cni-1.2.3-linux-arm64.tar.gz")[noticesName], linkedModule, "Apache")

	materials := read(t, "dist/istio-cni-1.2.3.cdx.json")
	must(t, json.Unmarshal(materials, new(bom)))
	wantText(t, "the bill of materials", materials, "pkg:golang/"+linkedModule+"@v1", "pkg:golang/stdlib@1.",
		"pkg:deb/debian/iptables@1.8%2B1?arch=arm64", sum(read(t, "program")))
}

func TestAnotherCloneGivesTheSameChecksums(t *testing.T) {
	r := checkout(t)
	must(t, r.run("dist"))
	first := read(t, "dist/SHA256SUMS")

	// The copy has another path, other times and other modes.
	clone := filepath.Join(t.TempDir(), "clone")
	must(t, os.CopyFS(clone, os.DirFS(".")))
	t.Chdir(clone)
	for _, path := range []string{"README.md", "deploy/charts/istio-cni/Chart.yaml", "bin/linux-arm64/install-cni"} {
		must(t, errors.Join(os.Chmod(path, 0o700), os.Chtimes(path, time.Time{}, time.Unix(2e9, 0))))
	}
	write(t, "docs/.install.md.swp", "an editor's file")
	must(t, r.run("dist"))
	wantText(t, "the second SHA256SUMS", read(t, "dist/SHA256SUMS"), string(first))
}

// inMemory answers each request from a handler, so that nothing reaches a network.
type inMemory struct{ http.Handler }

func (m inMemory) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	if req.Body == nil {
		req.Body = http.NoBody
	}
	recorder := httptest.NewRecorder()
	m.ServeHTTP(recorder, req)
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

func TestEachArchitectureIsPushedAndSaved(t *testing.T) {
	r := checkout(t)
	remote.DefaultTransport = inMemory{registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	r.push = true
	must(t, r.run("image"))
	const reference = "localhost:5000/install-cni:1.2.3"
	for arch, dockerTag := range map[string]string{"amd64": reference, "arm64": reference + "-arm64"} {
		wanted := remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch})
		pushed, err := remote.Image(name.MustParseReference(reference), wanted)
		must(t, err)
		tag, err := name.NewTag(dockerTag)
		must(t, err)
		saved, err := tarball.ImageFromPath("dist/install-cni.tar", &tag)
		must(t, err)
		for _, image := range []v1.Image{pushed, saved} {
			config, err := image.RawConfigFile()
			must(t, err)
			wantText(t, "the config", config, `"architecture":"`+arch+`"`, `"org.opencontainers.image.revision":"abc"`)
			checkContents(t, filesOf(t, mutate.Extract(image)))
		}
	}
}

func checkContents(t *testing.T, files map[string][]byte) {
	t.Helper()
	var programs []string
	for path := range files {
		if strings.Contains(path, "bin/") {
			programs = append(programs, path)
		}
	}
	slices.Sort(programs)
	want := "opt/cni/bin/istio-cni usr/local/bin/install-cni usr/sbin/iptables-nft usr/sbin/xtables-nft-multi"
	if strings.Join(programs, " ") != want {
		t.Errorf("the image has %q, want %s", programs, want)
	}
	wantText(t, "the licence", files["usr/share/doc/some/copyright"], "a licence")
	wantText(t, "dpkg's status", files["var/lib/dpkg/status"], "Version: 1.8+1\n", "Status: install ok installed\n")
}

func TestABadInputLeavesTheEarlierReleaseWhole(t *testing.T) {
	r := checkout(t)
	write(t, "dist/earlier", "kept")
	pins, pinned := string(read(t, "pins")), sum(read(t, "iptables.deb"))
	for complaint, broken := range map[string]string{
		"and its pin says":      strings.ReplaceAll(pins, pinned, sum(nil)),
		"superseded it":         strings.NewReplacer(pinned, sum(nil), "iptables.deb", "gone.deb").Replace(pins),
		"leads to iptables 1.8": strings.ReplaceAll(pins, "1.8+1", "1.9"),
		"pins:2: want a name":   strings.ReplaceAll(pins, pinned, "../elsewhere"),
		"no packages for arm64": strings.ReplaceAll(pins, "arm64", "riscv64"),
	} {
		write(t, "pins", broken)
		err := r.run("dist")
		wantText(t, "the error", fmt.Append(nil, err), complaint)
		if errors.Is(err, errUnavailable) != (complaint == "superseded it") {
			t.Errorf("%v is of the wrong kind", err)
		}
		wantText(t, "the earlier release", read(t, "dist/earlier"), "kept")
	}
}
