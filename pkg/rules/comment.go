package rules

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// comment returns a rule's comment in the kernel: its reason, its format and a digest of body, which
// is what the kernel is given. Only what follows the # is ever compared.
func comment(r Rule, format Format, body string) string {
	if format == Format1 {
		digest := sha256.Sum256([]byte(r.words()))
		return fmt.Sprintf("%s #%x", r.Why, digest[:6])
	}
	digest := sha256.Sum256([]byte(body))
	return fmt.Sprintf("%s #%d:%x", r.Why, format, digest[:6])
}

// DigestOf returns the part of a comment that stands for the rule. It is empty if the comment is not ours.
func DigestOf(comment string) string {
	_, digest, _ := strings.Cut(comment, " #")
	return digest
}
