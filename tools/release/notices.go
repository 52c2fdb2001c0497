package main

import (
	"bytes"
	"debug/buildinfo"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const noticesName = "THIRD_PARTY_NOTICES"

var noticePattern = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice)`)

// addNotices adds a file with the licence of each Go module that the archive's programs link.
func (a *archive) addNotices(name string) {
	linked := map[string]bool{}
	for _, f := range a.files {
		if f.mode != executable || a.err != nil {
			continue
		}
		info, err := buildinfo.Read(bytes.NewReader(f.data))
		if err != nil {
			a.err = fmt.Errorf("%s: %w", f.name, err)
			return
		}
		for _, module := range info.Deps {
			linked[module.Path] = true
		}
	}
	data, err := notices(slices.Sorted(maps.Keys(linked)))
	a.err = errors.Join(a.err, err)
	a.add(file{name: name, mode: text, data: data})
}

func notices(modules []string) ([]byte, error) {
	out := bytes.NewBufferString("These programs hold code of the Go modules below.\n")
	if len(modules) == 0 {
		return out.Bytes(), nil
	}
	listing, err := output("go", append([]string{"list", "-m", "-f", "{{.Path}} {{.Version}}\t{{.Dir}}"}, modules...)...)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(listing)) {
		module, dir, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "\t")
		entries, err := os.ReadDir(dir)
		if err != nil {
			return nil, fmt.Errorf("looking for the licence of %s: %w", module, err)
		}
		for _, entry := range entries {
			if entry.IsDir() || !noticePattern.MatchString(entry.Name()) {
				continue
			}
			notice, err := os.ReadFile(filepath.Join(dir, entry.Name()))
			if err != nil {
				return nil, err
			}
			fmt.Fprintf(out, "\n===== %s: %s\n\n%s", module, entry.Name(), notice)
		}
	}
	return out.Bytes(), nil
}
