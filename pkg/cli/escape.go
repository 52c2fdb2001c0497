package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// isUnsafe covers the controls C0 and C1, the line separators, and the invisible format characters,
// among them those that reverse the direction of text.
func isUnsafe(r rune) bool {
	if r < unicode.MaxASCII {
		return r < ' '
	}
	return unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp)
}

// EscapeLine spells out each character that could move the cursor or hide text, such as \x1b and \n.
func EscapeLine(text string) string { return escape(text, "", goEscape) }

// EscapeLines is EscapeLine for text whose line breaks and tabs are its layout.
func EscapeLines(text string) string {
	return escape(strings.ReplaceAll(text, "\r\n", "\n"), "\n\t", goEscape)
}

// escapedJSON encodes a value with those characters escaped. It decodes to the same value.
func escapedJSON(value any) ([]byte, error) {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return nil, err
	}
	// The encoder has escaped the line breaks in strings, so those that are left are its own.
	needsEscape := func(r rune) bool { return r != '\n' && isUnsafe(r) }
	// A large cluster's answer is many megabytes, so it is copied only if it must be.
	if bytes.ContainsFunc(data, needsEscape) {
		data = []byte(escape(string(data), "\n", jsonEscape))
	}
	return append(data, '\n'), nil
}

// escape also turns each byte that is not UTF-8 into U+FFFD, since a terminal may take it for C1.
func escape(text, keep string, spell func(rune) string) string {
	var b strings.Builder
	b.Grow(len(text))
	for _, r := range text {
		if isUnsafe(r) && !strings.ContainsRune(keep, r) {
			b.WriteString(spell(r))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

func goEscape(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") }

func jsonEscape(r rune) string {
	var b strings.Builder
	for _, unit := range utf16.AppendRune(nil, r) {
		fmt.Fprintf(&b, `\u%04x`, unit)
	}
	return b.String()
}

// errorLine returns an error's message as one safe line.
func errorLine(err error) string {
	var lines []string
	for line := range strings.Lines(err.Error()) {
		if strings.TrimSpace(line) != "" {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	return EscapeLine(strings.Join(lines, "; "))
}
