package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// A source is a stream's text, and where each of its values begins.
type source struct {
	text    []byte
	docs    []document
	newline string
	splices []splice
}

type document struct {
	root *yaml.Node
	// lines holds the offset in the text of each line that the parser counted.
	lines []int
}

type splice struct {
	start, end int
	text       string
}

var (
	lineBreak = regexp.MustCompile("\r\n|[\r\n\u0085\u2028\u2029]")
	// YAML has neither of these escapes of JSON. The parser gets others of the same length.
	jsonOnly = strings.NewReplacer(`\\`, `\\`, `\/`, `\"`, `\ud`, `\u0`, `\uD`, `\u0`)
)

func parseSource(text []byte) (*source, error) {
	s := &source{text: text, newline: "\n"}
	if bytes.Contains(text, []byte("\r\n")) {
		s.newline = "\r\n"
	}
	// kubectl also reads JSON objects that simply follow each other, which is not YAML.
	start := 0
	for decoder := json.NewDecoder(bytes.NewReader(text)); ; {
		var raw json.RawMessage
		if decoder.Decode(&raw) != nil || raw[0] != '{' {
			break
		}
		start = int(decoder.InputOffset())
		if err := s.parse(jsonOnly.Replace(string(raw)), start-len(raw)); err != nil {
			return nil, err
		}
	}
	return s, s.parse(strings.TrimRight(string(text[start:]), " \t\r\n"), start)
}

func (s *source) parse(part string, offset int) error {
	lines := []int{offset}
	for _, match := range lineBreak.FindAllStringIndex(part, -1) {
		lines = append(lines, offset+match[1])
	}
	for decoder := yaml.NewDecoder(strings.NewReader(part)); ; {
		var node yaml.Node
		err := decoder.Decode(&node)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if root := node.Content[0]; len(root.Content) > 0 {
			s.docs = append(s.docs, document{root, lines})
		}
	}
}

func (s *source) offset(d document, n *yaml.Node) int {
	at := d.lines[n.Line-1]
	for range n.Column - 1 {
		_, size := utf8.DecodeRune(s.text[at:])
		at += size
	}
	return at
}

// A style is one of YAML's two ways to write a mapping.
type style int

const (
	block style = iota
	// flow has braces, as JSON does.
	flow
)

// set gives the path a value, making the mappings on the way that are missing.
func (s *source) set(d document, rest path, value string) error {
	var key *yaml.Node
	node, within := d.root, block
	for ; len(rest) > 0 && node.Kind != yaml.ScalarNode; rest = rest[1:] {
		if node.Style&yaml.FlowStyle != 0 {
			within = flow
		}
		switch {
		case node.Kind == yaml.SequenceNode && rest[0].index < len(node.Content):
			node = node.Content[rest[0].index]
		case node.Kind == yaml.MappingNode:
			at := lastKey(node, rest[0].key)
			if at < 0 {
				s.splices = append(s.splices, s.insert(d, node, within, rest, value))
				return nil
			}
			key, node = node.Content[at], node.Content[at+1]
		default:
			return errShared
		}
	}
	if node.Kind != yaml.ScalarNode || node.Anchor != "" {
		return errShared
	}
	text := asYAML(value)
	if within == flow || len(rest) > 0 || node.Style&yaml.DoubleQuotedStyle != 0 {
		text = asJSON(rest, value)
	}
	s.splices = append(s.splices, s.replace(d, key, node, text))
	return nil
}

// lastKey returns where a mapping has a key, or -1. Of repeated keys, kubectl takes the last.
func lastKey(mapping *yaml.Node, key string) int {
	for i := len(mapping.Content) - 2; i >= 0; i -= 2 {
		if mapping.Content[i].Value == key {
			return i
		}
	}
	return -1
}

func (s *source) replace(d document, key, value *yaml.Node, text string) splice {
	if value.Value == "" && value.Style == 0 {
		// A missing value has no place of its own.
		start := s.offset(d, key)
		start += bytes.IndexByte(s.text[start:], ':') + 1
		return splice{start, start, " " + text}
	}
	start := s.offset(d, value)
	return splice{start, s.scalarEnd(start, value), text}
}

// insert adds a key ahead of a mapping's first, which is the one place whose indentation is known.
func (s *source) insert(d document, mapping *yaml.Node, within style, rest path, value string) splice {
	entry := quote(rest[0].key) + ": " + asJSON(rest[1:], value)
	if len(mapping.Content) == 0 {
		at := s.offset(d, mapping)
		at += bytes.IndexByte(s.text[at:], '{') + 1
		return splice{at, at, entry}
	}
	first := mapping.Content[0]
	at := s.offset(d, first)
	before := string(s.text[d.lines[first.Line-1]:at])
	if within == flow && strings.TrimSpace(before) == "" {
		return splice{at, at, entry + "," + s.newline + before}
	}
	if within == flow {
		return splice{at, at, entry + ", "}
	}
	var b strings.Builder
	indent := strings.Repeat(" ", first.Column-1)
	for i, step := range rest {
		if i > 0 {
			b.WriteString(s.newline + indent + strings.Repeat("  ", i))
		}
		b.WriteString(step.key + ":")
	}
	return splice{at, at, b.String() + " " + asYAML(value) + s.newline + indent}
}

var plainScalar = regexp.MustCompile(`^\w[\w./@, -]*$`)

// asJSON spells the value inside a mapping for each step.
func asJSON(rest path, value string) string {
	if len(rest) == 0 {
		return quote(value)
	}
	return fmt.Sprintf("{%s: %s}", quote(rest[0].key), asJSON(rest[1:], value))
}

// asYAML spells a string with the fewest quotes.
func asYAML(value string) string {
	switch {
	case plainScalar.MatchString(value):
		return value
	case !lineBreak.MatchString(value):
		return "'" + strings.ReplaceAll(value, "'", "''") + "'"
	}
	return quote(value)
}

func quote(s string) string {
	text, _ := json.Marshal(s)
	return string(text)
}

var (
	doubleQuoted = regexp.MustCompile(`^"(?s:[^"\\]|\\.)*"`)
	singleQuoted = regexp.MustCompile(`^'(?:[^']|'')*'`)
)

// scalarEnd is needed because the parser says only where a value begins.
func (s *source) scalarEnd(start int, n *yaml.Node) int {
	rest := s.text[start:]
	quoted := max(len(doubleQuoted.Find(rest)), len(singleQuoted.Find(rest)))
	if quoted > 0 {
		return start + quoted
	}
	end := 0
	if n.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
		end = max(bytes.IndexAny(rest, "\r\n"), 0)
	}
	// The other styles differ from their text only in white space.
	for _, word := range strings.FieldsFunc(n.Value, unicode.IsSpace) {
		end += max(bytes.Index(rest[end:], []byte(word)), 0) + len(word)
		end = min(end, len(rest))
	}
	return start + end
}

// edited returns the text with its splices made.
func (s *source) edited() []byte {
	slices.SortFunc(s.splices, func(a, b splice) int { return a.start - b.start })
	var out []byte
	at := 0
	for _, c := range s.splices {
		out = append(out, s.text[min(at, c.start):c.start]...)
		out = append(out, c.text...)
		at = c.end
	}
	return append(out, s.text[at:]...)
}
