package fleet

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"istio-cni/pkg/agentapi"
)

// unpack returns an archive's files, by their names below its root.
func unpack(t *testing.T, path string) map[string]string {
	t.Helper()
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	files := map[string]string{}
	entries := tar.NewReader(unzipped)
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		data, unread := io.ReadAll(entries)
		if err := errors.Join(err, unread); err != nil {
			t.Fatal(err)
		}
		files[strings.TrimPrefix(header.Name, archiveRoot)] = string(data)
	}
}

func TestBundleHasNoSecretAndNoForeignPath(t *testing.T) {
	const token = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJ0ZXN0In0.c2lnbmF0dXJl"
	w, a, _ := healthyWorld(t)
	a.findings = []agentapi.Finding{{Check: "api-server", Problem: "It refuses " + token}}
	a.files = map[string]string{
		"rules/shop/cart": "table inet istio-cni", "rules/../../../x": "climbs", `C:\x`: "drive", "/etc/x": "absolute",
		"configs/10-pods.conflist": `{"type": "calico", "k8s_auth_token": "hunter2"}`,
		"log/agent.log":            "sent Bearer " + token,
	}
	w.serve("a", a)
	w.Add("nodes", `{metadata: {name: "../../c"}}`)
	path := filepath.Join(t.TempDir(), "out.tar.gz")
	w.expect("bundle --file "+path, 1, "../../c gave no files: the node has no agent", "the files of 2 of 3 nodes")

	want := map[string]string{
		"index.json": `"directory": "nodes/0002"`, "status.json": `"captured"`, "findings.json": "It refuses REDACTED",
		"report.json": `"capturedSince"`, "settings.txt": "AMBIENT_ENABLED=true",
		"nodes/0001/rules.txt": "==> rules/shop/cart <==\ntable inet", "nodes/0001/configs.txt": "calico",
		"nodes/0001/log.txt": "sent Bearer", "nodes/0001/other.txt": "absolute", "nodes/0002/log.txt": "Node: b\n",
	}
	files := unpack(t, path)
	if names := slices.Sorted(maps.Keys(files)); !slices.Equal(names, slices.Sorted(maps.Keys(want))) {
		t.Errorf("the archive holds %q", names)
	}
	for name, text := range files {
		if !strings.Contains(text, want[name]) || strings.Contains(text, "eyJ") || strings.Contains(text, "hunter2") {
			t.Errorf("%s holds:\n%s", name, text)
		}
	}
}

func TestBundleIsWholeOrAbsent(t *testing.T) {
	w, _, _ := healthyWorld(t)
	dir := t.TempDir()
	path := filepath.Join(dir, "out.tar.gz")
	w.Forbid("portforward")
	w.expect("bundle --file "+path, 2, "forbidden")
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("a failure leaves %v", left)
	}
	w.Forbid("")
	w.expect("bundle -o json --file "+path, 0, `"complete": true`)
	w.expect("bundle --file "+path, 2, "exists")
	w.expect("bundle --file "+filepath.Join(dir, "no", "out.tar.gz"), 2, "cannot write")
	if left, _ := os.ReadDir(dir); len(left) != 1 || len(unpack(t, path)) == 0 {
		t.Errorf("the directory holds %v", left)
	}
}

func TestNoControlCharacterGetsThrough(t *testing.T) {
	const nasty = "a\x1b]0;title\a\r\u009b\u202e\v\x7f\nFORGED"
	const inYAML = `"a\e[2J\r\x9b\u202e\nFORGED"`
	w, a, _ := healthyWorld(t)
	pod := &a.pods[0]
	pod.State, pod.Reason, pod.Problem = nasty, nasty, nasty
	pod.Warnings, pod.Exemptions, pod.Caveats = []string{nasty}, []string{nasty}, []string{nasty}
	a.pods = append(a.pods, captured(nasty))
	a.findings = []agentapi.Finding{{Check: nasty, Problem: nasty, Fix: nasty, Pod: nasty}}
	a.files = map[string]string{nasty: "\x1b[2J"}
	w.serve("a", a)
	w.serve("b", saying(`{"error": "\u001b[2J\nFORGED"}`))
	w.Add("nodes", fmt.Sprintf(`{metadata: {name: %s}}`, inYAML))
	w.Add("pods", fmt.Sprintf(`{metadata: {name: %s, namespace: shop, labels: {istio.io/dataplane-mode: %[1]s},
		annotations: {ambient.istio.io/redirection: %[1]s}}, spec: {nodeName: a}, status: {phase: Running}}`, inYAML))

	check := func(what, text string) {
		t.Helper()
		unsafe := func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }
		if strings.ContainsFunc(text, unsafe) || !utf8.ValidString(text) || strings.Contains(text, "\nFORGED") {
			t.Errorf("%s has %q", what, text)
		}
	}
	for _, line := range []string{"status --all", "doctor", "report", "precheck", "explain cart --to shop/db:80"} {
		check(line, w.expect(line, 1, "FORGED"))
		check(line, w.expect(line+" -o json", 1, "FORGED"))
	}
	path := filepath.Join(t.TempDir(), "out.tar.gz")
	check("bundle", w.expect("bundle --file "+path, 1, "FORGED"))
	for name, text := range unpack(t, path) {
		check(name, name+text)
	}
}
