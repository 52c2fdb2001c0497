package settings

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"istio-cni/pkg/mesh"
)

// A value is a flag that is parsed into a type of its own.
type value[T any] struct {
	into       *T
	parse      func(string) (T, error)
	text, kind string
}

func (v *value[T]) String() string { return v.text }
func (v *value[T]) Type() string   { return v.kind }

func (v *value[T]) Set(text string) (err error) {
	v.text = text
	*v.into, err = v.parse(text)
	return err
}

func parsed[T any](f *pflag.FlagSet, into *T, name, initial string, parse func(string) (T, error), usage string) {
	v := &value[T]{into: into, parse: parse, kind: "string"}
	if strings.HasPrefix(usage, "YAML") {
		v.kind = "yaml"
	}
	if err := v.Set(initial); err != nil {
		panic(err)
	}
	f.Var(v, name, usage)
}

func optionalBool(f *pflag.FlagSet, into **bool, name, usage string) {
	parse := func(text string) (*bool, error) {
		b, err := strconv.ParseBool(text)
		return &b, err
	}
	f.VarPF(&value[*bool]{into: into, parse: parse, kind: "bool"}, name, "", usage).NoOptDefVal = "true"
}

func choice(f *pflag.FlagSet, into *Choice, name, usage string) {
	parse := func(text string) (Choice, error) {
		on, err := strconv.ParseBool(text)
		return Choice(strconv.FormatBool(on)), err
	}
	f.VarPF(&value[Choice]{into: into, parse: parse, kind: "bool"}, name, "", usage).NoOptDefVal = "true"
}

func uids(text string) (list []uint32, err error) {
	items, _ := names(text)
	for _, item := range items {
		uid, err := strconv.ParseUint(item, 10, 32)
		// The kernel takes the highest number for no uid at all.
		if err != nil || uid == math.MaxUint32 {
			return nil, fmt.Errorf("%q is not a numeric user id", item)
		}
		list = append(list, uint32(uid))
	}
	return list, nil
}

func taintKey(text string) (string, error) {
	if problems := validation.IsQualifiedName(text); text != "" && len(problems) > 0 {
		return "", fmt.Errorf("it is not the key of a taint: %s", problems[0])
	}
	return text, nil
}

// selectors is strict, because a misspelt key would leave an empty selector, which matches every pod.
func selectors(text string) (list []mesh.Selector, err error) {
	err = yaml.UnmarshalStrict([]byte(text), &list)
	return list, err
}

func names(text string) ([]string, error) {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }), nil
}

func address(is func(netip.Addr) bool, family string) func(string) (netip.Addr, error) {
	return func(text string) (netip.Addr, error) {
		addr, err := netip.ParseAddr(text)
		if err != nil || !is(addr) || addr.Is4In6() || addr.Zone() != "" {
			return addr, fmt.Errorf("it is not an %s address", family)
		}
		return addr, nil
	}
}

// fileMode reads 0640 as octal and 416 as decimal, as Istio does.
func fileMode(text string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(text, 0, 9)
	if err != nil {
		return 0, errors.New("it is not a file mode such as 0600")
	}
	return fs.FileMode(mode), nil
}

func labelSelector(text string) (labels.Selector, error) { return labels.Parse(text) }
