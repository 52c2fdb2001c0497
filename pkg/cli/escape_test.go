package cli

import (
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestLineSpellsOutControlsAndKeepsText(t *testing.T) {
	for text, want := range map[string]string{
		"shop/cart é 名前": "shop/cart é 名前",
		"\x1b[2J\r\n\t":  `\x1b[2J\r\n\t`,
		"\x7f\u009b":     `\x7f\u009b`,
		"\u202e\u2028":   `\u202e\u2028`,
		"\x9b":           "\ufffd",
	} {
		if got := EscapeLine(text); got != want {
			t.Errorf("%q gives %q", text, got)
		}
	}
	if got := EscapeLines("a\r\n\tb\rc"); got != "a\n\tb\\rc" {
		t.Errorf("Lines gives %q", got)
	}
}

func TestAnyTextComesOutSafe(t *testing.T) {
	const controls = "\x00\a\b\v\f\r\x1b\x7f\u0085\u009b\u200b\u202e\u2028\u2066\ufeff\U000e0041"
	pieces := append(strings.Split(controls, ""), "\n", "\t", "a", "é", `"`, `\`, "\x9b", "\xc2")
	random := rand.New(rand.NewPCG(13, 0))
	for range 2000 {
		var text string
		for range random.IntN(8) {
			text += pieces[random.IntN(len(pieces))]
		}
		data, err := escapedJSON(text)
		var decoded string
		if err := errors.Join(err, json.Unmarshal(data, &decoded)); err != nil || decoded != string([]rune(text)) {
			t.Fatalf("%q comes back from JSON as %q, %v", text, decoded, err)
		}
		line := EscapeLine(text) + errorLine(errors.New(text))
		all := line + EscapeLines(text) + string(data)
		if strings.ContainsAny(line, "\n\t") || strings.ContainsAny(all, controls) || !utf8.ValidString(all) {
			t.Fatalf("%q gives %q", text, all)
		}
	}
}

func TestAnErrorBecomesOneLine(t *testing.T) {
	if got := errorLine(errors.Join(io.EOF, errors.New("  second"))); got != "EOF; second" {
		t.Errorf("the line is %q", got)
	}
}

func TestRedactHidesSecrets(t *testing.T) {
	for _, text := range []string{
		"used eyJhbGciOiJub25lIn0.SECRET.SECRET today",
		"Authorization: Bearer SECRET-SECRET",
		`{"k8s_auth_token": "SECRET with \" SECRET"}`,
		"{\"password\":\n  \"SECRET\"}",
		`msg="config {\"etcd_key\":\"SECRET\"}"`,
		`{"credentials": {"user": "a", "pin": "SECRET"}}`,
		"users:\n- user:\n    token: SECRET\n    client-key-data: LS0tLS1CRUdJTiSECRET==\n",
		"token: |\n  SECRET\n  SECRET\n",
		"HTTPS_PROXY=http://me:SECRET@proxy.example:3128",
		"GET /x?api_key=SECRET&a=b",
		"-----BEGIN EC PRIVATE KEY-----\nSECRET\n-----END EC PRIVATE KEY-----",
		"-----BEGIN PRIVATE KEY-----\nSECRET",
	} {
		data, err := RedactedJSON([]string{text, text})
		if got := Redact(text) + string(data); err != nil || !json.Valid(data) || strings.Contains(got, "SECRET") {
			t.Errorf("%q gives %q, %v", text, got, err)
		}
	}
}

func TestRedactKeepsWhatABugReportNeeds(t *testing.T) {
	for _, text := range []string{
		`{"type": "istio-cni", "kubeconfig": "/var/run/istio-cni/istio-cni-kubeconfig"}`,
		"meta skuid 1337 tcp dport { 80, 443 } redirect to :15001",
		"level=INFO msg=captured pod=vault/token-issuer-7d9f ip=10.0.0.1 server=https://10.96.0.1:443",
	} {
		if got := Redact(text); got != text {
			t.Errorf("%q becomes %q", text, got)
		}
	}
}
