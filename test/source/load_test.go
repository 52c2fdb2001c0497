// Package source tests the code by type-checking it, which is much quicker than compiling it.
package source

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const (
	repository = "../.."
	module     = "istio-cni/"
)

// A tree is the packages of one checkout, as one operating system sees them.
type tree struct {
	files    *token.FileSet
	packages map[string]*types.Package
}

// listed is what go list says of a package.
type listed struct {
	ImportPath, Dir  string
	Standard         bool
	GoFiles, Imports []string
	ImportMap        map[string]string
}

type importer func(path string) (*types.Package, error)

func (i importer) Import(path string) (*types.Package, error) { return i(path) }

// list returns the packages that the patterns name and all that they import, each after its imports.
func list(t *testing.T, dir, goos string, patterns ...string) (packages []listed) {
	t.Helper()
	var complaints bytes.Buffer
	args := []string{"list", "-deps", "-tags=nri_no_wasm", "-json=ImportPath,Dir,Standard,GoFiles,Imports,ImportMap"}
	cmd := exec.CommandContext(t.Context(), "go", append(args, patterns...)...)
	cmd.Dir, cmd.Stderr = dir, &complaints
	cmd.Env = append(os.Environ(), "GOOS="+goos, "GOARCH=amd64", "CGO_ENABLED=0")
	listing, err := cmd.Output()
	if err != nil || len(listing) == 0 {
		t.Fatalf("go list in %s, for %s: %v\n%s", dir, goos, err, &complaints)
	}
	decoder := json.NewDecoder(bytes.NewReader(listing))
	for decoder.More() {
		var p listed
		if err := decoder.Decode(&p); err != nil {
			t.Fatal(err)
		}
		packages = append(packages, p)
	}
	return packages
}

// load checks the packages that the patterns name, and all that they import.
func load(t *testing.T, dir, goos string, patterns ...string) *tree {
	t.Helper()
	tr := &tree{files: token.NewFileSet(), packages: map[string]*types.Package{"unsafe": types.Unsafe}}
	for _, p := range list(t, dir, goos, patterns...) {
		if p.ImportPath == "unsafe" {
			continue
		}
		var files []*ast.File
		for _, name := range p.GoFiles {
			files = append(files, tr.parse(t, filepath.Join(p.Dir, name), nil))
		}
		tr.packages[p.ImportPath] = tr.check(p, files, func(err error) { t.Errorf("for %s: %v", goos, err) })
	}
	return tr
}

// parse reads the named file, unless source gives its text.
func (tr *tree) parse(t *testing.T, name string, source any) *ast.File {
	t.Helper()
	file, err := parser.ParseFile(tr.files, name, source, parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// check skips the bodies of functions outside our module.
func (tr *tree) check(p listed, files []*ast.File, report func(error)) *types.Package {
	config := types.Config{
		Error:            report,
		IgnoreFuncBodies: !strings.HasPrefix(p.ImportPath, module),
		Sizes:            types.SizesFor("gc", "amd64"),
		Importer: importer(func(path string) (*types.Package, error) {
			if vendored, found := p.ImportMap[path]; found {
				path = vendored
			}
			return tr.packages[path], nil
		}),
	}
	checked, _ := config.Check(p.ImportPath, tr.files, files, nil)
	return checked
}
