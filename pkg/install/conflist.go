package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"istio-cni/pkg/agentapi"
)

// The edits here splice bytes, and never decode and encode the file, so that taking our entry out
// gives back exactly what the primary wrote.

var errNoPrimary = errors.New("it has no plugin besides istio-cni")

// A conflist is the text of a config list, cut at the edges of its plugins.
type conflist struct {
	head    []byte // up to and including the [ of the plugins
	plugins []plugin
	tail    []byte // from the end of the last plugin
}

// A plugin is one element of a conflist.
type plugin struct {
	indent []byte // the space before it
	text   []byte
	gap    []byte // the space between the plugin before it and their comma
	pluginKeys
}

// pluginKeys are what we need to know of any plugin.
type pluginKeys struct {
	Type, Name string
	// IsCopy is set in our entry in a copy of another program's config.
	IsCopy bool `json:"istio_owned_copy"`
}

func newPlugin(text []byte) plugin {
	p := plugin{text: text}
	_ = json.Unmarshal(text, &p.pluginKeys) // a key of another type stays empty
	return p
}

func (p plugin) isOurs() bool { return p.Type == agentapi.PluginType }

// A member is a value in a JSON object or array, and where it is.
type member struct {
	key        string
	start, end int
}

func members(data []byte) ([]member, error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	opening, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	var all []member
	for decoder.More() {
		var m member
		if opening == json.Delim('{') {
			token, err := decoder.Token()
			if err != nil {
				return nil, err
			}
			m.key, _ = token.(string)
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return nil, err
		}
		m.end = int(decoder.InputOffset())
		m.start = m.end - len(value)
		all = append(all, m)
	}
	return all, nil
}

// parseConflist takes a list that libcni has accepted.
func parseConflist(data []byte) (conflist, error) {
	keys, err := members(data)
	if err != nil {
		return conflist{}, err
	}
	var array member
	for _, m := range keys {
		// If the key is there twice, runtimes take the last.
		if m.key == "plugins" {
			array = m
		}
	}
	if array.key == "" {
		return conflist{head: data}, nil
	}
	elements, err := members(data[array.start:array.end])
	if err != nil {
		return conflist{}, err
	}
	position := array.start + 1
	c := conflist{head: data[:position]}
	for _, element := range elements {
		start, end := array.start+element.start, array.start+element.end
		p := newPlugin(data[start:end])
		p.indent = data[position:start]
		if len(c.plugins) > 0 {
			p.gap, p.indent, _ = bytes.Cut(p.indent, []byte(","))
		}
		c.plugins = append(c.plugins, p)
		position = end
	}
	c.tail = data[position:]
	return c, nil
}

func (c conflist) bytes() []byte {
	data := slices.Clone(c.head)
	for n, p := range c.plugins {
		if n > 0 {
			data = append(append(data, p.gap...), ',')
		}
		data = append(append(data, p.indent...), p.text...)
	}
	return append(data, c.tail...)
}

func (c conflist) hasOurs() bool { return slices.ContainsFunc(c.plugins, plugin.isOurs) }

// isStandalone reports whether the list runs our plugin and no other.
func (c conflist) isStandalone() bool { return c.hasOurs() && len(c.withoutOurs().plugins) == 0 }

func (c conflist) withoutOurs() conflist {
	c.plugins = slices.DeleteFunc(slices.Clone(c.plugins), plugin.isOurs)
	return c
}

// plus appends a plugin, indented like the one before it.
func (c conflist) plus(text []byte) conflist {
	p := newPlugin(text)
	if len(c.plugins) > 0 {
		p.indent = c.plugins[len(c.plugins)-1].indent
	}
	c.plugins = append(slices.Clone(c.plugins), p)
	return c
}

// withOurs returns the list with entry somewhere after the primary plugin, and no other of ours. An
// entry that is right stays where it is, since another installer may want to be last.
func (c conflist) withOurs(entry []byte) (conflist, error) {
	theirs := c.withoutOurs()
	if len(theirs.plugins) == 0 {
		return c, errNoPrimary
	}
	at := slices.IndexFunc(c.plugins, plugin.isOurs)
	if at > 0 && len(c.plugins) == len(theirs.plugins)+1 && sameJSON(c.plugins[at].text, entry) {
		return c, nil
	}
	return theirs.plus(entry), nil
}

func sameJSON(a, b []byte) bool {
	decode := func(data []byte) (value any, err error) {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.UseNumber() // large numbers differ in digits that a float would lose
		err = decoder.Decode(&value)
		return value, err
	}
	x, errX := decode(a)
	y, errY := decode(b)
	return errX == nil && errY == nil && reflect.DeepEqual(x, y)
}

// wrap makes a list of a single plugin's config. The name stays, since host-local keeps its leases by it.
func wrap(single []byte, name, version string) []byte {
	return fmt.Appendf(nil, `{"cniVersion":%s,"name":%s,"plugins":[%s]}`+"\n", quote(version), quote(name), single)
}

// unwrap gives back what wrap was given, whatever plugins have been appended since.
func (c conflist) unwrap() []byte {
	trailingSpace, _, _ := bytes.Cut(c.tail, []byte("]"))
	return slices.Concat(c.plugins[0].indent, c.plugins[0].text, trailingSpace)
}

func quote(s string) []byte {
	text, _ := json.Marshal(s)
	return text
}
