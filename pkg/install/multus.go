package install

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
)

// When Multus arrives, it takes the first config that it finds for the cluster's network, and that
// may be a copy of ours. Thick Multus refers to the file by its path. Thin Multus embeds its text.

// multusConfig is the part of Multus's plugin config that refers to other configs.
type multusConfig struct {
	ClusterNetwork         string
	DefaultNetworks        []string
	ReadinessIndicatorFile string
	Delegates              []struct{ Plugins []json.RawMessage }
}

func (n *network) multus() (config multusConfig, ok bool) {
	if len(n.list.plugins) == 0 || !strings.HasPrefix(n.list.plugins[0].Type, "multus") {
		return config, false
	}
	_ = json.Unmarshal(n.list.plugins[0].text, &config) // a key of another type stays empty
	return config, true
}

// namedByMultus returns the paths in this directory that Multus refers to. Only the file's name
// counts, since Multus mounts the directory elsewhere than we do.
func (d *directory) namedByMultus() (paths []string) {
	for _, n := range d.theirs {
		config, _ := n.multus()
		for _, name := range append(config.DefaultNetworks, config.ClusterNetwork, config.ReadinessIndicatorFile) {
			path := filepath.Join(d.path, filepath.Base(name))
			if name != "" && !slices.Contains(paths, path) {
				paths = append(paths, path)
			}
		}
	}
	return paths
}

func (d *directory) hasMultus() bool {
	return slices.ContainsFunc(d.theirs, func(n *network) bool {
		_, isMultus := n.multus()
		return isMultus
	})
}

// firstBesidesMultus returns the config that Multus would take if it saw none of our copies, or nil.
func (d *directory) firstBesidesMultus() *network {
	for _, n := range d.theirs {
		if _, isMultus := n.multus(); !isMultus {
			return n
		}
	}
	return nil
}

// embedsEntry reports whether n is a config of Multus that runs our entry, as it is today, by itself.
func (i *Installer) embedsEntry(n *network) bool {
	config, _ := n.multus()
	if len(config.Delegates) == 0 {
		return false
	}
	return slices.ContainsFunc(config.Delegates[0].Plugins, func(text json.RawMessage) bool {
		return sameJSON(text, i.inlineEntry()) || sameJSON(text, i.copyEntry())
	})
}
