package source

import (
	"go/ast"
	"go/constant"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// doctors are the packages whose findings a doctor prints.
var doctors = []string{
	module + "pkg/nodeagent/inspect",
	module + "pkg/cli/cluster",
	module + "pkg/install",
}

func TestTroubleshootingHasASectionForEachOfDoctorsChecks(t *testing.T) {
	var sections []string
	inDoctorsPart := false
	for _, line := range prose(t, "docs/troubleshooting.md") {
		if strings.HasPrefix(line, "## ") {
			inDoctorsPart = strings.HasPrefix(line, "## What doctor finds")
		}
		if name, isSection := strings.CutPrefix(line, "### "); isSection && inDoctorsPart {
			sections = append(sections, name)
		}
	}

	var checks []string
	tr := load(t, repository, "linux", doctors...)
	for _, p := range list(t, repository, "linux", doctors...) {
		if slices.Contains(doctors, p.ImportPath) {
			checks = append(checks, tr.checkNames(t, p)...)
		}
	}
	slices.Sort(checks)
	for _, check := range slices.Compact(slices.Clone(checks)) {
		if !slices.Contains(sections, check) {
			t.Errorf("docs/troubleshooting.md has no section for the check %s", check)
		}
	}
	// This also fails if checkNames has stopped seeing how findings are made.
	for _, section := range sections {
		if !slices.Contains(checks, section) {
			t.Errorf("docs/troubleshooting.md has a section for %s, which is no doctor's check", section)
		}
	}
}

// checkNames returns the string constants that a package passes as a parameter named check, or puts
// into a literal's field named Check.
func (tr *tree) checkNames(t *testing.T, p listed) (names []string) {
	var files []*ast.File
	for _, name := range p.GoFiles {
		files = append(files, tr.parse(t, filepath.Join(p.Dir, name), nil))
	}
	info := types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	config := types.Config{Importer: importer(func(path string) (*types.Package, error) {
		return tr.packages[path], nil
	})}
	if _, err := config.Check(p.ImportPath, tr.files, files, &info); err != nil {
		t.Fatal(err)
	}

	for i, file := range files {
		if strings.HasPrefix(p.GoFiles[i], "precheck") {
			// docs/migration.md describes these.
			continue
		}
		for node := range ast.Preorder(file) {
			value := info.Types[checkNameIn(node, &info)].Value
			if value != nil && value.Kind() == constant.String {
				names = append(names, constant.StringVal(value))
			}
		}
	}
	return names
}

// checkNameIn returns nil unless the node is a call or a field that names a check.
func checkNameIn(node ast.Node, info *types.Info) ast.Expr {
	switch node := node.(type) {
	case *ast.KeyValueExpr:
		if types.ExprString(node.Key) == "Check" {
			return node.Value
		}
	case *ast.CallExpr:
		signature, isFunction := info.TypeOf(node.Fun).(*types.Signature)
		if !isFunction {
			return nil
		}
		for i := range min(signature.Params().Len(), len(node.Args)) {
			if signature.Params().At(i).Name() == "check" {
				return node.Args[i]
			}
		}
	}
	return nil
}
