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
		if err := decoder.Decode(&node); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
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

// set returns the splice that gives the path a value, making the mappings on the way that are missing.
func (s *source) set(d document, path []step, value string) (splice, error) {
	node, key, flow := d.root, (*yaml.Node)(nil), false
	for ; len(path) > 0 && node.Kind != yaml.ScalarNode; path = path[1:] {
		flow = flow || node.Style&yaml.FlowStyle != 0
		switch node.Kind {
		case yaml.SequenceNode:
			node = node.Content[path[0].index]
		case yaml.MappingNode:
			mapping := node
			for i := 0; i < len(mapping.Content); i += 2 {
				if mapping.Content[i].Value == path[0].key {
					key, node = mapping.Content[i], mapping.Content[i+1]
				}
			}
			if node == mapping {
				return s.insert(d, mapping, flow, path, value), nil
			}
		default:
			return splice{}, errShared
		}
	}
	if node.Kind != yaml.ScalarNode || node.Anchor != "" {
		return splice{}, errShared
	}
	start := s.offset(d, node)
	text := nested(path, value, flow || len(path) > 0 || node.Style&yaml.DoubleQuotedStyle != 0)
	if node.Value == "" && node.Style == 0 {
		// A missing value has no place of its own.
		start = s.offset(d, key)
		start += bytes.IndexByte(s.text[start:], ':') + 1
		return splice{start, start, " " + text}, nil
	}
	return splice{start, s.scalarEnd(start, node), text}, nil
}

// insert adds a key ahead of a mapping's first, which is the one place whose indentation is known.
func (s *source) insert(d document, mapping *yaml.Node, flow bool, path []step, value string) splice {
	entry := quote(path[0].key) + ": " + nested(path[1:], value, true)
	if len(mapping.Content) == 0 {
		at := s.offset(d, mapping)
		at += bytes.IndexByte(s.text[at:], '{') + 1
		return splice{at, at, entry}
	}
	first := mapping.Content[0]
	at := s.offset(d, first)
	before := string(s.text[d.lines[first.Line-1]:at])
	if flow && strings.TrimSpace(before) == "" {
		return splice{at, at, entry + "," + s.newline + before}
	} else if flow {
		return splice{at, at, entry + ", "}
	}
	var b strings.Builder
	indent := strings.Repeat(" ", first.Column-1)
	for i, step := range path {
		if i > 0 {
			b.WriteString(s.newline + indent + strings.Repeat("  ", i))
		}
		b.WriteString(step.key + ":")
	}
	return splice{at, at, b.String() + " " + nested(nil, value, false) + s.newline + indent}
}

var plainScalar = regexp.MustCompile(`^\w[\w./@, -]*$`)

// nested spells the value inside a mapping for each step, as JSON if asJSON is set.
func nested(path []step, value string, asJSON bool) string {
	switch {
	case len(path) > 0:
		return fmt.Sprintf("{%s: %s}", quote(path[0].key), nested(path[1:], value, true))
	case !asJSON && plainScalar.MatchString(value):
		return value
	case !asJSON && !lineBreak.MatchString(value):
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
	if quoted := max(len(doubleQuoted.Find(rest)), len(singleQuoted.Find(rest))); quoted > 0 {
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

func (s *source) with(splices []splice) (out []byte) {
	slices.SortFunc(splices, func(a, b splice) int { return a.start - b.start })
	at := 0
	for _, c := range splices {
		out, at = append(append(out, s.text[min(at, c.start):c.start]...), c.text...), c.end
	}
	return append(out, s.text[at:]...)
}
