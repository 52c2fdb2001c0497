package manifest

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
)

// convert fills a struct from a part of a manifest. It names a value of the wrong type by its path,
// with the fix, where the JSON decoder would speak of Go's types.
func convert[T any](part object, at path, into *T) error {
	if err := checkType(part, reflect.TypeFor[T](), place{path: at}); err != nil {
		return err
	}
	data, err := json.Marshal(part)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

// A place is a path, and the name of the container or variable that it leads through.
type place struct {
	path path
	item string
}

func (p place) String() string {
	if p.item == "" {
		return p.path.String()
	}
	return fmt.Sprintf("%s (in %s)", p.path, p.item)
}

func checkType(value any, want reflect.Type, at place) error {
	if value == nil {
		return nil
	}
	switch want.Kind() {
	case reflect.Pointer:
		return checkType(value, want.Elem(), at)
	case reflect.Slice:
		return checkList(value, want.Elem(), at)
	case reflect.Map, reflect.Struct:
		return checkMapping(value, want, at)
	case reflect.String:
		if _, ok := value.(string); !ok {
			return mismatch(value, at, "a string; put it in quotes")
		}
	case reflect.Bool:
		if _, ok := value.(bool); !ok {
			return mismatch(value, at, "true or false, without quotes")
		}
	case reflect.Uint32:
		if !isUint32(value) {
			return mismatch(value, at, "a whole number from 0 to 4294967295, without quotes")
		}
	}
	return nil
}

func isUint32(value any) bool {
	switch n := value.(type) {
	case int64:
		return n >= 0 && n <= math.MaxUint32
	case float64:
		// Some tools write 1337 as 1337.0.
		return n >= 0 && n <= math.MaxUint32 && n == math.Trunc(n)
	}
	return false
}

func checkList(value any, want reflect.Type, at place) error {
	items, ok := value.([]any)
	if !ok {
		return mismatch(value, at, `a list; begin each item with "- "`)
	}
	for i, item := range items {
		itemAt := place{at.path.index(i), at.item}
		fields, _ := item.(object)
		if name, named := fields["name"].(string); named {
			itemAt.item = name
		}
		if err := checkType(item, want, itemAt); err != nil {
			return err
		}
	}
	return nil
}

func checkMapping(value any, want reflect.Type, at place) error {
	fields, ok := value.(object)
	if !ok {
		return mismatch(value, at, `a mapping; write each entry as "key: value", with no dash`)
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		fieldAt := place{at.path.key(key), at.item}
		name, fieldType := fieldOf(want, key)
		if fieldType == nil {
			continue
		}
		if name != key {
			return fmt.Errorf("%s is not a field that Kubernetes knows; spell it %s", fieldAt, name)
		}
		if err := checkType(fields[key], fieldType, fieldAt); err != nil {
			return err
		}
	}
	return nil
}

// fieldOf returns the spelling and the type of a key, in whatever case it is written. The type is
// nil for a key that we do not read.
func fieldOf(t reflect.Type, key string) (string, reflect.Type) {
	if t.Kind() == reflect.Map {
		return key, t.Elem()
	}
	for _, field := range reflect.VisibleFields(t) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name != "" && strings.EqualFold(name, key) && isOwnField(t, field) {
			return name, field.Type
		}
	}
	return "", nil
}

// isOwnField is false for a field of an embedded struct that has a JSON key of its own.
func isOwnField(t reflect.Type, field reflect.StructField) bool {
	for depth := 1; depth < len(field.Index); depth++ {
		if t.FieldByIndex(field.Index[:depth]).Tag.Get("json") != "" {
			return false
		}
	}
	return true
}

func mismatch(value any, at place, want string) error {
	got := fmt.Sprintf("%v", value)
	switch value := value.(type) {
	case string:
		got = fmt.Sprintf("%.60q", value)
	case []any:
		got = "a list"
	case object:
		got = "a mapping"
	}
	return fmt.Errorf("%s is %s, but must be %s", at, got, want)
}
