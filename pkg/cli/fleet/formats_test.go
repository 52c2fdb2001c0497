package fleet

import (
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"istio-cni/pkg/cli"
)

func TestConversionsKeepTextAsText(t *testing.T) {
	texts := []string{
		"no", "80:80", "1e3", "a: b # c", "{.x}", "two\nlines", "\x1b[2J\x7f\u009b", "a\u202eb\u2028\U000e0001",
	}
	document, err := toYAML(texts)
	if err != nil || cli.EscapeLines(string(document)) != string(document) {
		t.Fatalf("%v in %q", err, document)
	}
	var decoded []any
	err = yaml.Unmarshal(document, &decoded)
	if err != nil || !slices.EqualFunc(decoded, texts, func(a any, b string) bool { return a == b }) {
		t.Errorf("%s decodes to %q, %v", document, decoded, err)
	}

	convert, err := parseJSONPath(`{range [*]}{@}{"\n"}{end}`)
	if err != nil {
		t.Fatal(err)
	}
	lines, err := convert(texts)
	if got := string(lines); err != nil || strings.Count(got, "\n") != len(texts) || cli.EscapeLines(got) != got {
		t.Errorf("%v in %q", err, got)
	}
}

func TestASelectionAsksOnlyItsNodes(t *testing.T) {
	w, _, b := healthyWorld(t)
	b.before = func() { t.Error("the agent on b was asked") }
	w.serve("b", b)
	w.expect("status cart", 0, "shop/cart a ambient captured", "on 1 node", "!shop/db")
	w.Add("pods", `{metadata: {name: lost, namespace: shop}, spec: {nodeName: gone}, status: {phase: Running}}`)
	w.expect("status cart lost", 1, "shop/lost gone ambient unknown")
}
