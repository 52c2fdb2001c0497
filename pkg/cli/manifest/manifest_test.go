package manifest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/annotation"
)

const podShape = "{spec: {containers: [{name: app}]}}"

func TestTemplatesAreFoundByShape(t *testing.T) {
	tests := map[string][]string{
		"spec: {jobTargetRef: {template: POD}}":               {""},
		"spec: {head: {template: POD}, groups: [{pod: POD}]}": {"spec.groups[0].pod", "spec.head.template"},
		"spec: {roles: {a.b: POD, c: POD}}":                   {"spec.roles[a.b]", "spec.roles.c"},
		// These have a pod's shape, or a part of it, but make no pod.
		"spec: {containers: [{name: override}]}":       nil,
		"status: {observed: POD}":                      nil,
		"spec: {rules: [{validate: {pattern: POD}}]}":  nil,
		"spec: {scan: {spec: {containers: [a, b]}}}":   nil,
		"spec: {properties: {spec: {containers: {}}}}": nil,
	}
	for body, want := range tests {
		text := "kind: Custom\nmetadata: {name: c}\n" + strings.ReplaceAll(body, "POD", podShape)
		contents, err := Parse([]byte(text))
		var got []string
		for _, pod := range contents.Pods {
			got = append(got, pod.Template)
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, %v; want %q", body, got, err, want)
		}
	}
}

func TestWrongTypesAreNamedWithTheirFix(t *testing.T) {
	tests := map[string]string{
		"metadata: {labels: {sidecar.istio.io/inject: true}}": "labels[sidecar.istio.io/inject] is true, " +
			"but must be a string; put it in quotes",
		"metadata: {annotations: [a: b]}":                         "metadata.annotations is a list, but must be a mapping",
		"spec: {containers: {name: a}}":                           "spec.containers is a mapping, but must be a list",
		"spec: {hostNetwork: 'true'}":                             "must be true or false, without quotes",
		"spec: {hostnetwork: true}":                               "spell it hostNetwork",
		"spec: {containers: [args: [a, 8]]}":                      "spec.containers[0].args[1] is 8",
		"spec: {containers: [env: [{name: DNS, value: yes}]]}":    "env[0].value (in DNS) is true",
		"spec: {containers: [securityContext: {runAsUser: '7'}]}": `runAsUser is "7", but must be a whole number`,
	}
	for body, want := range tests {
		_, _, err := Annotate([]byte("kind: Pod\n" + body))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", body, err, want)
		}
	}
}

// randomTree returns nested lists and mappings, and counts the pod templates in them.
func randomTree(random *rand.Rand, depth int, templates *int) any {
	switch choice := random.IntN(4); {
	case depth == 0 || choice == 0:
		*templates++
		metadata := []any{nil, object{}, object{"annotations": object{annotation.Networks: "macvlan"}}}
		return object{"metadata": metadata[random.IntN(3)], "spec": object{"containers": []any{object{"name": "é"}}}}
	case choice == 1:
		return "a\nb: # c"
	case choice == 2:
		return []any{randomTree(random, depth-1, templates), randomTree(random, depth-1, templates)}
	}
	return object{"a": randomTree(random, depth-1, templates), "b": randomTree(random, depth-1, templates)}
}

func TestAnnotateReachesEachTemplateOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 100 {
		templates := 0
		tree := object{"kind": "Custom", "metadata": object{"name": fmt.Sprint("c", i)}}
		tree["spec"] = object{"root": randomTree(random, 4, &templates)}
		text, _ := yaml.Marshal(tree)
		if i%2 == 0 {
			text, _ = yaml.YAMLToJSON(text)
		}
		once, count, err := Annotate(text)
		twice, _, _ := Annotate(once)
		added := strings.Count(string(once), "default/istio-cni")
		if err != nil || count != templates || added != templates || !slices.Equal(once, twice) {
			t.Fatalf("%d of %d templates, %v:\n%s\nbecame\n%s", added, templates, err, text, once)
		}
	}
}

func TestPastedTextIsRefusedWithItsCause(t *testing.T) {
	for text, cause := range map[string]string{
		"```yaml\nkind: Pod\n```\n":                      "Line 1 of the input is a Markdown fence",
		"kind: Service\n---\nkind: Pod\nspec:\n\ta: b\n": "Line 5 of the input is indented with a tab",
		"apiVersion: v1\nkind:\u00a0Pod\nspec: {}\n":     "Line 2 of the input has a no-break space",
		"// the cart\n{\n  \"kind\": \"Pod\"\n}\n":       "Line 1 of the input is a // comment",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestWhatIsPassedOverIsNamed(t *testing.T) {
	for text, want := range map[string]string{
		"kind: Deployment\nspec: {template: {containers: [{name: a}]}}":             "its template",
		"kind: Search\nspec: {nodeSets: [{podTemplate: {metadata: {labels: {}}}}]}": "spec.nodeSets[0].podTemplate",
		"kind: Deployment\nspec: {template: {spec: {containers: [{name: a}]}}}":     "",
		"kind: Search\nspec: {podTemplate: {spec: {containers: []}}}":               "",
		"kind: Certificate\nspec: {secretTemplate: {metadata: {}}}":                 "",
	} {
		got := strings.Join(Warnings([]byte(text)), "\n")
		if !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s\ngives %q, want %q", text, got, want)
		}
	}
}

// FuzzAnnotate holds that the splicer never panics, and that a second run on its output changes nothing.
func FuzzAnnotate(f *testing.F) {
	for _, metadata := range []string{
		"",
		"metadata:\n",
		"metadata: {name: é} # a comment\r\n",
		"metadata: &m\n  annotations:\n    " + annotation.Networks + ": >-\n      a,\n      b\n",
		"metadata:\n  annotations: {" + annotation.Networks + `: '[{"name": "a"}]'}` + "\n",
	} {
		f.Add("---\nkind: Pod\n" + metadata + "spec: {containers: [{name: app}]}\n")
	}
	f.Add(`{"kind": "List", "items": [{"kind": "Pod", "metadata": {"name": "a\/b"}}]} {"kind": "Pod"}`)
	f.Fuzz(func(t *testing.T, input string) {
		text, err := Read(strings.NewReader(input))
		if err != nil {
			return
		}
		once, pods, err := Annotate(text)
		if err != nil {
			return
		}
		twice, again, err := Annotate(once)
		if err != nil || again != pods || !slices.Equal(once, twice) {
			t.Fatalf("%q became %q, and then %q: %v", text, once, twice, err)
		}
	})
}
