package fleet

import (
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"istio-cni/pkg/cli/cluster"
	"istio-cni/pkg/cli/explain"
	"istio-cni/pkg/cli/policy"
	"istio-cni/pkg/rules"
)

// addKeys collects the JSON keys of a type and of all that it holds, but for those within a pod's plan.
func addKeys(keys map[string]bool, t reflect.Type) {
	switch {
	case t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer:
		addKeys(keys, t.Elem())
	case t.Kind() == reflect.Struct && t != reflect.TypeFor[rules.Capture]():
		for field := range t.Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if key == "-" || !field.IsExported() && !field.Anonymous {
				continue
			}
			if key != "" {
				keys[key] = true
			} else if !field.Anonymous {
				keys[field.Name] = true
			}
			addKeys(keys, field.Type)
		}
	}
}

func TestTheDocsNameEachJSONKey(t *testing.T) {
	page, err := os.ReadFile("../../../docs/json.md")
	if err != nil {
		t.Fatal(err)
	}
	sections := map[string]string{}
	for _, section := range strings.Split(string(page), "\n## ") {
		title, text, _ := strings.Cut(section, "\n")
		sections[title] = text
	}
	for command, c := range map[string]struct {
		value any
		// refersTo is the text of the sections that describe a part of the value.
		refersTo string
	}{
		"status":       {cluster.Status{}, sections["A pod"]},
		"explain":      {explain.End{}, sections["A pod"]},
		"explain --to": {policy.Judged{}, sections["A pod"] + sections["explain"]},
		"doctor":       {cluster.Folded{}, ""},
		"report":       {cluster.Report{}, sections["A pod"]},
		"precheck":     {cluster.PrecheckResult{}, sections["doctor"]},
		"bundle":       {bundleIndex{}, ""},
		"version":      {versions{}, ""},
	} {
		keys := map[string]bool{}
		addKeys(keys, reflect.TypeOf(c.value))
		for key := range keys {
			if !strings.Contains(sections[command]+c.refersTo, "`"+key+"`") {
				t.Errorf("docs/json.md does not name the key %s of %s", key, command)
			}
		}
		for _, named := range regexp.MustCompile("`(\\w+)`").FindAllStringSubmatch(sections[command], -1) {
			if !keys[named[1]] {
				t.Errorf("docs/json.md names the key %s, which %s does not have", named[1], command)
			}
		}
	}
}
