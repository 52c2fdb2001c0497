package source

import (
	"errors"
	"fmt"
	"go/ast"
	"go/types"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

const released = repository + "/.tools/released"

// A program uses all that the release exports from pkg, as one outside the module can. Each line is a declaration.
type program struct {
	// imports gives the name of each package by its path.
	imports map[string]string
	lines   []string
	// tags gives the JSON tag of each field that has one, by the field's type and name.
	tags map[string]string
}

func programOf(tr *tree) *program {
	p := &program{imports: map[string]string{}, tags: map[string]string{}}
	for path, pkg := range tr.packages {
		if !strings.HasPrefix(path, module+"pkg/") {
			continue
		}
		for _, name := range pkg.Scope().Names() {
			object := pkg.Scope().Lookup(name)
			if object.Exported() {
				p.use(object)
			}
		}
	}
	return p
}

func (p *program) addf(format string, args ...any) {
	p.lines = append(p.lines, fmt.Sprintf(format, args...))
}

func (p *program) qualify(pkg *types.Package) string {
	p.imports[pkg.Path()] = strings.NewReplacer("/", "_", ".", "_", "-", "_").Replace(pkg.Path())
	return p.imports[pkg.Path()]
}

// assign uses a value as one of its type, unless no outside program can write that type's name.
func (p *program) assign(value string, typ types.Type) {
	if strings.Contains(typ.String(), "/internal/") {
		p.addf("var _ = %s", value)
		return
	}
	p.addf("var _ %s = %s", types.TypeString(typ, p.qualify), value)
}

func (p *program) use(object types.Object) {
	name := p.qualify(object.Pkg()) + "." + object.Name()
	switch object := object.(type) {
	case *types.TypeName:
		p.useType(name, object.Type())
	case *types.Const:
		// A constant with another value makes a duplicate key.
		p.addf("var _ = map[bool]int{false: 0, %s == %s: 1}", name, object.Val().ExactString())
		p.assign(name, types.Default(object.Type()))
	default:
		p.assign(name, object.Type())
	}
}

func (p *program) useType(name string, typ types.Type) {
	if types.Comparable(typ) {
		p.addf("var _ map[%s]bool", name)
	}
	switch underlying := typ.Underlying().(type) {
	case *types.Struct:
		p.useFields(name, underlying)
	case *types.Interface:
		// What implemented it still does, and it still has its methods.
		literal := types.TypeString(underlying, p.qualify)
		p.addf("var _ %s = (%s)(nil)", name, literal)
		p.addf("var _ %s = %s(nil)", literal, name)
	default:
		p.addf("var _ = (*%s)(new(%s))", types.TypeString(underlying, p.qualify), name)
	}
	// A value that has no address lacks the methods of a pointer.
	for receiver, of := range map[string]types.Type{"new(%s)": types.NewPointer(typ), "[]any{}[0].(%s)": typ} {
		for method := range types.NewMethodSet(of).Methods() {
			if method.Obj().Exported() {
				p.assign(fmt.Sprintf(receiver, name)+"."+method.Obj().Name(), method.Type())
			}
		}
	}
}

func (p *program) useFields(name string, fields *types.Struct) {
	for i := range fields.NumFields() {
		field := fields.Field(i)
		if !field.Exported() {
			continue
		}
		value := "new(" + name + ")." + field.Name()
		p.assign(value, field.Type())
		p.addf("var _ = %s{%s: %s}", name, field.Name(), value)
		key, _, _ := strings.Cut(reflect.StructTag(fields.Tag(i)).Get("json"), ",")
		p.tags[name+"."+field.Name()] = key
	}
}

func (p *program) source() []string {
	lines := []string{"package outside"}
	for _, path := range slices.Sorted(maps.Keys(p.imports)) {
		lines = append(lines, fmt.Sprintf("import %s %q", p.imports[path], path))
	}
	return append(lines, p.lines...)
}

// broken returns each line of the program that does not compile against the tree.
func (p *program) broken(t *testing.T, tr *tree) (problems []string) {
	lines := p.source()
	file := tr.parse(t, "outside.go", strings.Join(lines, "\n"))
	tr.check(listed{ImportPath: "outside"}, []*ast.File{file}, func(err error) {
		var at types.Error
		if errors.As(err, &at) {
			problems = append(problems, lines[tr.files.Position(at.Pos).Line-1]+"\n\t"+at.Msg)
		}
	})
	return problems
}

func TestAProgramWrittenAgainstTheReleaseStillCompiles(t *testing.T) {
	if _, err := os.Stat(released); err != nil {
		t.Fatalf("%v: run tools/setup released, as make test does", err)
	}
	then := programOf(load(t, released, "linux", "./pkg/..."))
	tr := load(t, repository, "linux", "./pkg/...")
	for _, problem := range then.broken(t, tr) {
		t.Error(problem)
	}
	now := programOf(tr)
	for field, key := range then.tags {
		if now.tags[field] != key {
			t.Errorf("in JSON, %s was %q and is %q", field, key, now.tags[field])
		}
	}

	// The check must be able to fail.
	pkg := then.imports[module+"pkg/agentapi"]
	then.addf("var _ = map[bool]int{false: 0, %s.CodeDrift == 1: 1}", pkg)
	then.addf("var _ int = new(%s.Finding).Check", pkg)
	if len(then.lines) < 100 || len(then.broken(t, tr)) < 2 {
		t.Errorf("a program of %d lines misses a changed constant or a changed field", len(then.lines))
	}
}
