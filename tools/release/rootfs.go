package main

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// wanted matches the files that the image takes from its packages. What they link to or load comes along.
var wanted = []string{
	"usr/sbin/ip*tables-legacy", "usr/sbin/ip*tables-legacy-save", "usr/sbin/ip*tables-legacy-restore",
	"usr/sbin/ip*tables-nft", "usr/sbin/ip*tables-nft-save", "usr/sbin/ip*tables-nft-restore",
	// iptables must know every extension, or it cannot list the rules of the pod or the node.
	"usr/lib/*/xtables/*.so",
	"usr/share/doc/*/copyright", "usr/share/common-licenses/*",
	// Scanners learn the distribution from these.
	"etc/os-release", "etc/debian_version",
}

// libraryDirs matches where Debian's loader looks when it has no cache.
var libraryDirs = []string{"lib/*-linux-gnu", "usr/lib/*-linux-gnu"}

func matches(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	})
}

// A picker copies files from packages into an archive, each with all that it needs.
type picker struct {
	out       *archive
	available map[string]file
	// libraries gives the path of each library's name.
	libraries map[string]string
}

// debianLayer returns iptables and its libraries, with their licences and dpkg's records of them.
func (r *release) debianLayer(debs []deb) *archive {
	p := picker{out: newArchive(r.time), available: map[string]file{}, libraries: map[string]string{}}
	var roots []string
	for _, d := range debs {
		for _, f := range d.files {
			p.available[f.name] = f
			if matches(libraryDirs, path.Dir(f.name)) {
				p.libraries[path.Base(f.name)] = f.name
			}
			if matches(wanted, f.name) {
				roots = append(roots, f.name)
			}
		}
	}
	for _, name := range roots {
		if err := p.pick(name); err != nil {
			p.out.err = errors.Join(p.out.err, fmt.Errorf("%w: add its package to tools/pin-debian", err))
			break
		}
	}
	addRecords(p.out, debs)
	p.out.add(file{name: "run", mode: directory})
	p.out.add(file{name: "var/run", mode: symlink, link: "../run"})
	return p.out
}

func (p picker) pick(name string) error {
	if _, done := p.out.files[name]; done {
		return nil
	}
	f, found := p.available[name]
	if !found {
		return fmt.Errorf("no pinned package has /%s", name)
	}
	p.out.add(f)
	needs, err := p.needs(f)
	if err != nil {
		return err
	}
	for _, other := range needs {
		if err := p.pick(other); err != nil {
			return err
		}
	}
	return nil
}

// needs returns a link's target, or the loader and the libraries of a program or a library.
func (p picker) needs(f file) ([]string, error) {
	switch {
	case path.IsAbs(f.link):
		return []string{f.link[1:]}, nil
	case f.link != "":
		return []string{path.Join(path.Dir(f.name), f.link)}, nil
	case !bytes.HasPrefix(f.data, []byte(elf.ELFMAG)):
		return nil, nil
	}
	program, err := elf.NewFile(bytes.NewReader(f.data))
	if err != nil {
		return nil, err
	}
	libraries, err := program.ImportedLibraries()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, library := range libraries {
		if p.libraries[library] == "" {
			return nil, fmt.Errorf("/%s needs %s, which no pinned package has", f.name, library)
		}
		names = append(names, p.libraries[library])
	}
	if section := program.Section(".interp"); section != nil {
		loader, err := section.Data()
		return append(names, strings.Trim(string(loader), "/\x00")), err
	}
	return names, nil
}

// addRecords writes dpkg's database, in which scanners find the packages and which of their files are here.
func addRecords(a *archive, debs []deb) {
	var status bytes.Buffer
	for _, d := range debs {
		fmt.Fprintf(&status, "%sStatus: install ok installed\n\n", d.control)
		var list bytes.Buffer
		for _, f := range d.files {
			if _, kept := a.files[f.name]; kept {
				fmt.Fprintf(&list, "/%s\n", f.name)
			}
		}
		a.add(file{name: "var/lib/dpkg/info/" + d.name + ".list", mode: text, data: list.Bytes()})
	}
	a.add(file{name: "var/lib/dpkg/status", mode: text, data: status.Bytes()})
}

// programLayer returns the agent and the plugin.
func (r *release) programLayer(p platform) *archive {
	a := newArchive(r.time)
	a.copy(p.program(agentName), "usr/local/bin/"+agentName, executable)
	a.copy(p.program(pluginName), "opt/cni/bin/"+pluginName, executable)
	a.addNotices("usr/share/doc/istio-cni/" + noticesName)
	return a
}
