package cli

import (
	"encoding/json"
	"regexp"
	"sync"
)

const redacted = "REDACTED"

// A secret is a pattern, and what replaces each match.
type secret struct {
	pattern     *regexp.Regexp
	replacement string
}

// secrets are compiled on first use, because the agent links this package and never redacts with it.
var secrets = sync.OnceValue(func() []secret {
	// A key that is named for a secret, with its colon or equals sign, in JSON, YAML, a log line or a URL.
	const key = `(?i)((?:token|secret|passw(?:or)?d|passphrase|credential|authorization|` +
		`(?:private|api|access|client|etcd|auth|shared)[_-]?key|psk)[\w-]*\\*["']?[ \t]*[:=][ \t]*)`
	of := func(pattern, replacement string) secret { return secret{regexp.MustCompile(pattern), replacement} }
	return []secret{
		of(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\z)`, redacted),
		// The same in base64, as a kubeconfig has it.
		of(`LS0tLS1CRUdJTi[\w+/=]+`, redacted),
		// The tokens of service accounts, OpenShift, kubeadm and AWS.
		of(`eyJ[\w-]{4,}\.[\w-]+(?:\.[\w-]*)?|sha256~[\w-]{20,}|\b[a-z0-9]{6}\.[a-z0-9]{16}\b|\bA[KS]IA[A-Z0-9]{16}\b`,
			redacted),
		of(`(?i)\b(bearer|basic)[ \t]+[\w.~+/=-]{8,}`, "$1 "+redacted),
		of(`(://)[^/\s@"]+@`, "${1}"+redacted+"@"),
		of(key+`(?:\s*"(?:[^"\\]|\\.)*"|\\+"[^"]*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}|[|>][+-]?(?:\n[ \t]+\S+)+|[^\s,"&]+)`,
			`${1}"`+redacted+`"`),
	}
})

// Redact replaces whatever looks like a token, a key or a password. It errs towards hiding too much.
func Redact(text string) string {
	for _, s := range secrets() {
		text = s.pattern.ReplaceAllString(text, s.replacement)
	}
	return text
}

// RedactedJSON is JSON with each string redacted.
func RedactedJSON(value any) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	// Most strings come many times, such as keys and reasons.
	done := map[string][]byte{}
	data = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).ReplaceAllFunc(data, func(literal []byte) []byte {
		if known, ok := done[string(literal)]; ok {
			return known
		}
		// The encoder wrote the literal, so neither call can fail.
		var text string
		_ = json.Unmarshal(literal, &text)
		clean, _ := json.Marshal(Redact(text))
		done[string(literal)] = clean
		return clean
	})
	return escapedJSON(json.RawMessage(data))
}
