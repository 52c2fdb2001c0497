package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"istio-cni/internal/pure/netconf"
)

// The edits here splice bytes, and never decode and encode the file, so that taking our entry out
// gives back exactly what the primary wrote.

type span struct{ start, end int }

// A conflist is a valid config list, and where its plugins are.
type conflist struct {
	data    []byte
	array   span
	plugins []span
}

// members returns the values of a JSON object or array, and an object's keys.
func members(data []byte, offset int) (keys []string, values []span, err error) {
	dec := json.NewDecoder(bytes.NewReader(data))
	open, err := dec.Token()
	for err == nil && dec.More() {
		if open == json.Delim('{') {
			token, _ := dec.Token()
			key, _ := token.(string)
			keys = append(keys, key)
		}
		var raw json.RawMessage
		err = dec.Decode(&raw)
		end := offset + int(dec.InputOffset())
		values = append(values, span{end - len(raw), end})
	}
	return keys, values, err
}

func parseConflist(data []byte) (conflist, error) {
	c := conflist{data: data}
	keys, values, err := members(data, 0)
	for i, key := range keys {
		// If the key is there twice, runtimes take the last.
		if key == "plugins" {
			c.array = values[i]
		}
	}
	if err == nil && c.array.end > 0 {
		_, c.plugins, err = members(c.text(c.array), c.array.start)
	}
	return c, err
}

func (c conflist) text(s span) []byte { return c.data[s.start:s.end] }

func (c conflist) isOurs(s span) bool { return typeOf(c.text(s)) == netconf.Type }

func typeOf(plugin []byte) string {
	var p struct{ Type string }
	_ = json.Unmarshal(plugin, &p)
	return p.Type
}

var errNoPrimary = errors.New("it has no plugin besides istio-cni")

// without returns the list with none of our entries.
func (c conflist) without() (conflist, error) {
	i := slices.IndexFunc(c.plugins, c.isOurs)
	var cut span
	switch {
	case i < 0:
		return c, nil
	case len(c.plugins) == 1:
		return c, errNoPrimary
	case i == 0:
		cut = span{c.plugins[0].start, c.plugins[1].start}
	default:
		cut = span{c.plugins[i-1].end, c.plugins[i].end}
	}
	rest, err := parseConflist(slices.Concat(c.data[:cut.start], c.data[cut.end:]))
	if err != nil {
		return c, err
	}
	return rest.without()
}

// with returns the list with entry as its last plugin, and no other of ours. A list that is like
// that already is left as it is, however it is laid out.
func (c conflist) with(entry []byte) ([]byte, error) {
	if n := len(c.plugins); n > 1 && slices.IndexFunc(c.plugins, c.isOurs) == n-1 && sameJSON(c.text(c.plugins[n-1]), entry) {
		return c.data, nil
	}
	c, err := c.without()
	if err != nil || len(c.plugins) == 0 {
		return nil, errNoPrimary
	}
	last := c.plugins[len(c.plugins)-1]
	before := c.data[:last.start]
	indent := before[len(bytes.TrimRight(before, " \t\r\n")):]
	return slices.Concat(c.data[:last.end], []byte(","), indent, entry, c.data[last.end:]), nil
}

func sameJSON(a, b []byte) bool {
	var x, y any
	return json.Unmarshal(a, &x) == nil && json.Unmarshal(b, &y) == nil && reflect.DeepEqual(x, y)
}

// wrap makes a list of a single plugin's config. The name stays, since host-local keeps its leases by it.
func wrap(single []byte, name, version string) []byte {
	quote := func(s string) []byte {
		text, _ := json.Marshal(s)
		return text
	}
	return fmt.Appendf(nil, `{"cniVersion":%s,"name":%s,"plugins":[%s]}`+"\n", quote(version), quote(name), single)
}

// unwrap undoes wrap.
func (c conflist) unwrap() (single []byte, ok bool) {
	if len(c.plugins) != 1 {
		return nil, false
	}
	return c.data[c.array.start+1 : c.array.end-1], true
}
