package rules

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"testing"
)

func sampleCaptures(t *testing.T) (captures map[string]Capture) {
	t.Helper()
	data, err := os.ReadFile("testdata/captures.json")
	if err == nil {
		err = json.Unmarshal(data, &captures)
	}
	if err != nil {
		t.Fatal(err)
	}
	return captures
}

var reasons = regexp.MustCompile(`"[^"]* #`)

// stored returns what the kernel is given in both back ends, without the reasons, which are free to change.
func stored(t *testing.T, set *Set) string {
	t.Helper()
	text := set.NftTable().String()
	for _, f := range DualStack.Families() {
		script, err := set.iptablesScript(f)
		if err != nil {
			t.Fatal(err)
		}
		text += script
	}
	return reasons.ReplaceAllString(text, `"#`)
}

// Running pods hold these rules. Those of Format1 are the release's, which the upgrade test also runs.
func TestTheRulesOfAFormatNeverChange(t *testing.T) {
	sums := map[string]map[Format]string{
		"ambient":             {Format1: "38296ea8398d", Format2: "924f6c81dce5", Format3: "51fab94ed499"},
		"ambient with guests": {Format1: "cd1a17d262cd", Format2: "d309192a8d4c", Format3: "24d0fe175ea1"},
		"sidecar":             {Format1: "697195d5b273", Format2: "e7790b1e6bd7", Format3: "816ab3c1d173"},
		"sidecar with lists":  {Format1: "5f1ad9ee58ef", Format2: "85087628553a", Format3: "07bf2eedf1b6"},
		"tproxy":              {Format1: "2f318bf11736", Format2: "52e92883a0ff", Format3: "d19afe683ee7"},
	}
	for name, c := range sampleCaptures(t) {
		for format := Format1; format <= Current; format++ {
			text := stored(t, Build(c, StackOf(c, nil), format))
			sum := sha256.Sum256([]byte(text))
			if got := fmt.Sprintf("%x", sum[:6]); got != sums[name][format] {
				t.Errorf("%s in format %d has the sum %s. If the change is meant, give it a new Format:\n%s",
					name, format, got, text)
			}
		}
	}
}
