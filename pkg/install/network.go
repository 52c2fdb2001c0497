package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/libcni"

	"istio-cni/pkg/agentapi"
)

const listExt = ".conflist"

// A network is one config file.
type network struct {
	path     string
	data     []byte
	mode     fs.FileMode
	modified time.Time
	// isRenamed says that the file is missing, and that data comes from the list that took its place.
	isRenamed bool

	// err says why a runtime would refuse the file. The fields below it are then empty.
	err        error
	name       string
	inlineOnly bool
	// list is the file, or what wrap makes of a single plugin's.
	list conflist
}

// isSingle reports whether the file holds one plugin and not a list, so that nothing can be chained in it.
func (n *network) isSingle() bool { return filepath.Ext(n.path) != listExt }

func readNetwork(path string) *network {
	n := &network{path: path}
	err := n.read()
	if err == nil {
		err = n.parse()
	}
	if err != nil {
		n.err = fmt.Errorf("%s is not a usable network config: %w", path, err)
	}
	return n
}

func (n *network) read() error {
	info, err := os.Stat(n.path)
	if err != nil {
		return err
	}
	n.mode, n.modified = info.Mode().Perm(), info.ModTime()
	if !info.Mode().IsRegular() || info.Size() > agentapi.MaxConfigSize {
		return fmt.Errorf("it is not a regular file of at most %d bytes", agentapi.MaxConfigSize)
	}
	n.data, err = os.ReadFile(n.path)
	return err
}

func (n *network) parse() error {
	for _, mark := range []string{"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"} {
		if bytes.HasPrefix(n.data, []byte(mark)) {
			return errors.New("it starts with a byte-order mark, which runtimes refuse; save it as plain UTF-8")
		}
	}
	var syntax *json.SyntaxError
	if errors.As(json.Unmarshal(n.data, new(json.RawMessage)), &syntax) {
		line := 1 + bytes.Count(n.data[:max(syntax.Offset-1, 0)], []byte("\n"))
		return fmt.Errorf("line %d is not valid JSON: %w", line, syntax)
	}
	text := n.data
	if n.isSingle() {
		single, err := libcni.NetworkPluginConfFromBytes(n.data)
		if err != nil {
			return err
		}
		if single.Network.Name == "" {
			return errors.New("it has no name")
		}
		text = wrap(n.data, single.Network.Name, single.Network.CNIVersion)
	}
	config, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return err
	}
	n.name, n.inlineOnly = config.Name, config.LoadOnlyInlinedPlugins
	n.list, err = parseConflist(text)
	return err
}

// hasChanged reports whether the file is no longer as it was read.
func (n *network) hasChanged() bool {
	data, err := os.ReadFile(n.path)
	if n.isRenamed {
		return !errors.Is(err, fs.ErrNotExist)
	}
	return err != nil || !bytes.Equal(data, n.data)
}
